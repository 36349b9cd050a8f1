import copy
import pickle
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from namedloader import NamedDataLoader, SharedList
from namedloader.sources import shared_list
from support import START_METHODS, Calls, assert_same, filled, said

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Linux or macOS")

RECORDS = st.lists(st.none() | st.integers() | st.text() | st.tuples(st.binary()), max_size=8)


def outcome(sequence, index):
    try:
        return sequence[index]
    except (IndexError, TypeError, ValueError) as error:
        return type(error)


@given(RECORDS, st.lists(st.slices(10), max_size=2), st.integers(-10, 10))
def test_it_behaves_as_a_tuple(records, slices, index):
    ours, theirs = SharedList(iter(records)), tuple(records)
    for each in slices:
        ours, theirs = ours[each], theirs[each]
    assert (len(ours), bool(ours), hash(ours)) == (len(theirs), bool(theirs), hash(theirs))
    assert ours == theirs == ours == pickle.loads(pickle.dumps(ours)) == copy.deepcopy(ours)
    assert ours != (*theirs, 0) and ours != list(theirs)
    assert outcome(ours, index) == outcome(theirs, index)
    assert list(reversed(ours)) == list(reversed(theirs))
    assert [ours.index(each) for each in theirs] == [theirs.index(each) for each in theirs]


@pytest.mark.parametrize(
    "index", [True, np.int8(-1), torch.tensor(1), 10**30, 1.0, "a", None, [0], slice(0, 1, 0)]
)
def test_odd_indices(index):
    assert outcome(SharedList("abc"), index) == outcome(tuple("abc"), index)


def test_errors_name_it():
    with pytest.raises(IndexError, match="SharedList index out of range"):
        SharedList()[0]
    with pytest.raises(TypeError, match="SharedList indices must be integers or slices, not str"):
        SharedList()["a"]


def test_nothing_changes_it():
    shared = SharedList([{"list": [], "tensor": filled(1)}])
    shared[0]["list"].append(1)
    shared[0]["tensor"].add_(1)
    assert_same(shared[0], {"list": [], "tensor": filled(1)})
    with pytest.raises(TypeError):
        shared[0] = 1


def test_a_pickle_holds_names_and_attributes_and_only_its_own_slice():
    records = [torch.ones(1), *map(filled, range(20))]
    records[0].origin = "here"
    data = pickle.dumps(SharedList(records)[:2])
    assert_same(list(pickle.loads(data)), records[:2])
    assert pickle.loads(data)[0].origin == "here"
    assert len(data) < 2 * filled(0).nbytes


def private_bytes():
    return psutil.Process().memory_full_info().uss


class Growth:
    """Reads every record, and gives their sum and how far the process has grown by that."""

    def __init__(self, records):
        self.records = records

    def __call__(self, index):
        before = private_bytes()
        return sum(record["id"] for record in self.records), private_bytes() - before


@pytest.mark.skipif(sys.platform != "linux", reason="measures a fork")
def test_a_forked_worker_copies_nothing(forks):
    def growth(records):
        ((total, grown),) = NamedDataLoader(Calls(Growth(records), 1), None, num_workers=1)
        assert total == sum(range(100_000))
        return grown

    records = [{"id": i, "path": f"{i}.jpg"} for i in range(100_000)]
    assert growth(SharedList(records)) < 0.1 * growth(records)


def peak_when_read(records):
    return lambda index: (len(records[index]), records[index][0], private_bytes())


@pytest.mark.parametrize("method", [each for each in START_METHODS if each != "fork"][-1:])
def test_a_worker_that_is_not_forked_starts_without_a_copy(method):
    def sample(count):
        records = SharedList(bytes([i]) * (1 << 20) for i in range(count))
        dataset = Calls(peak_when_read(records[::-1]), 1)
        (found,) = NamedDataLoader(dataset, None, num_workers=1, multiprocessing_context=method)
        assert tuple(found[:2]) == (1 << 20, count - 1)
        return found[2]

    assert sample(100) - sample(1) < 30 << 20


def test_bad_records(monkeypatch):
    with pytest.raises(TypeError, match="only the keys"):
        SharedList({"a": 1})
    with pytest.raises(TypeError) as caught:
        SharedList([1, 2, {"lock": threading.Lock()}])
    assert "record 2['lock']" in said(caught.value)
    monkeypatch.setattr(shared_list, "memory_limit", lambda: 1 << 22)
    with pytest.raises(MemoryError, match="more than the 4,194,304 bytes"):
        SharedList(iter(lambda: bytes(1000), None))
