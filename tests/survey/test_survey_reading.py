"""What a survey takes, how it stops, and what it leaves behind."""

import asyncio
import gc
import io
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch
from surveyed import Faulty, broken, found
from torch.utils import data

from namedloader import NamedDataLoader, survey
from namedloader.surveys.record import FieldRecord
from support import Calls

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Stream(data.IterableDataset):
    """Its iterator goes on after an exception, unless it is a generator."""

    def __init__(self, dataset, is_generator=False):
        self.dataset, self.is_generator = dataset, is_generator

    def __iter__(self):
        info, indices = data.get_worker_info(), range(len(self.dataset))
        indices = indices[info.id :: info.num_workers] if info else indices
        samples = map(self.dataset.__getitem__, indices)
        return (sample for sample in samples) if self.is_generator else samples


def nothing(sample):
    return None


def doubled(sample):
    return sample.double()


ONES = [torch.ones(2)] * 50
FAULTY = Faulty(ONES, {0: doubled, 21: nothing, 25: broken})
ENDLESS = Calls(float, 2**60)


def test_a_stream():
    report = survey(Stream(FAULTY))
    assert found(report) == {(0, "dtype"), (21, "none"), (25, "error")}
    assert (report.count, report.partial) == (50, False)
    assert sum(map(len, NamedDataLoader(Stream(ONES), 8, **report.options))) == 50
    with pytest.raises(TypeError, match="measures a stream as it is read"):
        report.sizes("dim0")


def test_a_stream_in_two_workers():
    report = survey(Stream(FAULTY), num_workers=2)
    assert report.bad == [(0, 0), (1, 10), (1, 12)]
    assert "sample 12 of worker 1: raises OSError: truncated file\n" in str(report)


def test_a_generator_that_raises_loses_no_sample_before():
    report = survey(Stream(FAULTY, is_generator=True))
    assert found(report) == {(0, "dtype"), (21, "none"), (25, "error")}
    assert (report.count, report.partial) == (26, True)


def test_a_stream_that_only_raises_comes_to_an_end():
    report = survey(Stream(Calls(broken, 2**60)))
    assert report.partial
    assert len(report.bad) == report.count >= 1000


@pytest.mark.parametrize("dataset", [ENDLESS, Stream(ENDLESS)], ids=type)
def test_limit(dataset, workers):
    report = survey(dataset, limit=37, num_workers=workers)
    assert (report.count, report.field().count, report.partial) == (37, 37, True)
    assert "Partial: stopped at the limit" in str(report)


@pytest.mark.parametrize("limit", [50, 99])
def test_a_limit_that_leaves_nothing_out(limit):
    assert not survey(ONES, limit=limit).partial


def test_a_dataset_without_a_length():
    class Unsized:
        def __getitem__(self, index):
            return np.ones(index + 1)

    assert survey(Unsized(), limit=20).field().sizes == ((1, 20),)
    assert survey(Unsized(), limit=20).partial
    with pytest.raises(TypeError, match="limit="):
        survey(Unsized())


def test_getitems_and_subset():
    class Batched(Faulty):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    dataset = data.Subset(Batched(ONES, FAULTY.faults), range(20, 50))
    assert found(survey(dataset)) == {(1, "none"), (5, "error")}


def test_an_asynchronous_dataset():
    class Remote(Faulty):
        async def __getitem__(self, index):
            await asyncio.sleep(0)
            return super().__getitem__(index)

    dataset = data.Subset(Remote(ONES, FAULTY.faults), range(30))
    assert found(survey(dataset)) == {(0, "dtype"), (21, "none"), (25, "error")}


def process_id(index):
    return os.getpid()


def test_workers_do_the_reading():
    processes = survey(Calls(process_id, 200), num_workers=2).field().classes
    assert os.getpid() not in processes
    assert sum(processes.values()) == 200


def test_no_samples():
    report = survey([])
    assert (report.count, report.fields, report.options, report.partial) == (0, {}, {}, False)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (iter(ONES), {}, "not a list_iterator"),
        ("data/", {}, "not a str"),
        (data.DataLoader(ONES), {}, "loader.dataset"),
        (ONES, {"limit": 0}, "limit= takes"),
        (ONES, {"limit": 0.5}, "limit= takes"),
        (ONES, {"num_workers": -1}, "num_workers"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        survey(dataset, **options)


def draw(index):
    return torch.rand(()), np.random.rand(), random.random()


@pytest.mark.parametrize("dataset", [Calls(draw, 20), Stream(Calls(draw, 20))], ids=type)
def test_the_global_generators_are_left_alone(dataset, workers):
    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    seed()
    expected = draw(0)
    seed()
    survey(dataset, num_workers=workers)
    assert draw(0) == expected


class Interrupting(Faulty):
    def __getitem__(self, index):
        if index == 300:
            os.kill(self.process, signal.SIGINT)
            time.sleep(0.2)
        return super().__getitem__(index)


@pytest.fixture
def ctrl_c():
    """A shell makes a job in the background ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_returns_what_was_read(workers, ctrl_c):
    dataset, before = Interrupting(ONES * 99, {3: broken}), multiprocessing.active_children()
    dataset.process = os.getpid()
    report = survey(dataset, num_workers=workers)
    assert report.partial
    assert 100 < report.count <= 300
    assert report.bad == [3]
    assert "of 4,950 samples" in str(report)
    assert "Partial: interrupted" in str(report)
    assert set(multiprocessing.active_children()) <= set(before)
    with pytest.raises(ValueError, match="partial"):
        report.sizes("dim0")


def test_ctrl_c_never_counts_half_a_sample(monkeypatch, ctrl_c):
    calls, add, handler = itertools.count(), FieldRecord.add, signal.getsignal(signal.SIGINT)

    def interrupted(*args):
        if next(calls) == 101:
            signal.raise_signal(signal.SIGINT)
        add(*args)

    monkeypatch.setattr(FieldRecord, "add", interrupted)
    report = survey([(1.0, 2)] * 99)
    assert report.field(0).count == report.field(1).count == report.count < 99
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would outlive the test.
    monkeypatch.setattr(sys, "stderr", screen)
    assert survey(ONES).count == 50
    assert ("/50" in screen.getvalue()) == bool(screen.getvalue()) == is_terminal


def test_memory_does_not_grow_with_a_stream():
    held = []

    def sample(index):
        if index in (1600, 4000):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        return np.full(1 + index % 3, index % 2)

    tracemalloc.start()
    try:
        survey(Stream(Calls(sample, 4001)))
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 2400 * 16  # Each of three traits would take that much.
