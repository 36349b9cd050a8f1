"""Weak names, names out of place, and the rest of what names can do."""

import importlib
import itertools
import operator
import threading

import pytest
import torch
from torch.nn import functional

from namedloader import NamingError, checking, contract, dumps, loads, named, named_collate, unnamed
from namedloader.tensor import plans
from support import CARRIERS, assert_same, with_names


def ones(*names):
    return named(torch.ones([3] * len(names)), *names)


def zeros(*names):
    return ones(*names).long() * 0


def test_a_name_that_gives_way_can_be_used_and_causes_no_error():
    x = ones("batch", "time").reshape(3, 3)
    assert (x.names, x.sum("time").names, x.sizes) == (
        ("batch", "time"),
        ("batch",),
        {"batch": 3, "time": 3},
    )
    assert x.refine_names("n", "c").names == ("n", "c")
    assert x.refine_names(..., "batch").names == x.rename(time="batch").names == (None, "batch")
    assert x.unflatten("time", [("batch", 3), ("b", 1)]).names == (None, "batch", "b")
    assert (x + ones("time", "batch")).names == ("time", "batch")
    assert (x + ones("batch")).names == (None, "batch")
    x += ones("a", "b")
    assert x.names == ("a", "b")
    target = ones("batch", "time").view(3, 3)
    target[:] = ones("a", "b")
    assert target.names == ("a", "b")


def test_a_name_that_has_been_asked_for_no_longer_gives_way():
    with pytest.raises(NamingError):
        ones("a", "b").view(3, 3).refine_names("a", "b") + ones("b", "a")


def test_merged_dimensions_get_their_names_back():
    x = ones("batch", "time", "f")
    flat = torch.nn.Linear(3, 3)(x.reshape(-1, 3)).relu()
    assert flat.names == loads(dumps(flat)).names == (None, None)
    for back in (flat.view(x.shape), flat.reshape(x.size()), flat.view_as(x)):
        assert back.names == ("batch", "time", None)
        assert (back + ones("a", "b", "c")).names == ("a", "b", "c")
    assert flat.refine_names("row", "f").names == ("row", "f")
    assert (flat + x.reshape(9, 3).rename("row", None).view(9, 3)).names == ("row", None)
    assert named_collate([flat, flat]).names == ("batch", None, None)


@pytest.mark.parametrize(
    "scrambled",
    [
        lambda x: x.transpose(0, 1).reshape(-1, 3),
        lambda x: x.reshape(-1, 3)[torch.randperm(9)],
        lambda x: x.reshape(-1, 3).sort(0).values,
        lambda x: x.reshape(-1, 3).roll(1, 0),
        lambda x: x.reshape(-1, 3).T.contiguous(),
        lambda x: x.reshape(-1, 3) + x.transpose(0, 1).reshape(-1, 3),
    ],
)
def test_merged_dimensions_that_have_moved_do_not(scrambled):
    x = ones("batch", "time", None)
    assert scrambled(x).view(x.shape).names == (None, None, None)


def attend(mask, key="source"):
    query, keys = ones("batch", "head", "time", "f"), ones("batch", "head", key, "f")
    return functional.scaled_dot_product_attention(query, keys, keys, mask)


def attend_in_a_module(mask):
    x = ones("batch", "time", "f")
    return torch.nn.MultiheadAttention(3, 1, batch_first=True)(x, x, x, key_padding_mask=mask)[0]


ALWAYS_WRONG = [
    lambda: ones("v")[:, None] - ones("v"),
    lambda: ones("a", "b") + ones("b", "a"),
    lambda: torch.cat([ones("a", "b"), ones("a", "c")]),
    lambda: ones("a", "b").refine_names("b", "a"),
    lambda: functional.cross_entropy(ones("batch", "c", "h", "w"), zeros("batch", "w", "h")),
    lambda: functional.cross_entropy(ones("batch", "time", "vocab"), zeros("batch", "time")),
    lambda: functional.cross_entropy(ones("batch", "c"), ones("c", "batch")),
    lambda: functional.nll_loss(ones("batch", "c", "t"), zeros("t", "batch")),
    lambda: attend(ones("source", "time")),
    lambda: attend(ones("batch", "time", "source")),
    lambda: attend(ones("batch", "time"), key="time"),
    lambda: attend_in_a_module(ones("time", "batch")),
    lambda: ones("batch", "time").gather(1, zeros("time", "batch")),
    lambda: torch.take_along_dim(ones("batch", "time"), zeros(None, "batch"), 1),
]
WRONG_IF_STRICT = [
    lambda: ones("a", "b") @ ones("c", "d"),
    lambda: functional.linear(ones("a", "b"), ones("c", "d")),
    lambda: torch.einsum("ij,jk", ones("a", "b"), ones("c", "d")),
    lambda: torch.tensordot(ones("a", "b"), ones("c", "d"), 1),
    lambda: functional.cross_entropy(ones("batch", "c"), zeros("n")),
    lambda: attend(ones("time", "memory")),
    lambda: ones("batch", "time").gather(1, zeros("n", "k")),
]
NEVER_WRONG = [
    lambda: ones("a", "b") @ ones("b", "d"),
    lambda: ones("a", "b").view(3, 3) @ ones("c", "d"),
    lambda: functional.cross_entropy(
        ones("batch", "time", "c").transpose(1, 2), zeros("batch", "time")
    ),
    lambda: attend(ones("batch", "source").align_to("batch", "head", "time", "source")),
    lambda: attend(ones("batch", "time")[:, None, None], key="time"),
    lambda: attend(ones("batch", "time")[:, None, None], key=None),
    lambda: attend_in_a_module(ones("batch", "time")),
    lambda: ones("batch", "time").gather(1, zeros("batch", "k")),
]


