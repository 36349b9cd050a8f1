"""The loader says which sample is wrong, stuck or slow."""

import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import threading
import time

import h5py
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from namedloader import NamedDataLoader
from support import Calls, ids, run_python, said, warned

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")


class Together(Calls):
    def __getitems__(self, indices):
        return [self.function(index) for index in indices]


@pytest.mark.parametrize("cls", [Calls, Together])
@pytest.mark.parametrize("method", ["process", "thread"])
def test_the_one_index_that_raised(cls, method, workers):
    dataset = Subset(cls(lambda i: 1 // (i - 117), 200), range(100, 200))
    with pytest.raises(ZeroDivisionError) as error:
        list(NamedDataLoader(dataset, 8, num_workers=workers, worker_method=method))
    assert "raised this for index 17." in said(error.value)
    assert "16" not in said(error.value).rpartition("ZeroDivisionError")[2]


def stuck_at_5(go):
    def wait_for_the_disk(index):
        if index == 5:
            go.wait(60)
        return index

    return Calls(wait_for_the_disk, 8)


@posix_only
@pytest.mark.parametrize("method", ["process", "thread"])
def test_a_timeout_says_who_waits_where(method):
    go = multiprocessing.Event()
    loader = NamedDataLoader(stuck_at_5(go), 4, num_workers=2, timeout=1, worker_method=method)
    batches = iter(loader)
    first = next(batches)
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*worker 1.*index 5.*wait_for_the_disk"):
        next(batches)
    go.set()
    assert ids([first, *batches]) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@posix_only
def test_a_long_wait_gets_one_warning(monkeypatch):
    monkeypatch.setattr("namedloader.run.iterator._STALL_SECONDS", 0.7)
    go = multiprocessing.Event()
    batches = iter(NamedDataLoader(stuck_at_5(go), 4, num_workers=2))
    with warned() as texts:
        threading.Timer(2, go.set).start()
        assert len(list(batches)) == 2
    (text,) = texts
    assert re.search(r"(?s)worker 1.*index 5.*wait_for_the_disk", text)


def crash():
    faulthandler.disable()
    ctypes.string_at(0)


@posix_only
@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os._exit(3), "exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*out of memory"),
        (crash, "Segmentation fault.*SIGSEGV"),
    ],
)
def test_a_death_says_where_and_why(die, message):
    loader = NamedDataLoader(Calls(lambda i: die() if i == 3 else i, 8), 2, num_workers=2)
    batches, seen = iter(loader), []
    for _ in range(2):  # The sample is tried once more before it is left out.
        with pytest.raises(RuntimeError, match=message) as error:
            seen.extend(batches)
        assert "reading index 3." in str(error.value)
    assert sorted(ids([*seen, *batches])) == [[0, 1], [2], [4, 5], [6, 7]]


def test_what_cannot_be_pickled_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        inner = Calls(int, 1)
        inner.sources = {"scans": file}
        loader = NamedDataLoader(Subset(inner, [0]), num_workers=1, multiprocessing_context="spawn")
        with pytest.raises(TypeError) as error:
            iter(loader)
    assert "dataset.dataset.sources['scans'] cannot be pickled" in said(error.value)
    assert "on first use" in said(error.value)


NOTEBOOK = """
import collections, dataclasses, enum, multiprocessing, torch
from namedloader import Check, NamedDataLoader

@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    pair: tuple

Pair = collections.namedtuple("Pair", "left right")
class Corrupt(Exception): pass

class Scans(torch.utils.data.Dataset):
    scale = staticmethod(lambda x: 2 * x)
    def __len__(self): return 2
    def __getitem__(self, i):
        if i: raise Corrupt(i)
        return Sample(self.scale(torch.ones(1)), Pair(1, 2))

for method in set(multiprocessing.get_all_start_methods()) - {"fork"}:
    check = {"image": Check(test=lambda image: image > 1)}
    loader = NamedDataLoader(Scans(), num_workers=1, check=check, multiprocessing_context=method)
    batches = iter(loader)
    batch = next(batches)
    assert (type(batch), type(batch.pair), batch.image.item()) == (Sample, Pair, 2)
    try: next(batches)
    except Corrupt: print("caught")
"""


