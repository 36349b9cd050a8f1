"""Making named tensors, and the methods that read and change names."""

import copy
import pickle

import numpy as np
import pytest
import torch

from namedloader import NamedTensor, describe, named, names_of, unnamed
from support import CARRIERS, assert_same, needs_native, with_names


class Volume(NamedTensor):
    pass


@pytest.fixture
def x():
    return named(torch.randn(2, 3, 4), "n", "c", "w")


@pytest.mark.parametrize("data", [torch.zeros(2), np.zeros(2)])
def test_named_shares_memory(data):
    tensor = named(data, "x")
    data[0] = 1
    assert (type(tensor), tensor.names, tensor.tolist()) == (NamedTensor, ("x",), [1, 0])
    assert type(data) in (torch.Tensor, np.ndarray)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_unnamed_shares_memory(carrier):
    data = torch.zeros(2)
    batch = unnamed({"a": [with_names(carrier, data, "x")], "b": "text"})
    data += 1
    assert_same(batch, {"a": [torch.ones(2)], "b": "text"})


def test_a_plain_tensor_has_blank_names():
    assert names_of(torch.ones(1, 2)) == (None, None)


@needs_native
def test_the_two_carriers_mix():
    native = torch.ones(2, 3, names=("a", None))
    assert named(native).names == ("a", None)
    assert (named(torch.ones(3), "b") + native).names == ("a", "b")


@pytest.mark.parametrize(
    ("names", "kind", "message"),
    [
        (("a",), RuntimeError, r"1 names \('a',\) for 2 dimensions"),
        (("a", "a"), RuntimeError, "'a' is repeated"),
        (("a", "b c"), RuntimeError, "invalid name 'b c'"),
        (("a", 1), TypeError, "str or None"),
        ((["a", "b"],), TypeError, "str or None"),
    ],
)
def test_bad_names(names, kind, message):
    with pytest.raises(kind, match=message):
        named(torch.ones(2, 2), *names)


@pytest.mark.parametrize(
    ("change", "names", "shape"),
    [
        (lambda x: x.rename("a", "b", None), ("a", "b", None), (2, 3, 4)),
        (lambda x: x.rename("a", ...), ("a", "c", "w"), (2, 3, 4)),
        (lambda x: x.rename(c="w", w="c"), ("n", "w", "c"), (2, 3, 4)),
        (lambda x: x.rename(None).refine_names(..., "z"), (None, None, "z"), (2, 3, 4)),
        (lambda x: x.align_to("w", "new", "n", "c"), ("w", "new", "n", "c"), (4, 1, 2, 3)),
        (lambda x: x.align_to(..., "n"), ("c", "w", "n"), (3, 4, 2)),
        (lambda x: x.sum("c").align_as(x), ("n", "c", "w"), (2, 1, 4)),
        (lambda x: x.sum("w").align_as(x.rename(w=None)), ("n", "c", None), (2, 3, 1)),
        (lambda x: x.flatten(["c", "w"], "f"), ("n", "f"), (2, 12)),
        (lambda x: x.flatten("n", "c", "f"), ("f", "w"), (6, 4)),
        (lambda x: x.flatten(["c"], "f"), ("n", "f", "w"), (2, 3, 4)),
        (lambda x: x.unflatten("w", [("a", 2), ("b", -1)]), ("n", "c", "a", "b"), (2, 3, 2, 2)),
    ],
)
def test_changing_names(x, change, names, shape):
    result = change(x)
    assert (result.names, result.shape) == (names, shape)
    assert x.names == ("n", "c", "w")


def test_changing_names_in_place(x):
    assert x.rename_(n="m") is x
    assert x.names == ("m", "c", "w")
    x.names = None
    assert (x.names, x.has_names()) == ((None, None, None), False)


def test_sizes_and_positions(x):
    assert (x.size("c"), x.size(dim="w"), x.stride("c"), x.size()) == (3, 4, 4, (2, 3, 4))
    assert (x.axis("c"), x.axes("w", "n")) == (1, (2, 0))


