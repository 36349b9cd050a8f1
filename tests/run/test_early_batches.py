"""Under "auto", persistent workers make the next epoch's first batches before they are due."""

import multiprocessing
import time

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from interrupts import interrupted_epochs
from namedloader import Budget, NamedDataLoader
from namedloader.run import tuning
from support import ids

LENGTH = 16


@pytest.fixture(autouse=True)
def _two_workers(monkeypatch):
    monkeypatch.setattr(tuning, "usable_cpus", lambda: 2)
    monkeypatch.setattr(tuning.Tuner, "observe", lambda *_: None)


class Counted:
    """Counts its reads in all processes."""

    def __init__(self, bad=None):
        self.reads, self.bad = multiprocessing.Value("i"), bad

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        if index == self.bad:
            raise KeyError(index)
        return torch.tensor([index, torch.randint(10**6, ())])

    def await_reads(self, count):
        deadline = time.monotonic() + 20
        while self.reads.value < count and time.monotonic() < deadline:
            time.sleep(0.005)
        assert self.reads.value == count


class Told(Counted):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + 100 * self.epoch


def pair(kind=Counted, options=lambda: {"shuffle": True}):
    """A loader that reads early, and one that does not."""
    return [
        NamedDataLoader(kind(), num_workers=n, persistent_workers=True, seed=0, **options())
        for n in ("auto", 2)
    ]


ORDERS = {
    "shuffled": lambda: {"shuffle": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "ranks": lambda: {"shuffle": True, "ranks": (0, 1)},
    "distributed": lambda: {"sampler": DistributedSampler(range(LENGTH), 1, 0)},
    "generator": lambda: {
        "sampler": RandomSampler(range(LENGTH), generator=torch.Generator().manual_seed(1))
    },
    "budget": lambda: {
        "shuffle": True,
        "names": ("time",),
        "budget": Budget("time", 2, sizes=[2] * LENGTH),
    },
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_they_are_made_early_and_only_once(order):
    loader, plain = pair(options=order)
    for epoch in range(3):
        loader.set_epoch(epoch), plain.set_epoch(epoch)
        assert ids(loader) == ids(plain)
        loader.dataset.await_reads((epoch + 1) * LENGTH + 4)
        assert loader.state_dict() == plain.state_dict()
    assert plain.dataset.reads.value == 3 * LENGTH


@pytest.mark.parametrize("kind", [Counted, Told])
def test_another_epoch_discards_them(kind):
    loader, plain = pair(kind)
    for epoch in (None, 1, 1, 7, None, 9, 0):
        if epoch is not None:
            loader.set_epoch(epoch), plain.set_epoch(epoch)
        assert ids(loader) == ids(plain)


@pytest.mark.parametrize("reads", [None, 3])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_epochs_that_are_short_or_left_early(reads, batch_size):
    options = {"shuffle": True, "batch_size": batch_size, "concurrent_reads": reads}
    loaders = pair(lambda: range(LENGTH), lambda: options)
    for count in (LENGTH, 1, 0, 14, 15, 2, LENGTH):
        early, plain = (
            ids(b for _, b in zip(range(count), each, strict=False)) for each in loaders
        )
        assert early == plain


def test_a_loaded_state_discards_them():
    loader, plain = pair()
    next(iter(plain))
    list(loader)
    loader.load_state_dict(state := plain.state_dict())
    plain.load_state_dict(state)
    assert ids(loader) == ids(plain)


def test_an_early_error_waits_for_its_epoch():
    loader, _ = pair(lambda: Counted(bad=0), dict)
    for _ in range(2):
        iterator = iter(loader)
        with pytest.raises(KeyError):
            next(iterator)
        assert len(list(iterator)) == LENGTH - 1


def test_a_users_sampler_is_not_run_early():
    class Once:
        runs = 0

        def __iter__(self):
            Once.runs += 1
            return iter(range(LENGTH))

    loader, _ = pair(options=lambda: {"sampler": Once()})
    assert (len(ids(loader)), Once.runs) == (LENGTH, 1)


def test_ctrl_c_while_they_are_sent():
    loader, _ = pair(lambda: range(5), dict)
    for batches in interrupted_epochs(loader, KeyboardInterrupt, step=29):
        assert ids(batches) == [[index] for index in range(5)]
