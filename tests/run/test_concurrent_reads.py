"""`concurrent_reads=`. Barriers and events show what overlaps, so no test depends on a clock."""

import asyncio
import gc
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, ChainDataset, ConcatDataset, Subset

from namedloader import Budget, Cached, NamedDataLoader, Records
from support import Calls, ids, said, warned

PLACES = {
    "inline": {},
    "thread": {"num_workers": 1, "worker_method": "thread"},
    "process": {"num_workers": 1},
}
everywhere = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="the dataset holds locks")


class Uneven:
    """Later samples are often ready before earlier ones."""

    def __init__(self, length=40, bad=()):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.001 * (-index % 4))
        return self.checked(index)

    def checked(self, index):
        if index in self.bad:
            raise KeyError(f"no object {index}")
        return index


class Awaiting(Uneven):
    async def __getitem__(self, index):
        await asyncio.sleep(0.001 * (-index % 4))
        return self.checked(index)


class Batched(Uneven):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class AwaitingBatched(Awaiting):
    async def __getitems__(self, indices):
        return await asyncio.gather(*map(self.__getitem__, indices))


each_kind = pytest.mark.parametrize("kind", [Uneven, Awaiting, Batched, AwaitingBatched])


def forked(place):
    return place | {"multiprocessing_context": "fork"} if place == PLACES["process"] else place


@each_kind
@pytest.mark.parametrize("workers", [0, 2])
def test_the_order_is_unchanged(kind, workers):
    options = {"batch_size": 3, "shuffle": True, "seed": 1}
    expected = NamedDataLoader(range(40), **options)
    loader = NamedDataLoader(kind(), num_workers=workers, concurrent_reads=8, **options)
    assert [ids(loader), ids(loader)] == [ids(expected), ids(expected)]
    assert loader.batch_at(2, 1).tolist() == expected.batch_at(2, 1).tolist()


@pytest.mark.parametrize("kind", [Uneven, Awaiting])
def test_wrappers_and_other_ways_to_batch(kind):
    def read(dataset, **options):
        return [
            torch.as_tensor(b).tolist()
            for b in NamedDataLoader(dataset, concurrent_reads=4, **options)
        ]

    assert read(Subset(kind(), [5, 1, 7]), batch_size=2) == [[5, 1], [7]]
    assert read(ConcatDataset([kind(2), kind(1)]), batch_size=2) == [[0, 1], [0]]
    assert read(kind(3), batch_size=None) == [0, 1, 2]
    batches = [(4, 2), np.array([3]), iter([1, 0]), range(2)]
    assert read(kind(), batch_sampler=batches) == [[4, 2], [3], [1, 0], [0, 1]]


def test_a_sample_beyond_the_budget_is_not_read():
    sizes, seen = [2, 9, 2, 2], []
    dataset = Calls(lambda i: seen.append(i) or torch.full((sizes[i],), i), 4)
    options = {"names": ("time",), "pad": "time", "max_skipped": 1, "concurrent_reads": 4}
    with warned():
        batches = ids(NamedDataLoader(dataset, budget=Budget("time", 4, sizes=sizes), **options))
    assert sorted(row[0] for batch in batches for row in batch) == sorted(seen) == [0, 2, 3]


@needs_fork
@everywhere
@pytest.mark.parametrize("batch_size", [1, 3, 24])
def test_just_so_many_calls_run_at_once(place, batch_size):
    barrier, slots = threading.Barrier(8), threading.Semaphore(8)

    def read(index):
        assert slots.acquire(blocking=False)
        barrier.wait(20)
        slots.release()
        return index

    loader = NamedDataLoader(Calls(read, 48), batch_size, concurrent_reads=8, **forked(place))
    assert torch.cat(list(loader)).tolist() == list(range(48))


def test_coroutines_share_one_loop_in_every_epoch():
    class Counting(Uneven):
        running, most, loops = 0, 0, frozenset()

        async def __getitem__(self, index):
            self.running += 1
            self.most = max(self.most, self.running)
            self.loops |= {asyncio.get_running_loop()}
            while self.most < 8:
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)
            self.running -= 1
            return index

    async def in_a_notebook():
        return ids(loader)

    loader = NamedDataLoader(dataset := Counting(), concurrent_reads=8)
    assert ids(loader) == asyncio.run(in_a_notebook())
    assert (dataset.most, len(dataset.loops)) == (8, 1)


