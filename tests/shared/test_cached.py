import asyncio
import collections
import copy
import dataclasses
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from namedloader import Cached, NamedDataLoader, named
from support import (
    CARRIERS,
    LARGE,
    START_METHODS,
    Calls,
    assert_named,
    assert_same,
    environment,
    filled,
    run_python,
    said,
    warned,
    with_names,
    write_script,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Linux or macOS")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Label(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def unchecked(request, monkeypatch):
    """A test that counts the samples that are made leaves out those that are made as a check."""
    if "checked" not in request.node.name:
        request.getfixturevalue("forks")  # Only a forked worker inherits the patch.
        monkeypatch.setattr(Cached, "_is_checked", lambda *_: False)


class Logged(Dataset):
    """Notes each index that it makes in a file, from whichever process."""

    def __init__(self, folder, length=12):
        self.log, self.length = folder / "made", length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            print(index, file=file)
        return filled(index)

    def made(self):
        return sorted(map(int, self.log.read_text().split()))


def values(loader):
    """The one value that fills each sample."""
    rows = [row.unique().tolist() for batch in loader for row in batch.rename(None)]
    return sorted(value for (value,) in rows)


def raised_in_place(sample):
    return sample.add_(100)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (NamedDataLoader, {"num_workers": 0}),
        (NamedDataLoader, {"worker_method": "thread"}),
        *[
            (NamedDataLoader, {"multiprocessing_context": method, "persistent_workers": stays})
            for method in START_METHODS
            for stays in ([True] if method == "spawn" else [False, True])
        ],
        (DataLoader, {}),
    ],
    ids=str,
)
def test_each_sample_is_made_once_for_all_workers_and_epochs(cls, options, tmp_path):
    cached = Cached(Logged(tmp_path), transform=raised_in_place)
    loader = cls(cached, batch_size=2, shuffle=True, **{"num_workers": 2, **options})
    with warned() as texts:
        for _ in range(3):
            assert values(loader) == list(range(100, 112))
    assert_same(cached[-1], filled(111))
    is_patched = options.get("multiprocessing_context", "fork") == "fork"
    assert cached.dataset.made() == sorted([*range(12)] * (1 if is_patched else 2))
    assert not texts
    assert "12 of 12 samples" in repr(cached)


def test_nothing_is_made_ahead(tmp_path):
    cached = Cached(Logged(tmp_path, 10**12))
    next(iter(NamedDataLoader(cached, batch_size=2)))
    assert cached[10**12 - 1].shape == cached[-1].shape
    assert cached.dataset.made() == [0, 1, 10**12 - 1]


@pytest.mark.parametrize("limit", [0, None])
@pytest.mark.parametrize("size", [3, LARGE])
def test_a_transform_harms_neither_the_cache_nor_the_dataset(limit, size):
    def ruin(sample):
        sample["tensor"] += 1
        sample["array"] += 1
        sample["list"].append(1)
        return sample

    def fresh():
        return {"tensor": torch.zeros(size).share_memory_(), "array": np.zeros(size), "list": []}

    cached = Cached([fresh()], limit=limit, transform=ruin)
    for _ in range(3):
        assert_same(cached[0], ruin(fresh()))
    assert_same(cached.dataset[0], fresh())


def test_changing_a_sample_that_was_read_changes_no_other():
    cached = Cached(Calls(filled, 2))
    held = [cached[1].add_(1) for _ in range(3)]
    assert_same(held, [filled(2)] * 3)


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("size", [3, LARGE])
def test_names_attributes_and_containers_survive(carrier, size):
    scan = with_names(carrier, torch.randn(2, size, dtype=torch.complex128), "coil", "x")
    scan.spacing = (0.5, torch.ones(1))
    whole = torch.arange(2 * size).reshape(2, size)
    sample = collections.OrderedDict(
        odd=torch.ones(size + 1, dtype=torch.uint8),
        scan=scan,
        pair=Pair(Box(np.arange(size * 2.0)), ["text", b"bytes", None, 1.5]),
        views=(whole.T, whole[:, ::2], torch.ones(0, 2), torch.tensor(1.0).bfloat16()),
        label=torch.ones(size).as_subclass(Label),
    )
    cached = Cached([sample])
    for _ in range(3):
        assert_same(cached[0], sample)
    assert_named(cached[0]["scan"], carrier, "coil", "x")
    assert_same(cached[0]["scan"].spacing, scan.spacing)
    assert cached[0]["scan"].data_ptr() % 16 == 0


def test_a_sparse_tensor():
    cached = Cached([torch.eye(3).to_sparse()])
    for _ in range(3):
        assert torch.equal(cached[0].to_dense(), torch.eye(3))


def test_past_the_limit_samples_are_made_each_time(tmp_path, workers):
    cached = Cached(Logged(tmp_path), limit=5.5 * filled(0).nbytes)
    loader = NamedDataLoader(cached, batch_size=2, num_workers=workers)
    assert values(loader) == values(loader) == list(range(12))
    assert len(cached.dataset.made()) == 12 + 7


