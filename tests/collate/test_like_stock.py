"""Torch's `default_collate`, run without workers, is the oracle."""

import collections
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate, default_convert

from namedloader import NamedDataLoader, named, named_collate, names_of, unnamed
from namedloader.tensor.containers import leaves, map_leaves
from support import assert_same

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32,
    torch.float64, torch.complex64,
]  # fmt: skip
LAYOUTS = {
    "contiguous": lambda t: t,
    "reversed": lambda t: (
        t.permute(*reversed(range(t.ndim)), *()).contiguous().permute(*reversed(range(t.ndim)))
    ),
    "channels_last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t[:1].expand(t.shape),
    "conjugate": lambda t: t.conj(),
}
SHAPES = st.one_of(
    st.lists(st.integers(0, 3), max_size=4),
    st.sampled_from([[70_000], [3, 150, 150], [2, 3, 90, 90]]),
)


@st.composite
def tensor_columns(draw, count):
    shape = draw(SHAPES)

    def choices(options):
        mixed = st.lists(st.sampled_from(options), min_size=count, max_size=count)
        return draw(st.one_of(st.sampled_from(options).map(lambda one: [one] * count), mixed))

    column = []
    for dtype, layout in zip(choices(DTYPES), choices(list(LAYOUTS)), strict=True):
        tensor = torch.randint(300, shape).to(dtype)
        column.append(
            LAYOUTS[layout](tensor * 1j if dtype.is_complex else tensor) if shape else tensor
        )
    return column


def columns(count):
    """Lists of `count` samples with one structure."""

    def each(values):
        return st.lists(values, min_size=count, max_size=count)

    def as_arrays(tensors):
        return [
            t.resolve_conj().to(torch.int32 if t.dtype is torch.bfloat16 else t.dtype).numpy()
            for t in tensors
        ]

    def containers(children):
        def keyed(cls):
            def build(fields):
                rows = zip(*fields.values(), strict=True)
                return [cls(dict(zip(fields, row, strict=True))) for row in rows]

            return st.dictionaries(st.sampled_from(["a", "b", 3]), children, min_size=1).map(build)

        def listed(cls, size=None):
            fields = st.lists(children, min_size=size or 1, max_size=size or 3)
            return fields.map(lambda fields: [cls(row) for row in zip(*fields, strict=True)])

        mappings = (dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType)
        sequences = (list, tuple, collections.deque)
        return st.one_of(*map(keyed, mappings), *map(listed, sequences), listed(Pair._make, 2))

    scalars = st.one_of(
        each(st.integers(-(2**63), 2**63 - 1)),
        each(st.floats(allow_nan=False)),
        each(st.booleans()),
        each(st.one_of(st.integers(0, 9), st.floats(0, 1), st.booleans())),
        each(st.integers(0, 9).map(np.int16)),
        each(st.text(max_size=2)),
        each(st.binary(max_size=2)),
        each(st.sampled_from([()])),
    )
    arrays = st.one_of(tensor_columns(count), tensor_columns(count).map(as_arrays))
    return st.recursive(st.one_of(arrays, scalars), containers, max_leaves=4)


SAMPLES = st.integers(1, 4).flatmap(columns)


def has_proxy(value):
    return "mappingproxy" in repr(map_leaves(lambda leaf: 0, value))


@given(SAMPLES)
@settings(max_examples=300)
def test_same_batch(samples):
    assert_same(named_collate(samples), default_collate(samples))


@pytest.mark.long
@given(SAMPLES.filter(lambda samples: not has_proxy(samples)), st.booleans())
@settings(max_examples=80)
def test_same_batch_from_a_worker(samples, in_stock_loader):
    options = {"batch_size": len(samples), "num_workers": 1}
    if in_stock_loader:
        (batch,) = DataLoader(samples, collate_fn=named_collate, **options)
    else:
        (batch,) = NamedDataLoader(samples, **options)
    assert_same(batch, default_collate(samples))


@given(SAMPLES)
def test_names_change_nothing_else(samples):
    def name(leaf):
        return named(leaf, *"pqrs"[: leaf.ndim]) if torch.is_tensor(leaf) else leaf

    batch = named_collate([map_leaves(name, sample) for sample in samples])
    assert_same(unnamed(batch), default_collate(samples))
    fields = dict(leaves(batch))
    for path, leaf in leaves(samples[0]):
        if torch.is_tensor(leaf):
            assert names_of(fields[path]) == ("batch", *"pqrs"[: leaf.ndim])


@given(SAMPLES)
def test_same_conversion_without_batching(samples):
    assert_same(
        list(NamedDataLoader(samples, batch_size=None)), list(map(default_convert, samples))
    )


@pytest.mark.parametrize(
    "samples",
    [
        [[1, 2], [1]],
        [{"a": 1}, {"b": 1}],
        [object(), object()],
        [np.array(["a"]), np.array(["b"])],
        [torch.ones(2), torch.ones(3)],
        [torch.ones(2), 1.0],
        [torch.eye(2).to_sparse_csr()] * 2,
        [1, 2**70],
        [1.0, None],
        [1, None],
        [1, "a"],
        [{"a": 1}, 3],
        [],
    ],
)
def test_errors_keep_their_types(samples):
    with pytest.raises(Exception) as stock:
        default_collate(samples)
    with pytest.raises(stock.type):
        named_collate(samples)


def test_gradients_reach_the_samples_without_workers():
    weight = torch.ones(3, requires_grad=True)
    named_collate([named(weight * 2, "x"), named(weight * 3, "x")]).sum().backward()
    assert weight.grad.tolist() == [5, 5, 5]