@pytest.mark.parametrize("use", ALWAYS_WRONG + WRONG_IF_STRICT + NEVER_WRONG)
def test_each_mode(use):
    # Twice round, so that a plan from one mode could serve another if it were able to.
    for mode in ("off", "on", "strict") * 2:
        is_wrong = (mode != "off" and use in ALWAYS_WRONG) or (
            mode == "strict" and use in WRONG_IF_STRICT
        )
        with checking(mode):
            if is_wrong:
                with pytest.raises(NamingError, match=r'checking\("off"\)'):
                    use()
            else:
                assert use().isfinite().all()


def test_off_drops_only_the_disputed_names_in_its_own_thread():
    @checking("off")
    def add():
        elsewhere.start()
        elsewhere.join()
        return torch.addcmul(ones("a", "b"), ones("a", "c"), ones("a", "b"))

    def conflict():
        with pytest.raises(NamingError) as error:
            ALWAYS_WRONG[1]()
        raised.append(error)

    raised = []
    elsewhere = threading.Thread(target=conflict)
    assert (add().names, len(raised)) == (("a", None), 1)
    with pytest.raises(NamingError):
        ALWAYS_WRONG[1]()
    with pytest.raises(ValueError, match="'off', 'on' or 'strict'"):
        checking("lax")


@pytest.mark.parametrize("carrier", CARRIERS)
def test_contract(carrier):
    a, b = torch.randn(2, 3, 4, 5), torch.randn(5, 6, 2, 3)
    left = with_names(carrier, a, "batch", "head", "time", "f")
    right = with_names(carrier, b, "f", "source", "batch", "head")
    result = contract(left, right, "f")
    assert result.names == ("batch", "head", "time", "source")
    torch.testing.assert_close(unnamed(result), torch.einsum("bhtf,fsbh->bhts", a, b))
    assert contract(left, right, "f", "head").names == ("batch", "time", "source")
    assert contract(ones("a", None), ones(None, "a")).names == ("a", None, None)
    with pytest.raises(NamingError, match="both must have that name"):
        contract(left, right, "time")
    with pytest.raises(NamingError, match="'f' has size 5 in one and 1"):
        contract(left, named(torch.ones(1), "f"), "f")


def test_indexing_by_name():
    data = torch.arange(24).view(2, 3, 4)
    x = named(data.clone(), "batch", "coil", "time")
    assert_same(x[{"coil": 0}], named(data[:, 0], "batch", "time"))
    assert_same(x[{"time": [3, 0], "batch": slice(0, 2)}], named(data[..., [3, 0]], *x.names))
    x[{"time": -1, "batch": 0}] = named(torch.zeros(3), "coil")
    assert x[0, :, -1].tolist() == [0, 0, 0]
    with pytest.raises(NamingError, match="no dimension is named 'slice'"):
        x[{"slice": 0}]
    with pytest.raises(NamingError, match="do not broadcast"):
        x[{"time": -1, "batch": 0}] = ones("other")


def test_more_ways_to_give_names():
    data = torch.ones(1, 2, 3)
    assert named(data, ..., "d").names == (None, None, "d")
    assert named(named(data, "a", "b", "c"), ..., "d").names == ("a", "b", "d")
    assert named(data.numpy(), ones("a", "b", None).names).names == ("a", "b", None)


def test_set_leaves_no_stale_names():
    x = ones("a", "b")
    assert x.set_(torch.ones(3, 3)).names == (None, None)
    assert ones("a", "b").set_(x.untyped_storage(), 0, (3, 3)).names == (None, None)
    x = ones("a", "b")
    torch.ops.aten.transpose_.default(x, 0, 1)
    assert x.names == (None, None)