def test_when_memory_is_full_samples_are_made_each_time(tmp_path):
    def allow_a_megabyte(worker):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    cached = Cached(Logged(tmp_path))
    loader = NamedDataLoader(cached, num_workers=2, worker_init_fn=allow_a_megabyte)
    assert values(loader) == values(loader) == list(range(12))
    assert len(cached.dataset.made()) == 12 + 6


def _die_in_write(cached, number):
    real, calls = os.pwrite, iter(range(100))

    def half_and_die(descriptor, data, offset):
        if next(calls) == number:
            real(descriptor, data[: len(data) // 2], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(descriptor, data, offset)

    os.pwrite = half_and_die
    cached[1]


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("number", range(3), ids=["header", "sample", "entry"])
def test_a_process_killed_in_mid_write_leaves_no_half_sample(number, is_on_disk, tmp_path, forks):
    cached = Cached(Logged(tmp_path, 400), path=tmp_path if is_on_disk else None)
    cached[0]
    process = multiprocessing.Process(target=_die_in_write, args=(cached, number))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    for index in [2, 1, 3, 0, 1, 2, 3]:
        assert_same(cached[index], filled(index))
    assert cached.dataset.made()[:5] == [0, 1, 1, 2, 3]


def _read_all(cached, seed):
    def read(order):
        found.extend(cached[i] == (i, bytes([i % 256]) * i) for i in order)

    found, orders = [], [random.Random(seed + n).sample(range(2000), 2000) for n in range(2)]
    threads = [threading.Thread(target=read, args=(order,)) for order in orders]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    sys.exit(found != [True] * 4000)


def test_processes_and_threads_that_race_for_the_same_samples(forks):
    cached = Cached(Calls(lambda i: (i, bytes([i % 256]) * i), 2000))
    processes = [multiprocessing.Process(target=_read_all, args=(cached, n)) for n in range(3)]
    for step in (multiprocessing.Process.start, multiprocessing.Process.join):
        list(map(step, processes))
    assert [process.exitcode for process in processes] == [0] * 3
    assert "2,000 of 2,000" in repr(cached)


def held_files(pid="self"):
    """Those of caches in a process."""
    entries = list(Path(f"/proc/{pid}/fd").iterdir())
    return [each for each in entries if each.exists() and "nl-data" in os.readlink(each)]


@on_linux
def test_the_memory_ends_with_the_dataset(recwarn):
    before = len(held_files())
    cached = Cached(Calls(filled, 2))
    sample = [cached[1], cached[1]][1]
    assert len(held_files()) == before + 1
    del cached
    assert len(held_files()) == before
    assert_same(sample, filled(1))
    assert not recwarn.list


@on_linux
def test_the_memory_has_no_name_that_a_kill_could_leave(tmp_path):
    script = """
        import time, namedloader
        if __name__ == "__main__":
            cached = namedloader.Cached([bytes(1 << 20)] * 4)
            loader = namedloader.NamedDataLoader(cached, num_workers=2, persistent_workers=True)
            print(len(list(loader)), flush=True)
            time.sleep(100)
    """
    command = [sys.executable, write_script(tmp_path, script)]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as main:
        try:
            assert main.stdout.readline() == b"4\n"
            others = psutil.Process(main.pid).children(recursive=True)
            (status,) = [file.stat() for file in held_files(main.pid)]
        finally:
            main.kill()
    assert status.st_size > 4 << 20 and status.st_nlink == 0
    deadline = time.monotonic() + 30
    while any(map(_lives, others)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Draws(Dataset):
    def __init__(self, source):
        self.source, self.own = source, np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        sources = {"torch": lambda: torch.rand(()), "numpy": np.random.rand, "own": self.own.random}
        return float(sources.get(self.source, random.random)())


@pytest.mark.parametrize("source", ["torch", "numpy", "python", "own"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}], ids=str
)
def test_a_checked_dataset_that_draws_is_refused(source, options):
    loader = NamedDataLoader(Cached(Draws(source)), batch_size=2, max_skipped=99, **options)
    with pytest.raises(ValueError, match=r"Draws gave two different samples.*transform="):
        list(loader)


@pytest.mark.parametrize(
    "make",
    [
        lambda index: np.random.default_rng().random(),
        lambda index: random.random() if index % 10 == 7 else 0.0,
        lambda index: np.random.default_rng().random() if index > 500 else 0.0,
        lambda index: random.random() if index == 999 else 0.0,
    ],
    ids=["fresh generator", "one in ten", "second half", "one"],
)
def test_a_spread_of_samples_is_checked(make):
    with pytest.raises(ValueError, match="two different samples"):
        list(Cached(Calls(make, 1000)))


def test_few_samples_are_checked(tmp_path):
    cached = Cached(Logged(tmp_path, 2000), limit=1e9)
    assert len(list(cached)) == 2000 < len(cached.dataset.made()) < 2100


def test_draws_of_a_transform_or_of_another_thread_pass_when_checked():
    def make(index):
        thread = threading.Thread(target=torch.rand, args=(1,))
        thread.start()
        thread.join()
        return index

    cached = Cached(Calls(make, 8), transform=lambda index: index + random.random())
    with warned() as texts:
        loader = NamedDataLoader(cached, batch_size=8, num_workers=1, worker_method="thread")
        (first,), (second,) = loader, loader
    assert not texts
    assert first.long().tolist() == second.long().tolist() == list(range(8))
    assert (first != second).all()


def test_a_held_generator_that_decides_nothing_passes_when_checked():
    class Always(Draws):
        def __getitem__(self, index):
            return index if self.own.random() < 1 else None  # As a transform with p=1 does.

    with warned() as texts:
        assert list(Cached(Always("own"))) == list(range(8))
    assert not texts


class Remote(Logged):
    async def __getitem__(self, index):
        await asyncio.sleep(0.001)
        return super().__getitem__(index)


def test_an_asynchronous_dataset(tmp_path, workers):
    cached = Cached(Remote(tmp_path), transform=raised_in_place)
    loader = NamedDataLoader(cached, batch_size=2, num_workers=workers, concurrent_reads=4)
    assert values(loader) == values(loader) == list(range(100, 112))
    assert cached.dataset.made() == list(range(12))


def test_a_thread_keeps_its_sample_while_another_still_opens_the_cache(tmp_path, monkeypatch):
    cached, found_store = Cached(Logged(tmp_path)), Cached._found_store

    def overtaken(self):
        monkeypatch.setattr(Cached, "_found_store", found_store)
        (other := threading.Thread(target=cached.__getitem__, args=(1,))).start()
        other.join()
        return found_store(self)

    monkeypatch.setattr(Cached, "_found_store", overtaken)
    assert_same([cached[0], cached[1]], [filled(0), filled(1)])
    assert cached.dataset.made() == [0, 1]


def test_a_read_that_failed_is_tried_again():
    outcomes = iter([OSError("busy"), None, 7])

    def make(index):
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    cached = Cached(Calls(make, 1), transform=lambda number: number + 1)
    with pytest.raises(OSError, match="busy"):
        cached[0]
    assert [cached[0] for _ in range(3)] == [None, 8, 8]


def test_a_shallow_copy_shares_the_cache_and_any_other_starts_empty(tmp_path):
    cached = Cached(Logged(tmp_path))
    cached[3]
    for clone in (copy.copy(cached), copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        assert_same([clone[3], clone[3]], [filled(3)] * 2)
    assert cached.dataset.made() == [3] * 3


def test_indices():
    cached = Cached("abc")
    assert [cached[np.int8(1)], cached[torch.tensor(2)], *cached] == list("bcabc")
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"index {index} is out of range for 3"):
            cached[index]
    for index in ("a", 1.0, [0, 1], slice(1)):
        with pytest.raises(TypeError, match="one integer"):
            cached[index]
    assert list(Cached([])) == []


class Stream(IterableDataset):
    def __iter__(self):
        yield 1

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("dataset", "options", "error", "text"),
    [
        (Stream(), {}, TypeError, "map-style"),
        (iter([]), {}, TypeError, "map-style"),
        ([], {"transform": [abs]}, TypeError, "one function"),
        ([], {"limit": "8GB"}, TypeError, "number of bytes"),
        ([], {"limit": True}, TypeError, "number of bytes"),
        *[([], {"limit": n}, ValueError, "number of bytes") for n in (-1, 0.5, 1e18, float("nan"))],
    ],
)
def test_bad_arguments(dataset, options, error, text):
    with pytest.raises(error, match=text):
        Cached(dataset, **options)


def test_a_sample_that_cannot_be_pickled():
    with pytest.raises(TypeError) as caught:
        Cached([1, {"x": named(torch.ones(1), "a"), "lock": threading.Lock()}])[1]
    assert "sample 1['lock']" in said(caught.value)


def test_a_stock_loader_that_spawns(tmp_path):
    script = """
        import os, torch, namedloader

        class Pids:
            def __len__(self): return 4
            def __getitem__(self, index): return os.getpid()

        if __name__ == "__main__":
            cached = namedloader.Cached(Pids())
            both = torch.utils.data.StackDataset(cached, namedloader.SharedList("abcd"))
            loader = torch.utils.data.DataLoader(
                both, 4, num_workers=1, multiprocessing_context="spawn"
            )
            ((pids, letters),) = loader
            print(pids.tolist() == list(cached), os.getpid() in pids, *letters)
    """
    assert run_python(write_script(tmp_path, script)) == "True False a b c d\n"
