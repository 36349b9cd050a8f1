"""Whatever a worker returns arrives as it was."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import NamedDataLoader, NamedTensor, named, names_of, unnamed
from namedloader.transport.packing import pack
from namedloader.transport.unpacking import unpack
from support import CARRIERS, LARGE, START_METHODS, Calls, assert_same, bits, identity, with_names

pytestmark = pytest.mark.usefixtures("source")

DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32,
    torch.int64, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16,
    torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128,
]  # fmt: skip


class Foreign(torch.Tensor):
    pass


class Volume(NamedTensor):
    pass


def sent(make):
    (value,) = NamedDataLoader(Calls(lambda _: make(), 1), None, num_workers=1, collate_fn=identity)
    return value


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (3,), (4 * LARGE,)])
def test_every_dtype(shape):
    tensors = [torch.randint(9, shape).to(dtype) for dtype in DTYPES]
    fields = tensors + [named(tensor, *"xy"[: len(shape)]) for tensor in tensors]
    assert_same(sent(lambda: fields), fields)
    (batch,) = NamedDataLoader([fields] * 2, 2, num_workers=1)
    assert_same(unnamed(batch), [torch.stack([tensor] * 2) for tensor in tensors] * 2)


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("shared", [False, True])
def test_conjugate_and_negative_views(size, shared):
    data = torch.randn(size, dtype=torch.complex64)
    if shared:
        data.share_memory_()
    views = [data.conj(), data.conj().imag, named(data.conj(), "x")]
    assert_same(sent(lambda: views), views, strides=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_nested_quantized_and_meta_tensors():
    dense = torch.eye(3)
    arrived = sent(
        lambda: [
            dense.to_sparse(),
            dense.to_sparse_csr(),
            named(dense, "a", "b").to_sparse(),
            torch.nested.nested_tensor([dense[:1], dense]),
            torch.nested.nested_tensor([dense[:1], dense], layout=torch.jagged),
            torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
            named(dense.to("meta"), "a", "b"),
        ]
    )
    *sparse, nested, jagged, quantized, meta = arrived
    assert [t.layout for t in sparse] == [torch.sparse_coo, torch.sparse_csr, torch.sparse_coo]
    assert all(torch.equal(tensor.to_dense(), dense) for tensor in sparse)
    assert sparse[2].names == meta.names == ("a", "b")
    assert_same([*nested.unbind(), *jagged.unbind()], [dense[:1], dense] * 2)
    assert torch.equal(quantized.dequantize(), dense)
    assert meta.is_meta


@pytest.mark.parametrize("size", [4, LARGE])
def test_aliasing_and_strides_are_kept(size):
    data = torch.arange(2.0 * size).view(2, size)
    fields = [data, data.T, data[1], data.view(torch.uint8)[0, 1:], data[0].expand(3, -1), data]
    arrived = sent(lambda: fields)
    assert_same(arrived, fields)
    assert arrived[0] is arrived[-1]
    arrived[0].zero_()
    assert not any(field.any() for field in arrived)


@pytest.mark.parametrize("size", [4, LARGE])
def test_separate_storages_over_one_array_arrive_as_copies(size):
    array = np.ones(size)
    first, *others = sent(
        lambda: [torch.from_numpy(array), torch.from_numpy(array), array, array[1:]]
    )
    first.zero_()
    assert all(other.all() for other in others)
    others[1][:] = 0
    assert others[2].all()


def test_a_slice_of_a_mapped_file(tmp_path):
    np.arange(9, dtype=np.float32).tofile(tmp_path / "data")
    assert sent(lambda: torch.from_file(str(tmp_path / "data"), size=9)[2:4]).tolist() == [2, 3]


def test_an_attribute_that_cannot_be_pickled_is_dropped_with_a_warning():
    tensor = named(torch.ones(LARGE), "x")
    tensor.unit, tensor.decode = "mm", lambda: 0
    with pytest.warns(UserWarning, match="attribute 'decode' cannot be pickled"):
        (batch,) = NamedDataLoader([tensor], num_workers=1)
    assert (batch.names, batch.unit, batch.sum().item()) == (("batch", "x"), ["mm"], LARGE)


def test_each_field_has_a_storage_of_its_own_size():
    (batch,) = NamedDataLoader([(torch.ones(LARGE), torch.ones(3), 1)] * 3, 3, num_workers=1)
    assert [field.untyped_storage().nbytes() for field in batch] == [f.nbytes for f in batch]


def test_a_small_view_does_not_bring_its_storage():
    table = torch.randn(1000, 1000)
    for views in ([table[5]], [table[:, 5]], [table[:, 5], table[:, 7]]):
        arrived = sent(lambda views=views: views)
        assert_same(arrived, views, strides=False)
        assert {view.untyped_storage().nbytes() for view in arrived} == {4000}


def test_scattered_views_that_share_elements_still_do():
    column = torch.randn(1000, 1000)[:, 5]
    whole, part = sent(lambda: [column, column[10:]])
    whole.zero_()
    assert not part.any()


@st.composite
def views(draw):
    dtype = draw(st.sampled_from([torch.uint8, torch.int16, torch.float64]))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    strides = [draw(st.integers(0, 4)) for _ in shape]
    return dtype, shape, strides, draw(st.integers(0, 8))


@given(st.lists(views(), max_size=5))
@settings(max_examples=200)
def test_any_views_of_one_storage(specs):
    memory = torch.arange(256, dtype=torch.uint8) % 100
    fields = [memory.view(dtype).as_strided(*geometry) for dtype, *geometry in specs]
    arrived = unpack(*pack(fields, None))
    assert_same(arrived, fields)
    for ours, theirs in zip(arrived[:1], fields[:1], strict=True):
        ours.zero_(), theirs.zero_()
    assert list(map(bits, arrived)) == list(map(bits, fields))


@pytest.mark.parametrize("size", [3, LARGE])
def test_types_attributes_and_requires_grad(size):
    def make():
        fields = [
            torch.ones(size, requires_grad=True),
            torch.nn.Parameter(torch.ones(size)),
            named(torch.ones(size), "x").requires_grad_(),
            torch.ones(size).as_subclass(Volume).rename("x").requires_grad_(),
            torch.ones(size).as_subclass(Foreign).requires_grad_(),
        ]
        for field in fields:
            field.extra = {"mask": named(torch.zeros(2), "y"), "owner": field}
        return fields

    arrived = sent(make)
    assert_same(arrived, make())
    for field in arrived:
        assert field.requires_grad
        assert field.is_leaf
        assert field.extra["mask"].names == ("y",)
        assert field.extra["owner"] is field


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_tensor_shared_on_purpose_stays_shared(carrier):
    shared = torch.zeros(3).share_memory_()
    arrived = sent(lambda: with_names(carrier, shared, "x"))
    shared += 1
    assert (names_of(arrived), unnamed(arrived).tolist()) == (("x",), [1, 1, 1])


def test_arrays_and_other_objects():
    frozen = np.arange(2.0 * LARGE)
    frozen.flags.writeable = False
    fields = [frozen, frozen.astype(">i4").reshape(2, -1), frozen[::2], np.arange(3), "x" * 10**6]
    arrived = sent(lambda: fields)
    assert_same(arrived[:1] + arrived[2:], fields[:1] + fields[2:])
    assert arrived[1].tolist() == fields[1].tolist()
    assert all(array.flags.writeable for array in arrived[:4])


class Refilling(torch.utils.data.Dataset):
    def __init__(self, size):
        self.buffer = torch.zeros(size)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.buffer.fill_(index)


@pytest.mark.parametrize(("method", "size"), [("fork", 1), *[(m, LARGE) for m in START_METHODS]])
def test_a_dataset_may_refill_one_buffer(method, size):
    loader = NamedDataLoader(Refilling(size), None, num_workers=1, multiprocessing_context=method)
    assert [sample.unique().item() for sample in list(loader)] == [0, 1, 2, 3]


def test_a_dataset_of_more_tensors_than_a_forkserver_can_share():
    counter = torch.zeros(1).share_memory_()
    rows = [(named(torch.full((3,), i), "x"), torch.tensor(i / 2)) for i in range(300)]
    options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
    for batch, expected in zip(
        NamedDataLoader(rows, 50, **options), NamedDataLoader(rows, 50), strict=True
    ):
        assert_same(batch, expected)
    late = Calls(lambda i: rows[i][1] + counter.add_(1), 1)
    assert len(list(NamedDataLoader(late, **options))) == counter.item() == 1