def test_large_batches_are_not_read_far_ahead():
    seen = []
    batches = BatchSampler(range(4000), 50, False)
    loader = NamedDataLoader(
        Calls(lambda i: seen.append(i) or i, 4000), batch_sampler=batches, concurrent_reads=32
    )
    next(iterator := iter(loader))
    time.sleep(0.05)
    assert 50 <= len(seen) <= 4 * 50
    assert len(list(iterator)) == 79


@each_kind
@everywhere
def test_an_error_comes_in_its_turn_with_its_index(kind, place):
    iterator = iter(NamedDataLoader(kind(8, bad={3}), 2, concurrent_reads=8, **place))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(KeyError) as caught:
        next(iterator)
    assert "raised this for index 3" in said(caught.value)
    assert "in checked" in said(caught.value)
    assert ids(iterator) == [[4, 5], [6, 7]]


@each_kind
@pytest.mark.parametrize("workers", [0, 2])
def test_skipping(kind, workers):
    options = {"num_workers": workers, "concurrent_reads": 4, "max_skipped": 3}
    loader = NamedDataLoader(kind(8, bad={1, 4, 5}), 2, **options)
    with warned():
        assert ids(loader) == [[0], [2, 3], [6, 7]]
    assert [index for index, _ in loader.stats().skipped] == [1, 4, 5]


@pytest.mark.parametrize("kind", [Uneven, Awaiting])
def test_system_exit_reaches_the_loop(kind):
    class Exiting(kind):
        def checked(self, index):
            raise SystemExit(3)

    with pytest.raises(SystemExit):
        list(NamedDataLoader(Exiting(), concurrent_reads=2))
    assert len(ids(NamedDataLoader(kind(4), concurrent_reads=2))) == 4


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("seed", [None, 3])
def test_resume(workers, seed):
    def new():
        options = {"num_workers": workers, "seed": seed, "concurrent_reads": 8}
        return NamedDataLoader(Uneven(), 2, shuffle=True, **options)

    iterator = iter(loader := new())
    for _ in range(5):
        next(iterator)
    (resumed := new()).load_state_dict(loader.state_dict())
    assert ids(resumed) == ids(iterator)


class Tallying(Uneven):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_own_state_holds_no_later_batch(workers):
    loader, resumed = (
        NamedDataLoader(Tallying(8), num_workers=workers, concurrent_reads=4) for _ in range(2)
    )
    iterator = iter(loader)
    assert ids([next(iterator), next(iterator)]) == [[1], [2]]
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == [[n] for n in range(3, 9)]


@needs_fork
@everywhere
def test_statistics_time_each_call(place):
    dataset = Calls(lambda index: time.sleep(0.3 if index in (1, 2) else 0) or index, 6)
    loader = NamedDataLoader(dataset, concurrent_reads=6, **forked(place))
    list(loader)
    stats = loader.stats()
    assert {index for index, _ in stats.slowest[:2]} == {1, 2}
    assert stats.read_seconds >= 0.6
    assert "raise concurrent_reads=" in str(stats)


def exit_at_nine(index):
    return os._exit(3) if index == 9 else index


def test_a_death_blames_no_single_read():
    loader = NamedDataLoader(Calls(exit_at_nine, 20), 4, num_workers=1, concurrent_reads=4)
    with pytest.raises(RuntimeError, match=r"exit code 3.* any read that was going on"):
        list(loader)


@pytest.fixture
def stuck():
    """A dataset whose sample 2 does not come until the test has ended."""
    is_over = threading.Event()
    yield Calls(lambda index: index if index != 2 else is_over.wait(50), 100)
    is_over.set()


@needs_fork
@pytest.mark.parametrize("place", ["thread", "process"])
def test_a_timeout_names_the_sample(stuck, place):
    loader = NamedDataLoader(stuck, 4, timeout=1, concurrent_reads=4, **forked(PLACES[place]))
    with pytest.raises(RuntimeError, match=r"timed out .* reading index 2"):
        list(loader)