def test_multi_head_attention_with_plain_queries():
    keys = ones("batch", "source", "f")
    output, weights = torch.nn.MultiheadAttention(3, 1, batch_first=True)(
        torch.ones(3, 2, 3), keys, keys
    )
    assert (output.names, weights.names) == (("batch", None, None), ("batch", None, "source"))


CALLS = """
    x.roll(1,"b") x.roll(1.0,"b") x.roll(True,"b") x.roll((1,),("b",)) x.roll((1.0,),("b",))
    x.std(1) x.std(True) x.sum(1) x.sum(1.0) x.sum([1,"a"]) x.sum([1.0,"a"]) x.sum(1,True)
    x.sum(1,1) x.sum(torch.tensor(0)) x.sum(torch.tensor(1)) torch.sum(x,0) torch.sum(x,dim=1) x[0]
    x[True] x[:,:1]*p x[:,:2]*p[:,:2] x[p>0] x[p.long()] x[[0,1]] x[[True,False,True]] x.view(3,3)
    x.view(9) x.view(torch.int32) x.double().view(torch.int32) x.view(1,3,3) x[:2].view(2,3)
    x[:2].view(3,2) x.sum(1,True)*p x.sum(1,True)*p[:,:1] x.view(3,3)*p x[0,:,None]*x[0,None]
    x[0,:,None].expand(3,3)*x[0,None].expand(3,3) x.squeeze() x[:1].squeeze() x.to(p) p.to(x)
    x.type_as(p) x.clone().add_(1) torch.add(x,1,out=p.clone()) x.narrow(1,0,1)*p x.narrow(1,0,3)*p
    x.matrix_power(1) x.matrix_power(-1) x.max(p) x.max(1)[0] x[x>0] x[x.long()]
    x.sum("b",True) x.sum("b",False) x.sum("b",keepdim=True) x.roll(2,"b") x[:,1:] x[(0,1),] x[0,1]
    x[0,None] x[None,0] x[...,0] x[()] x[0][0] x[0]@x[1] x[0]@x.T x@p x+p[None] x.sum((0,),True)
""".split()  # noqa: SIM905


def test_the_cache_gives_what_the_rules_do(monkeypatch):
    def outcomes():
        for call in CALLS:
            operands = {"x": named(torch.eye(3), "a", "b"), "p": torch.ones(3, 3), "torch": torch}
            try:
                result = eval(call, operands)
                yield call, type(result), vars(result), result.tolist()
            except (TypeError, RuntimeError, IndexError) as error:
                yield call, type(error)

    cached = [*outcomes(), *outcomes()]
    assert sum(map(bool, plans._ROOTS.values())) > 10
    monkeypatch.setattr("namedloader.tensor.named_tensor.CALLERS", {})
    monkeypatch.setattr("namedloader.tensor.methods.subclasses_enabled", lambda: False)
    assert cached == [*outcomes()] * 2
    assert ('x.roll(1.0,"b")', TypeError) in cached


@pytest.mark.parametrize("modes", list(itertools.permutations(["off", "on", "strict"])))
def test_a_plan_of_one_mode_does_not_serve_another(modes):
    def outcome(operate):
        try:
            return operate(x, y).names
        except NamingError:
            return None

    a, b, c = (f"{letter}_{'_'.join(modes)}" for letter in "abc")
    x, y = ones(a, b), ones(a, c)
    expected = {"off": [(a, None), (a, c)], "on": [None, (a, c)], "strict": [None, None]}
    for mode in modes * 2:
        with checking(mode):
            assert [outcome(operator.add), outcome(operator.matmul)] == expected[mode]


def test_the_cache_stays_bounded(monkeypatch):
    def branches(branch):
        return 1 + sum(branches(each) for each in branch.values() if isinstance(each, dict))

    monkeypatch.setattr(plans, "_MOST_BRANCHES", 50)
    x = ones("a", "b")
    assert all(x.roll(shift, "b").names == ("a", "b") for shift in range(500))
    assert sum(branches(root) - 1 for root in plans._ROOTS.values()) <= 51


class Pooling(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names, self.linear = names, torch.nn.Linear(3, 3)

    def forward(self, x):
        x = named(x, *self.names) if self.names else x
        return (self.linear(x) * x).reshape(x.size("batch"), 3, 1).softmax("time").cumsum("batch")


@pytest.mark.parametrize("names", [("batch", "time"), None])
def test_export(names):
    def example(rows):
        return torch.randn(rows, 3) if names else named(torch.randn(rows, 3), "batch", "time")

    model, x = Pooling(names), example(5)
    program = torch.export.export(
        model, (example(2),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    torch.testing.assert_close(program.module()(unnamed(x)), unnamed(model(x)))
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_no_module_hook_is_installed_outside_export():
    importlib.import_module("torch.export._trace")
    assert not ones("a").is_mkldnn
    assert not torch.nn.modules.module._global_forward_pre_hooks
