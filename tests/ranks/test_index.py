"""`index=` needs no `ranks=`."""

import collections
import dataclasses

import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from namedloader import Check, CollateError, NamedDataLoader, Pad
from support import Calls, assert_same, identity

INDEX, DATA = torch.tensor([2, 0]), torch.tensor([12, 10])
Pair = collections.namedtuple("Pair", "x id")


@dataclasses.dataclass
class Record:
    x: object
    id: object = None


@pytest.mark.parametrize(
    ("sample", "options", "expected"),
    [
        (identity, {}, [DATA, INDEX]),
        (lambda x: (x, x), {}, [DATA, DATA, INDEX]),
        (lambda x: {"x": x}, {}, {"x": DATA, "id": INDEX}),
        (lambda x: Pair(x, None), {}, Pair(DATA, INDEX)),
        (Record, {}, Record(DATA, INDEX)),
        (str, {}, [["12", "10"], INDEX]),
        (identity, {"as_list": True}, [[12, 10], INDEX]),
        (identity, {"collate_fn": identity}, [[12, 10], INDEX]),
        (lambda x: (x, x), {"collate_fn": default_collate}, [DATA, DATA, INDEX]),
        (identity, {"collate_fn": lambda xs: (min(xs), max(xs))}, (10, 12, INDEX)),
    ],
)
def test_where_it_goes(sample, options, expected):
    dataset = Calls(lambda i: sample(10 + i), 3)
    (batch,) = NamedDataLoader(dataset, 2, sampler=[2, 0], index="id", **options)
    assert_same(batch, expected)


def test_after_a_mask():
    options = {"names": ("t",), "pad": Pad("t", mask="mask"), "index": "id"}
    ((_, mask, index),) = NamedDataLoader([torch.ones(1), torch.ones(2)], 2, **options)
    assert (mask.dtype, index.tolist()) == (torch.bool, [0, 1])


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_after_skipped_samples(workers):
    options = {"check": Check(low=0), "max_skipped": 2, "num_workers": workers}
    ((values, index),) = NamedDataLoader([5, None, -1, 8], 4, index="id", **options)
    assert (values.tolist(), index.tolist()) == ([5, 8], [0, 3])


def test_of_a_table_and_from_its_end():
    loader = NamedDataLoader(TensorDataset(torch.arange(4)), 2, sampler=[0, 1, -1], index="id")
    assert [index.tolist() for _, index in loader] == [[0, 1], [3]]


@pytest.mark.parametrize(
    ("dataset", "sampler", "message"),
    [
        ([{"id": 1}], None, "already hold data"),
        ([collections.namedtuple("Single", "x")(1)], None, "Declare that field"),
        ({"a": 1}, ["a"], "integers, but the sampler gave 'a'"),
    ],
)
def test_where_it_cannot_go(dataset, sampler, message):
    with pytest.raises(CollateError, match=message):
        list(NamedDataLoader(dataset, sampler=sampler, index="id"))