@needs_fork
@everywhere
def test_leaving_the_loop_waits_for_no_read(stuck, place):
    iterator = iter(NamedDataLoader(stuck, concurrent_reads=4, **forked(place)))
    assert ids([next(iterator), next(iterator)]) == [[0], [1]]
    processes, began = iterator._workers, time.monotonic()
    del iterator
    assert time.monotonic() - began < 4  # A worker that does not stop is given 5 seconds.
    assert [process.exitcode for process in processes] == [0] * len(processes)


@needs_fork
@pytest.mark.parametrize("place", ["thread", "process"])
def test_nor_does_the_next_epoch_of_persistent_workers(stuck, place):
    order = [0, 2, 3]
    options = {"persistent_workers": True, "timeout": 4, **forked(PLACES[place])}
    loader = NamedDataLoader(stuck, sampler=order, concurrent_reads=4, **options)
    next(iter(loader))
    order[:] = [7, 8, 9]
    assert ids(loader) == [[7], [8], [9]]


def test_leaving_the_loop_cancels_a_coroutine():
    has_begun, is_cancelled = threading.Event(), threading.Event()

    class Endless(Uneven):
        async def __getitem__(self, index):
            if index:
                try:
                    has_begun.set()
                    await asyncio.sleep(50)
                finally:
                    is_cancelled.set()
            return index

    for _ in NamedDataLoader(Endless(2), concurrent_reads=2):
        assert has_begun.wait(20)
        break
    assert is_cancelled.wait(20)


def test_threads_end_with_the_epoch():
    before = set(threading.enumerate())
    gc.disable()
    try:
        list(NamedDataLoader(Uneven(), concurrent_reads=8))
    finally:
        gc.enable()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


@needs_fork
@pytest.mark.parametrize("place", ["inline", "process"])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()), float])
def test_global_draws_under_a_seed_are_refused(place, draw):
    dataset = Calls(lambda index: time.sleep(0.002) or draw(), 12)
    loader = NamedDataLoader(dataset, 2, seed=0, concurrent_reads=4, **forked(PLACES[place]))
    if draw is float:
        assert len(list(loader)) == 6
    else:
        with pytest.raises(ValueError, match="transform="):
            list(loader)


@needs_fork
@pytest.mark.parametrize("place", ["inline", "process"])
@pytest.mark.parametrize("kind", ["cached", "records", "subset"])
def test_a_transform_runs_in_order_under_the_seed(place, kind, tmp_path):
    def noisy(value):
        return int(value) + random.random()

    def values(**options):
        (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(12)))
        dataset = Cached(Calls(lambda n: time.sleep(0.003 * (n % 3)) or n, 12), transform=noisy)
        if kind == "records":
            dataset = Records(tmp_path / "a.txt", transform=noisy, cache=tmp_path / "index")
        dataset = torch.utils.data.Subset(dataset, range(12)) if kind == "subset" else dataset
        return ids(NamedDataLoader(dataset, 4, shuffle=True, seed=0, **options))

    assert values(concurrent_reads=4, **forked(PLACES[place])) == values()


def test_an_open_file_needs_a_lock(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(8)))
    dataset = Calls(int, 8)
    with open(tmp_path / "a", "rb") as dataset.file:
        with pytest.raises(ValueError, match=r"dataset\.file.*[Ll]ock"):
            list(NamedDataLoader(dataset, concurrent_reads=2))
        dataset.lock = threading.Lock()
        assert len(list(NamedDataLoader(dataset, concurrent_reads=2))) == 8


def test_draws_after_the_read_repeat_without_a_warning():
    def run(**options):
        noisy = {"collate_fn": lambda samples: torch.rand(2), "seed": 0}
        return [
            (b.tolist(), torch.rand(1))[0] for b in NamedDataLoader(Uneven(), **noisy, **options)
        ]

    with warned() as texts:
        assert run(concurrent_reads=4) == run(concurrent_reads=2, num_workers=2) == run()
    assert not texts


@pytest.mark.parametrize("count", [0, -1, 10**9, 2.0, "8", True])
def test_a_bad_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="concurrent_reads="):
        NamedDataLoader(range(4), concurrent_reads=count)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_dataset_needs_the_option():
    with pytest.raises(TypeError, match="concurrent_reads="):
        list(NamedDataLoader(Awaiting()))
    gc.collect()


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="map-style"):
        NamedDataLoader(ChainDataset([]), concurrent_reads=2)