def test_what_a_notebook_defines_reaches_workers():
    methods = {"spawn", "forkserver"}.intersection(multiprocessing.get_all_start_methods())
    assert run_python("-c", NOTEBOOK).split() == ["caught"] * len(methods)


def test_statistics(workers):
    dataset = Calls(lambda i: time.sleep(0.3 * (i == 13)) or i, 24)
    loader = NamedDataLoader(dataset, 4, num_workers=workers)
    assert str(loader.stats()) == "no batch has been loaded yet"
    list(loader)
    stats = loader.stats()
    (index, seconds), *_ = stats.slowest
    assert (stats.batches, index, stats.skipped) == (6, 13, [])
    assert 0.3 <= seconds <= stats.read_seconds
    assert 0.5 < stats.wait_fraction <= 1
    assert re.search(r"(?s)slowest +13 .*is the bottleneck, mostly in reading", str(stats))


def test_a_slow_sample_among_very_quick_ones_is_found(monkeypatch):
    monkeypatch.setattr("namedloader.sources.timing._QUICK_SAMPLE_SECONDS", 0.05)
    dataset = Calls(lambda i: time.sleep(0.3 * (i in (101, 105))) or i, 120)
    loader = NamedDataLoader(dataset, 2)
    list(loader)
    # The first is known by its batch alone, and makes the reader time single samples again.
    assert sorted(str(index) for index, _ in loader.stats().slowest[:2]) == ["105", "[100, 101]"]


def test_statistics_of_a_loader_that_keeps_up():
    loader = NamedDataLoader(range(3))
    for _ in loader:
        time.sleep(0.1)
    assert "not the bottleneck" in str(loader.stats())


def test_statistics_tell_collating_from_reading():
    loader = NamedDataLoader(range(2), collate_fn=lambda _: time.sleep(0.05))
    list(loader)
    assert "mostly in collating" in str(loader.stats())


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items(get_worker_info().id))


class Whole(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


@pytest.mark.parametrize(
    "items", [lambda: range(9), lambda: [{"x": torch.full((2,), i)} for i in range(99)]]
)
def test_a_stream_that_every_worker_reads_whole_is_an_error(items):
    with pytest.raises(RuntimeError, match=r"workers \d and \d the same samples.*get_worker_info"):
        list(NamedDataLoader(Whole(items), 2, num_workers=2))
    assert len(list(NamedDataLoader(Whole(items), None, num_workers=1))) == len(items())


@pytest.mark.parametrize(
    "stream",
    [
        Stream(lambda worker: range(worker, 9, 2)),
        Stream(lambda worker: [*range(40), 40 + worker]),
        Whole(lambda: [0] * 9),
        Whole(lambda: torch.rand(9)),
    ],
    ids=["divided", "begins alike", "constant", "random"],
)
def test_other_streams_are_not_refused(stream):
    with warned() as texts:
        assert len(list(NamedDataLoader(stream, None, num_workers=2))) >= 9
    assert texts == []


def stop_at_5(index):
    return next(iter([])) if index == 5 else index


def test_a_stop_iteration_from_getitem(workers):
    with pytest.raises(RuntimeError, match=r"raised StopIteration.*index 5"):
        list(NamedDataLoader(Calls(stop_at_5, 9), 2, num_workers=workers))
    assert ids(DataLoader(Calls(stop_at_5, 9), 2)) == [[0, 1], [2, 3]]  # Stock loses the rest.


@pytest.mark.parametrize("method", ["process", "thread"])
def test_a_timeout_without_end(method):
    dataset = Calls(lambda i: time.sleep(0.01) or i, 2)
    loader = NamedDataLoader(dataset, num_workers=1, timeout=float("inf"), worker_method=method)
    assert ids(loader) == [[0], [1]]


def test_a_stuck_worker_holds_no_more_than_its_prefetch():
    go = multiprocessing.Event()
    dataset = Calls(lambda i: (i or go.wait(60), i)[1], 12)
    batches = iter(NamedDataLoader(dataset, None, num_workers=2, in_order=False, timeout=20))
    first = [next(batches) for _ in range(10)]
    go.set()
    assert (first, list(batches)) == ([1, *range(3, 12)], [0, 2])
