"""Which epoch an `iter()` begins."""

import pytest
import torch
from resume.sources import Endless, Restarting, loaded, state_after
from torch.utils.data import ConcatDataset, DistributedSampler, IterableDataset, Subset

from namedloader import NamedDataLoader
from support import Calls, ids, warned

NOISY = Calls(lambda index: index + torch.rand(()), 8)
SEEDED = {"dataset": NOISY, "batch_size": 2, "shuffle": True, "seed": 0}


def epochs(count, **options):
    loader = NamedDataLoader(**options)
    return [ids(loader) for _ in range(count)]


def test_the_next_iter_is_that_epoch():
    expected, loader = epochs(5, **SEEDED), NamedDataLoader(**SEEDED)
    found = []
    for epoch in (3, None, 1, 1, None):
        if epoch is not None:
            loader.set_epoch(epoch)
        found.append(expected.index(ids(loader)))
    assert found == [3, 4, 1, 1, 2]


def test_a_samplers_set_epoch_counts_too():
    def make():
        return NamedDataLoader(NOISY, 2, sampler=DistributedSampler(NOISY, 1, 0), seed=0)

    unbroken, fresh, told = make(), make(), make()
    for epoch in range(3):
        unbroken.sampler.set_epoch(epoch)
        expected = ids(unbroken)
    fresh.sampler.set_epoch(2), told.set_epoch(2)
    assert ids(fresh) == ids(told) == expected


class Told:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch


class ToldStream(Told, IterableDataset):
    def __iter__(self):
        return iter([self.epoch] * 2)


@pytest.mark.filterwarnings("ignore:to find its place")
@pytest.mark.parametrize(
    "make", [Told, ToldStream, lambda: ConcatDataset([Subset(Told(), [0, 1])])]
)
def test_a_dataset_hears_of_it(make):
    options = {"batch_size": None, "num_workers": 1, "persistent_workers": True}
    loader = NamedDataLoader(make(), **options)
    for epoch in (4, 7):
        loader.set_epoch(epoch)
        assert list(loader) == [epoch] * 2
    loader.set_epoch(9)
    assert list(loaded(state_after(loader, 1), make(), **options)) == [9]


@pytest.mark.parametrize(
    ("epoch", "error"), [(-1, ValueError), (10**12, ValueError), ("1", TypeError)]
)
def test_what_is_no_epoch(epoch, error):
    with pytest.raises(error, match="set_epoch"):
        NamedDataLoader(NOISY).set_epoch(epoch)


def test_a_state_from_the_last_batch():
    state, expected = state_after(NamedDataLoader(**SEEDED), 4), epochs(2, **SEEDED)
    loader = loaded(state, **SEEDED)
    with pytest.warns(UserWarning, match=r"gets no batch.*set_epoch\(1\)"):
        assert [ids(loader), ids(loader)] == [[], expected[1]]
    loader = loaded(state, **SEEDED)
    with warned() as texts:
        loader.set_epoch(1)
        assert ids(loader) == expected[1]
    assert texts == []


class Resetting(Endless):
    def __iter__(self):
        while self.position < 8:
            self.position += 1
            yield self.position - 1
        self.position = 0


class Shuffling(IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        return iter(torch.randperm(8, generator=self.generator).tolist())


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"dataset": range(8), "shuffle": True},
        lambda: {"dataset": range(8), "shuffle": True, "generator": torch.Generator()},
        lambda: {"dataset": range(8), "sampler": Resetting()},
        lambda: {"dataset": Resetting()},
        lambda: {"dataset": Shuffling()},
        lambda: {"dataset": Restarting(), "drop_last": True},
    ],
)
def test_moving_on_from_the_last_batch_gives_the_unbroken_runs_next_epoch(options):
    loader = NamedDataLoader(batch_size=2, **options())
    states = [loader.state_dict() for _ in loader]
    expected = ids(loader)
    later = loaded(states[-1], batch_size=2, **options())
    later.set_epoch(1)
    assert ids(later) == expected


def test_a_sampler_moves_on_only_from_an_empty_rest():
    def make():
        return NamedDataLoader(range(8), 2, sampler=DistributedSampler(range(8), 1, 0))

    unbroken = make()
    first = ids(unbroken)
    unbroken.sampler.set_epoch(1)
    for steps, expected in [(3, first[3:]), (4, ids(unbroken))]:
        later = make()
        later.load_state_dict(state_after(make(), steps))
        later.sampler.set_epoch(1)
        assert ids(later) == expected


@pytest.mark.parametrize(
    ("epoch", "warning"), [(3, "leaves out the last 3 batches"), (1, "state is not used")]
)
def test_another_epoch_than_the_states(epoch, warning):
    loader = NamedDataLoader(**SEEDED)
    loader.set_epoch(2)
    later = loaded(state_after(loader, 1), **SEEDED)
    later.set_epoch(epoch)
    with pytest.warns(UserWarning, match=warning):
        assert ids(later) == epochs(4, **SEEDED)[epoch]


@pytest.mark.parametrize("cls", [NamedDataLoader, type("Plain", (NamedDataLoader,), {})])
def test_assigning_an_option_is_not_ignored(cls):
    loader = cls(NOISY, seed=1)
    loader.seed = 1
    for name in ("seed", "max_skipped"):
        with pytest.raises(ValueError, match=f"{name} cannot be set"):
            setattr(loader, name, 2)
    with pytest.raises(ValueError, match="worker_method cannot be set"):
        loader.worker_method = "thread"
