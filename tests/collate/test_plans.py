"""A plan that is kept gives what a new one does, what aligning gives, and what stock gives."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from namedloader import Check, NamedCollate, NamedDataLoader, Pad, named, unnamed
from namedloader.collate.arrays import Arrays
from support import LARGE, assert_same, ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tagged():
    tensor = torch.ones(2)
    tensor.unit = "mm"
    return tensor


PLAIN = {
    "tensor": lambda: torch.tensor([1.0, 2.0]),
    "long": lambda: torch.tensor([3, 16777217]),
    "longer": lambda: torch.tensor([1.0, 2.0, 3.0]),
    "matrix": lambda: torch.ones(2, 1),
    "nan": lambda: torch.tensor([1.0, torch.nan]),
    "empty": lambda: torch.tensor([]),
    "array": lambda: np.array([1, 2], np.float32),
    "long array": lambda: np.array([3, 16777217]),
    "longer array": lambda: np.ones(3, np.float32),
    "int": lambda: 16777217,
    "float": lambda: 0.5,
    "bool": lambda: True,
    "scalar": lambda: np.float32(2),
    "list": lambda: [1, 2],
    "floats": lambda: [0.5, 16777216.0],
    "text": lambda: "ab",
    "none": lambda: None,
}
VALUES = PLAIN | {
    "tagged": tagged,
    "named": lambda: named(torch.ones(2), "t"),
    "other name": lambda: named(torch.ones(2), "u"),
    "nameless": lambda: named(torch.ones(2), None),
}
OPTIONS = [
    {},
    {"names": {"a": ("t",)}},
    {"names": {...: ("t",)}, "pad": Pad("t", mask="mask")},
    {"names": {"a": ("t",)}, "concat": "t", "check": {"a": Check(high=16777216)}},
    {"check": {"a": Check(high=16777216, finite=True), "b": Check(dtype=torch.float32)}},
]


@st.composite
def batches(draw, kinds):
    """Samples that are alike, but for at most one field of the last."""
    kind = st.sampled_from(list(kinds))
    fields = {key: draw(kind) for key in draw(st.sampled_from(["ab", "ab", "ba", "a", "abc"]))}
    last = fields | draw(st.dictionaries(st.sampled_from("abc"), kind, max_size=1))
    return [{key: kinds[name]() for key, name in each.items()} for each in (fields, fields, last)]


def outcome(collate, samples):
    try:
        batch = collate(samples)
    except Exception as error:
        return [type(error), str(error)]
    return [batch, [vars(value) for value in batch.values() if torch.is_tensor(value)]]


@given(st.lists(batches(VALUES), min_size=2, max_size=4), st.sampled_from(OPTIONS))
@settings(max_examples=500)
def test_a_kept_plan_gives_what_aligning_each_batch_does(series, options):
    collate = NamedCollate(**options)
    for samples in series:
        with mock.patch.object(Arrays, "_naming", return_value=None):
            expected = outcome(NamedCollate(**options), samples)
        assert_same(outcome(collate, samples), expected)


@given(st.lists(batches(PLAIN), min_size=2, max_size=4))
@settings(max_examples=300)
def test_a_kept_plan_gives_what_stock_does(series):
    collate = NamedCollate()
    for samples in series:
        expected = None
        with contextlib.suppress(Exception):
            expected = default_collate(samples)
        if expected is not None and len(samples[-1]) == len(expected):  # Stock drops extra keys.
            assert_same(collate(samples), expected)


def test_like_batches_are_planned_once():
    collate = NamedCollate(names={"a": ("t",)})
    samples = [{"a": np.ones(2), "b": torch.ones(3)}] * 2
    first = collate(samples)
    with mock.patch("namedloader.collate.arrays.Alignment", side_effect=AssertionError):
        assert_same(collate(samples), first)


def test_a_batch_can_be_resized_as_stocks_can():
    for field in NamedCollate(check=(Check(low=0),))([(torch.ones(1), np.ones(1), 1)]):
        assert field.resize_(9).shape == (9,)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * field for field in super().__getitem__(index)]


ROWS = torch.arange(24.0).view(8, 3)
TABLES = {
    "tensors": TensorDataset(ROWS, torch.arange(8), ROWS > 9, ROWS.bfloat16(), ROWS * 1j),
    "subsets": Subset(Subset(TensorDataset(ROWS), [7, 5, 3, 1, 0, -2]), range(5, -1, -1)),
    "tensor indices": Subset(TensorDataset(ROWS), torch.arange(8)),
    "large": TensorDataset(torch.randn(8, LARGE)),
    "channels last": TensorDataset(torch.randn(8, 3, 4, 5).to(memory_format=torch.channels_last)),
    "transposed": TensorDataset(torch.randn(3, 8).T),
    "unsigned": TensorDataset(ROWS.to(torch.uint16)),
    "subclass": Doubled(ROWS),
    "tensor": ROWS,
    "vector": torch.arange(8),
    "array": ROWS.numpy().copy(),  # Sending ROWS to a worker moves its memory.
    "columns": np.asfortranarray(ROWS.numpy()),
    "numbers": np.arange(8, dtype=np.int16),
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_what_stock_does(table, workers):
    sampler = [[3, 0, 3], [5], [-1, 2]]
    ours = list(NamedDataLoader(TABLES[table], batch_sampler=sampler, num_workers=workers))
    assert_same(ours, list(DataLoader(TABLES[table], batch_sampler=sampler)))


def test_a_table_is_not_read_row_by_row():
    with mock.patch.object(TensorDataset, "__getitem__", side_effect=AssertionError):
        ((batch,),) = NamedDataLoader(Subset(TensorDataset(ROWS), [2, 1]), 2)
    assert batch.tolist() == ROWS[[2, 1]].tolist()


@pytest.mark.parametrize("table", ["tensors", "subsets", "array"])
@pytest.mark.parametrize("bad", [8, -9, 1.5, 2**70, "a"])
def test_a_bad_index_raises_what_stock_does(table, bad):
    with pytest.raises(Exception) as stock:
        list(DataLoader(TABLES[table], batch_sampler=[[0, bad]]))
    with pytest.raises(stock.type):
        list(NamedDataLoader(TABLES[table], batch_sampler=[[0, bad]]))


@pytest.mark.parametrize("table", [ROWS, TABLES["array"], named(ROWS, "row", "f")], ids=type)
def test_options_apply_to_a_table(table, workers):
    def load(**options):
        return list(NamedDataLoader(table, 4, names=("f", "batch"), num_workers=workers, **options))

    assert [(b.names, b.shape) for b in load(pad=Pad("f", to=5))] == [(("f", "batch"), (5, 4))] * 2
    assert ids(load(check=Check(low=1), max_skipped=1)) == ids([ROWS[1:4].T, ROWS[4:].T])
    assert_same(unnamed(load(as_list=True)[1][0]), ROWS[4])
