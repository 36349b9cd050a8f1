"""A look at the first batch changes nothing that follows."""

import itertools
import random

import pytest
import torch
from resume.sources import Endless, Restarting, state_after
from torch.utils import data

from namedloader import Budget, Mix, NamedDataLoader, Pack, Shards
from support import ids

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:to find its place", "ignore:This DataLoader"
)
ITEMS = range(40)


class OwnGenerator:
    def __init__(self):
        self.rng, self.calls = random.Random(0), 0

    def __iter__(self):
        self.calls += 1
        return iter(self.rng.sample(ITEMS, 40 - self.calls))


class CountsItsEpochs(data.IterableDataset):
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(range(100 * self.calls, 100 * self.calls + 9))


class Tally:
    count = 0

    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        self.count += 1
        return 100 * self.count + index

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


PACK = {"names": ("t",), "pack": Pack("t", 3), "batch_size": 1}
SOURCES = {
    "shuffled": lambda: {"dataset": ITEMS, "shuffle": True},
    "generator": lambda: {"dataset": ITEMS, "shuffle": True, "generator": torch.Generator()},
    "sampler": lambda: {"dataset": ITEMS, "sampler": OwnGenerator()},
    "budget": lambda: {
        "dataset": ITEMS,
        "shuffle": True,
        "batch_size": 1,
        "budget": Budget("t", 4, sizes=[2] * 40),
    },
    "stateful rows": lambda: {"dataset": Tally(), "shuffle": True},
    "shards": lambda: {"dataset": Shards(["a", "b"], lambda _: ITEMS), "shuffle": True},
    "mix": lambda: {"dataset": Mix({"a": (Tally(), 1)}), "shuffle": True},
    "packed": lambda: {"dataset": [[n, n] for n in ITEMS], "shuffle": True, **PACK},
    "endless stream": lambda: {"dataset": Endless()},
    "restarting stream": lambda: {"dataset": Restarting()},
    "counting stream": lambda: {"dataset": CountsItsEpochs()},
}
PLACES = {"inline": {}, "persistent": {"num_workers": 1, "persistent_workers": True}}


def make(source, place="inline"):
    options = {"batch_size": 2, "ranks": (0, 2), "uneven": "keep", **PLACES[place]}
    return NamedDataLoader(**options | SOURCES[source]())


def epoch_of(loader):
    return ids(itertools.islice(loader, 4 if isinstance(loader.dataset, Endless) else None))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("source", SOURCES)
def test_a_peek_before_each_epoch(source, place):
    loader, plain = make(source, place), make(source, place)
    # Workers read an endless stream ahead, so where its second epoch begins depends on timing.
    for _ in range(1 if (source, place) == ("endless stream", "persistent") else 3):
        peeked, expected = next(iter(loader)).tolist(), epoch_of(plain)
        assert (peeked, epoch_of(loader)) == (expected[0], expected)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("source", SOURCES)
def test_a_peek_after_loading(source, place, steps):
    loader, plain, state = (
        make(source, place),
        make(source, place),
        state_after(make(source, place), steps),
    )
    loader.load_state_dict(state), plain.load_state_dict(state)
    next(iter(loader))
    assert epoch_of(loader) == epoch_of(plain)


@pytest.mark.parametrize("sets_first", [True, False])
@pytest.mark.parametrize("source", ["shuffled", "generator"])
def test_set_epoch_around_a_peek(source, sets_first):
    loader, plain = make(source), make(source)
    loader.set_epoch(5)
    next(iter(loader))
    if not sets_first:
        loader.set_epoch(2)
    plain.set_epoch(5 if sets_first else 2)
    assert ids(loader) == ids(plain)


def test_peeks_within_a_loop():
    loader, plain = make("shuffled"), make("shuffled")
    for _ in loader:
        next(iter(loader))
        state = loader.state_dict()
    list(plain)
    (resumed := make("shuffled")).load_state_dict(state)
    resumed.set_epoch(0)
    list(resumed)
    assert ids(loader) == ids(resumed) == ids(plain)


def test_a_program_that_peeks_for_every_step_goes_through_the_epochs():
    loader = make("shuffled")
    steps = [next(iter(loader)).tolist() for _ in range(5)]
    assert steps == [loader.batch_at(0, epoch).tolist() for epoch in (0, 0, 1, 2, 3)]


def test_two_loops_at_once_are_two_epochs():
    loader, plain = make("shuffled"), make("shuffled")
    pairs = list(zip(loader, loader, strict=True))
    assert list(map(ids, zip(*pairs, strict=True))) == [ids(plain), ids(plain)]


def test_without_seed_and_ranks_a_peek_draws_as_in_stock():
    def after_a_peek(cls):
        loader = cls(ITEMS, 4, shuffle=True, generator=torch.Generator().manual_seed(1))
        return next(iter(loader)).tolist(), ids(loader)

    assert after_a_peek(NamedDataLoader) == after_a_peek(data.DataLoader)
