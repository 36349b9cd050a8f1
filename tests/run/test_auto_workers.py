"""`num_workers="auto"`. The choice is tested on made-up times, and its effects on real workers."""

import copy
import itertools
import os
import pickle
import random
import socket
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset

from interrupts import interrupted_epochs
from namedloader import NamedDataLoader, Pack, Shards, cpus
from namedloader.run import tuning
from support import Calls, ids


def noisy(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


class Noisy:
    epoch = 0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return noisy(index + 100 * self.epoch)

    def set_epoch(self, epoch):
        self.epoch = epoch


def documents(path):
    for number in range(30):
        yield {"ids": torch.randint(1000, (number % 7 + 1,)), "number": number}


def only_ids(path):
    return (document["ids"] for document in documents(path))


@pytest.fixture
def restless(monkeypatch):
    """Makes every loader change its number of workers after each few batches."""
    counts = itertools.cycle([0, 3, 1, 0, 2])
    monkeypatch.setattr(tuning, "_QUICK_BATCHES", 3)
    monkeypatch.setattr(tuning.Tuner, "_review", lambda self, *_: self._choose(next(counts)))


def epochs(loader, count=3):
    """The batches, and the numbers of workers that made them."""
    batches, counts = [], set()
    for epoch in range(count):
        loader.set_epoch(epoch)
        for batch in loader:
            batches.append(str(batch))
            counts.add(loader.stats().workers)
    return batches, counts


@pytest.mark.parametrize(
    "options",
    [{"seed": 1}, {"seed": 1, "persistent_workers": True}, {"ranks": (1, 2)}],
    ids=str,
)
def test_the_batches_do_not_depend_on_the_choice(restless, options):
    expected, _ = epochs(NamedDataLoader(Noisy(), 3, True, num_workers=1, **options))
    batches, counts = epochs(NamedDataLoader(Noisy(), 3, True, num_workers="auto", **options))
    assert batches == expected
    assert counts >= {0, 3}


@pytest.mark.parametrize("is_packed", [False, True])
def test_nor_do_those_of_a_corpus(restless, tmp_path, is_packed):
    for name in "abc":
        (tmp_path / name).touch()
    corpus = Shards(sorted(tmp_path.iterdir()), only_ids if is_packed else documents, window=4)
    options = {"names": ("time",), "pack": Pack("time", 4)} if is_packed else {"as_list": "ids"}
    expected, _ = epochs(NamedDataLoader(corpus, 3, True, seed=1, **options), 2)
    loader = NamedDataLoader(
        corpus, 3, True, seed=1, num_workers="auto", persistent_workers=True, **options
    )
    batches, counts = epochs(loader, 2)
    assert batches == expected
    assert counts >= {0, 3}


def test_a_state_serves_any_choice(restless):
    loader, fixed, tuned = (
        NamedDataLoader(Noisy(), 3, True, seed=1, num_workers=count)
        for count in ("auto", 1, "auto")
    )
    iterator = iter(loader)
    for _ in range(11):
        next(iterator)
    fixed.load_state_dict(loader.state_dict())
    tuned.load_state_dict(loader.state_dict())
    assert ids(fixed) == ids(tuned) == ids(iterator)


def test_ctrl_c_during_a_change_loses_nothing(monkeypatch):
    # The second batch of each epoch is the first of another number of workers.
    def observe(self, before, now, *_):
        self.count = int(now.batches != 1) if now.batches < 2 else self.count

    monkeypatch.setattr(tuning.Tuner, "observe", observe)
    loader = NamedDataLoader(range(6), seed=0, num_workers="auto")
    assert [loader.stats().workers for _ in ids(loader)][-1] == 0
    for batches in interrupted_epochs(loader, KeyboardInterrupt, step=41):
        assert ids(batches) == [[index] for index in range(6)]


def test_a_slow_step_needs_no_workers(monkeypatch):
    monkeypatch.setattr(tuning, "_NEGLIGIBLE", 0.5)  # So that a busy machine changes nothing.
    loader = NamedDataLoader(range(45), seed=0, num_workers="auto")
    assert type(loader.num_workers) is int
    iterator = iter(loader)
    processes = iterator._workers
    for _ in iterator:
        time.sleep(0.02)
    assert processes
    assert loader.stats().workers == 0
    assert "0, chosen by num_workers='auto'" in str(loader.stats())
    for clone in (loader, copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert iter(clone)._workers == []
    loader.num_workers = 1
    assert len(iter(loader)._workers) == 1


class Shared:
    def __init__(self):
        self.values = torch.zeros(8).share_memory_()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index].clone()


def test_a_change_to_the_data_between_epochs_reaches_every_batch():
    loader = NamedDataLoader(Shared(), num_workers="auto", seed=0, persistent_workers=True)
    for epoch in range(3):
        assert ids(loader) == [[epoch]] * 8
        time.sleep(0.05)  # Workers that read ahead would have done so by now.
        loader.dataset.values += 1


class Simulation:
    """A loop whose times follow from the number of workers. They are in milliseconds."""

    def __init__(self, monkeypatch, cores=8, **options):
        monkeypatch.setattr(tuning, "usable_cpus", lambda: cores)
        self.plan = NamedDataLoader(range(4), seed=0, **options)._loader_plan()
        self.tuner = tuning.Tuner(tuning.first_count("auto"))
        self.changes = 0

    def run(self, batches, work, step):
        for _ in range(batches):
            count = self.tuner.count
            self.tuner.before_reading()
            wait = max((work + 0.1) / count - step, 0.3) if count else work
            times = tuning.Times(1, step / 1e3, wait / 1e3, work / 1e3, 0.0001 * bool(count))
            self.tuner.observe(tuning.Times(), times, self.plan, None)
            self.changes += count != self.tuner.count
        return self.tuner.count


@pytest.mark.parametrize(
    ("work", "step", "cores", "count"),
    [
        (0.1, 0, 8, 0),
        (0.5, 20, 8, 0),
        (10, 20, 8, 1),
        (30, 20, 8, 2),
        (70, 20, 8, 5),
        (70, 0, 8, 8),
        (70, 20, 3, 3),
        (10, 20, 1, 1),
        (10, 0, 1, 0),
    ],
)
def test_the_fewest_workers_that_keep_up(monkeypatch, work, step, cores, count):
    simulation = Simulation(monkeypatch, cores)
    assert simulation.run(50, work, step) == count
    assert simulation.run(3000, work, step) == count
    assert simulation.changes <= 1


@pytest.mark.parametrize(("periods", "count"), [({2: 3, 0: 2}, 0), ({2: 1.4, 0: 2}, 2)])
def test_measured_rates_decide_where_batches_are_only_copied(monkeypatch, periods, count):
    simulation = Simulation(monkeypatch, cores=2)
    tuner, counts = simulation.tuner, []
    for _ in range(3000):
        tuner.before_reading()
        times = tuning.Times(1, 0.0001, periods[tuner.count] / 1e3, 0.004, 0.0, 0.0001)
        tuner.observe(tuning.Times(), times, simulation.plan, None)
        counts.append(tuner.count)
    assert set(counts[100:]) == {count}
    assert set(counts) == {0, 2}


def test_slow_batches_are_judged_within_two_seconds(monkeypatch):
    assert Simulation(monkeypatch).run(6, 600, 100) == 8


def test_the_choice_follows_the_run(monkeypatch):
    simulation = Simulation(monkeypatch)
    assert simulation.run(1, 30, 5000) == 2  # The model is compiled.
    assert simulation.run(100, 30, 20) == 2
    assert simulation.run(200, 0.1, 20) == 0  # The dataset has been cached.
    assert simulation.run(200, 70, 20) == 5  # Its files have left the page cache.


def test_no_worker_is_forked_with_a_new_connection(monkeypatch):
    simulation = Simulation(monkeypatch)
    assert simulation.run(50, 0.1, 20) == 0
    with socket.socket():
        assert simulation.run(200, 70, 20) == (0 if hasattr(os, "fork") else 5)
    assert simulation.run(200, 70, 20) == 5


@pytest.mark.parametrize("option", [{"timeout": 5}, {"worker_init_fn": print}], ids=list)
def test_options_that_need_a_worker_keep_one(monkeypatch, option):
    assert Simulation(monkeypatch, **option).run(50, 0.1, 20) == 1


@pytest.mark.parametrize(
    ("files", "own", "ranks", "count"),
    [
        ({}, 16, 1, 16),
        ({}, 4, 1, 4),
        ({}, 16, 4, 4),
        ({}, 4, 4, 4),  # The launcher has bound each rank to its share.
        ({}, 16, 64, 1),
        ({"cpu.max": "250000 100000"}, 16, 1, 3),
        ({"cpu.max": "max 100000", "job/cpu.max": "600000 100000"}, 16, 2, 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 16, 1, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16, 1, 16),
    ],
)
def test_usable_cpus(monkeypatch, tmp_path, files, own, ranks, count):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "3:cpu:/job\n0::/job\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda pid: range(16 if pid else own), raising=False
    )
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert cpus.usable_cpus(tmp_path) == count


@pytest.mark.parametrize(
    "variable", [{"SLURM_CPUS_PER_TASK": "12"}, {"SLURM_CPUS_ON_NODE": "96"}], ids=list
)
def test_slurms_cpus_are_divided_once_behind_a_wrapper_script(monkeypatch, tmp_path, variable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12), raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    for name, value in (variable | {"SLURM_NTASKS_PER_NODE": "8"}).items():
        monkeypatch.setenv(name, value)
    assert cpus.usable_cpus(tmp_path) == 12
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")  # The task is a torchrun, with ranks of its own.
    assert cpus.usable_cpus(tmp_path) == 3


class Stateful(Calls):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("dataset", "options", "text"),
    [
        (range(4), {}, "needs seed="),
        (range(4), {"num_workers": "2"}, "a number or 'auto'"),
        (range(4), {"worker_method": "thread"}, "chooses processes"),
        (ChainDataset([]), {"seed": 0}, "its own copy of a stream"),
        (Stateful(noisy, 4), {"seed": 0}, "a dataset's state"),
    ],
)
def test_refusals(dataset, options, text):
    with pytest.raises(ValueError, match=text):
        NamedDataLoader(dataset, **{"num_workers": "auto"} | options)