INDEX = torch.tensor([1, 0])
TAKE_A_DIMENSION = """
    all(D) any(D) amax([0,D]) amin(D) aminmax(dim=D) argmax(D) argmin(dim=D) argsort(D) chunk(2,D)
    count_nonzero(D) cummax(D) cummin(D) cumprod(D) cumsum(dim=D) diagonal(0,0,D) diff(dim=D)
    flip(D) flip([0,D]) flip(dims=[D]) gather(D,INDEX.view(1,2,1)) index_fill(D,INDEX,1.0)
    index_select(D,INDEX) index_select(dim=D,index=INDEX) kthvalue(1,D) log_softmax(D)
    logcumsumexp(D) logsumexp([D]) max(D) mean(D,True) median(D) min(dim=D) mode(D) moveaxis(D,0)
    movedim([D],[0]) nanmean(D) nansum(D) narrow(D,1,2) norm(dim=D) permute(D,2,0) permute([D,0,2])
    permute(dims=(D,0,2)) prod(D) quantile(0.5,D) renorm(2,D,1) repeat_interleave(2,D) roll(1,D)
    roll([1,1],[0,D]) rot90(1,[D,2]) scatter(D,INDEX.view(1,2,1),1.0) select(D,1) softmax(D)
    sort(D) sort(stable=True,dim=D) split(2,D) squeeze(D) std(D) sum(D) sum([0,D]) sum(axis=D)
    swapaxes(0,D) swapdims(D,2) take_along_dim(INDEX.view(1,2,1),D) tensor_split(2,D) topk(2,D)
    transpose(D,0) transpose(dim0=2,dim1=D) unbind(D) unflatten(D,(3,1)) unfold(D,2,1) unique(dim=D)
    var(dim=D) flatten(D) cumsum_(D) transpose_(D,0) index_fill_(D,INDEX,1.0)
"""


@pytest.mark.parametrize("call", TAKE_A_DIMENSION.split())
def test_a_name_stands_for_its_position(x, call):
    def run(tensor, dim):
        result = eval(f"tensor.{call}", {"INDEX": INDEX, "tensor": tensor.clone(), "D": dim})
        return list(result) if isinstance(result, tuple) else result

    for _ in range(2):  # The second call takes a remembered plan.
        assert_same(run(x, "c"), run(x, 1))
        assert_same(unnamed(run(x, "c")), run(unnamed(x), 1))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x.sum("h"), r"'h'.*\('n', 'c', 'w'\)"),
        (lambda x: x.rename(h="y"), r"'h'.*\('n', 'c', 'w'\)"),
        (
            lambda x: x + x.rename(w="h"),
            r"\('n', 'c', 'w'\) and \('n', 'c', 'h'\).*align_to.*rename",
        ),
        (lambda x: torch.cat([x, x.rename(w="h")]), "'w' meets 'h'"),
        (lambda x: x.rename(w=None) + named(torch.ones(4), "c"), "different positions"),
        (lambda x: x.refine_names("a", ...), "'n' would become 'a'"),
        (lambda x: x.align_to("n", "c"), "every dimension must be named and listed"),
        (lambda x: x.flatten(["n", "w"], "f"), "adjacent"),
    ],
)
def test_errors(x, use, message):
    with pytest.raises(RuntimeError, match=message):
        use(x)


def test_a_conflict_leaves_the_target_alone(x):
    before = x.clone()
    with pytest.raises(RuntimeError, match="do not broadcast"):
        x += x.rename(w="h")
    assert_same(x, before)


def test_scalars_can_be_gathered_into_a_tensor(x):
    losses = [x.sum(), x.mean()]
    assert torch.tensor(losses).tolist() == [loss.item() for loss in losses]
    assert (len(x), [row.names for row in x]) == (2, [("c", "w")] * 2)


def test_formatting():
    tensor = named(torch.tensor([1.5, 2.0]), "x")
    assert repr(tensor) == str(tensor) == "NamedTensor([1.5000, 2.0000], names=('x',))"
    assert f"{tensor.sum():.2f} {tensor}" == f"3.50 {tensor!r}"
    assert tensor.numpy().tolist() == np.asarray(tensor).tolist() == [1.5, 2.0]
    assert tensor.clone().requires_grad_().numpy(force=True).tolist() == [1.5, 2.0]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
@pytest.mark.parametrize("cls", [NamedTensor, Volume])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
def test_copies(clone, cls, dtype):
    tensor = torch.ones(2, dtype=dtype).as_subclass(cls).rename("x")
    tensor.unit = ["mm"]
    result = clone(tensor)
    assert_same(result, tensor)
    assert result.unit == ["mm"]
    assert (result.data_ptr() == tensor.data_ptr()) == (clone is copy.copy)


def test_a_subclass_keeps_its_type(x):
    volume = x.as_subclass(Volume).rename(*x.names)
    results = [
        volume + 1,
        x * volume,
        volume.sum("c"),
        volume[0],
        torch.cat([x, volume]),
        volume.mT,
    ]
    assert {type(result) for result in results} == {Volume}


def test_describe():
    batch = {
        "x": named(torch.ones(2, 300), "n", None),
        "more": [torch.ones(1, device="meta")],
        "id": ["a"],
    }
    assert describe(batch).splitlines() == [
        "path              sizes       dtype    device  bytes",
        "batch['x']        (n=2, 300)  float32  cpu     2,400",
        "batch['more'][0]  (1)         float32  meta        4",
        "batch['id']       (1)         list",
    ]
