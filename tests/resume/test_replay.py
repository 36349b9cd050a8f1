"""A replay touches only what iterating changed, and raises when it does not come out the same."""

import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from resume.sources import Stateless, loaded, state_after
from torch.utils.data import IterableDataset

from namedloader import Budget, NamedDataLoader
from support import ids, said, warned

pytestmark = pytest.mark.filterwarnings("ignore:to find its place")
ITEMS = range(40)


class Owned:
    def __init__(self, owner):
        self.owner, self.epoch = owner, 0

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(ITEMS, len(ITEMS)))


@dataclasses.dataclass(frozen=True)
class Trainer:
    epoch: int
    rng: np.random.Generator


@pytest.mark.parametrize("steps", [2, 99], ids=["within", "between"])
def test_the_samplers_owner_is_left_alone(steps):
    def make(epoch):
        return NamedDataLoader(
            ITEMS, 4, sampler=Owned(Trainer(epoch, np.random.default_rng(epoch)))
        )

    loader, later = make(10), make(50)
    loader.sampler.epoch = 3
    batches = iter(loader)
    for _ in zip(range(steps), batches, strict=False):
        loader.sampler.owner.rng.random()
    later.load_state_dict(loader.state_dict())
    assert ids(later) == (ids(batches) or ids(loader))
    assert later.sampler.owner.epoch == 50
    assert later.sampler.owner.rng.random() == np.random.default_rng(50).random()


class Many:
    def __init__(self):
        self.generators = [np.random.default_rng(n) for n in range(65)]

    def __iter__(self):
        return iter(self.generators[-1].permutation(40).tolist())


class Late:
    """It first draws in mid-epoch, and counts an epoch only as that ends."""

    def __init__(self):
        self.rng, self.finished = random.Random(0), 0

    def __iter__(self):
        yield from np.roll(range(20), self.finished).tolist()
        yield from self.rng.sample(range(20, 40), 20)
        self.finished += 1


class LateStream(Late, IterableDataset):
    pass


@pytest.mark.parametrize("steps", [0, 2, 7, 99])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"dataset": ITEMS, "sampler": Many()},
        lambda: {"dataset": ITEMS, "sampler": Late()},
        lambda: {"dataset": LateStream()},
        lambda: {"dataset": LateStream(), "num_workers": 1, "persistent_workers": True},
    ],
    ids=["many", "late", "stream", "persistent stream"],
)
def test_a_later_epoch_comes_back(options, steps):
    loader = NamedDataLoader(batch_size=4, **options())
    list(loader)
    batches = iter(loader)
    list(zip(range(steps), batches, strict=False))
    later = loaded(loader.state_dict(), batch_size=4, **options())
    assert [ids(later), ids(later)] == [ids(batches) or ids(loader), ids(loader)]


class Named:
    def __init__(self, name, value):
        self.name = name
        setattr(self, name, value)

    def __iter__(self):
        value = getattr(self, self.name)
        if isinstance(value, int):
            setattr(self, self.name, value + 1)
            value = random.Random(value)
        return iter(value.sample(ITEMS, 40))


@pytest.mark.parametrize("steps", [2, 99], ids=["within", "between"])
@pytest.mark.parametrize("value", [lambda: random.Random(0), int], ids=["generator", "counter"])
def test_an_attribute_that_was_renamed(value, steps):
    loader = NamedDataLoader(ITEMS, 4, sampler=Named("old", value()))
    list(loader), list(zip(range(steps), loader, strict=False))
    with pytest.raises(RuntimeError, match=r"did not repeat its order|'\.old', which this sampler"):
        list(loaded(loader.state_dict(), ITEMS, 4, sampler=Named("new", value())))


def test_a_counter_that_iterating_sets_up_is_no_cause_for_alarm():
    class Sampler:
        def __iter__(self):
            self.yielded = 0
            for index in ITEMS:
                self.yielded += 1
                yield index

    loader = NamedDataLoader(ITEMS, 4, sampler=Sampler())
    expected = ids(loader), ids(loader)
    with warned() as texts:
        assert ids(loaded(loader.state_dict(), ITEMS, 4, sampler=Sampler())) == expected[0]
    assert texts == []


@pytest.mark.parametrize("kind", [int, str, lambda i: (i, "a"), torch.tensor])
def test_a_change_before_the_last_batch_is_noticed(kind):
    def make(order):
        return NamedDataLoader(Echo(), 2, sampler=list(map(kind, order)), collate_fn=len)

    later = make([0, 9, 2, 3, 4, 5])
    later.load_state_dict(state_after(make(range(6)), 2))
    with pytest.raises(RuntimeError, match="did not repeat its order"):
        list(later)


class Echo:
    def __getitem__(self, index):
        return index


class Flaky(IterableDataset):
    def __init__(self, length=40, fails_at=None, shift=0):
        self.given = types.SimpleNamespace(length=length, fails_at=fails_at, shift=shift)

    def __iter__(self):
        for i in range(self.given.length):
            if i == self.given.fails_at:
                raise OSError("storage is away")
            yield {"ids": torch.full((1 + i % 7,), i + self.given.shift)}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_repeat_itself(workers):
    options = {"batch_size": 4, "num_workers": workers, "collate_fn": len}
    state = state_after(NamedDataLoader(Flaky(), **options), 3)
    with pytest.raises(OSError, match="storage is away") as error:
        list(loaded(state, Flaky(fails_at=3), **options))
    assert "to find its place" in said(error.value)
    for length in (5, 8, 11):
        with pytest.raises(RuntimeError, match="had given 3 batches"):
            list(loaded(state, Flaky(length), **options))
    with pytest.raises(RuntimeError, match="did not repeat its samples"):
        list(loaded(state, Flaky(shift=1), **options))
    with warned() as texts:
        assert list(loaded(state, Flaky(), **options)) == [4] * 7
    assert len(texts) == 1


class Changing(IterableDataset):
    def __init__(self, changed=None):
        self.samples = [-1 if number == changed else number for number in range(200)]

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("changed", [3, 67, 99, 131])
def test_the_replay_of_every_batch_is_checked(changed):
    state = state_after(NamedDataLoader(Changing(), 2), 70)
    with pytest.raises(RuntimeError, match="did not repeat its samples"):
        iter(loaded(state, Changing(changed), 2))


def test_the_advice_to_start_the_epoch_afresh_works():
    def make(order):
        return NamedDataLoader(ITEMS, 4, sampler=order, seed=0)

    first, later, afresh = make(list(ITEMS)), make(ITEMS[::-1]), make(ITEMS[::-1])
    list(first)
    later.load_state_dict(state := state_after(first, 3))
    with pytest.raises(RuntimeError, match=r"afresh.*loader\.set_epoch\(state\['epoch'\]\)"):
        iter(later)
    afresh.set_epoch(state["epoch"])
    assert (len(ids(afresh)), afresh.state_dict()["epoch"]) == (10, 2)


def test_a_replay_that_failed_can_be_tried_again():
    stream = Flaky(fails_at=3)
    loader = loaded(state_after(NamedDataLoader(Flaky(), None), 9), stream, None)
    with pytest.raises(OSError, match="storage is away"):
        list(loader)
    stream.given.fails_at = None
    assert len(list(loader)) == 31


def test_another_window_is_refused():
    def make(window):
        budget = Budget("time", 16, window=window)
        return NamedDataLoader(Flaky(), names={"ids": ("time",)}, pad="time", budget=budget)

    with pytest.raises(ValueError, match="window is 20, but here it is 10"):
        make(10).load_state_dict(state_after(make(20), 2))


def test_a_stream_needs_its_number_of_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "4")
    state = state_after(NamedDataLoader(Stateless()), 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"number of ranks.* is 4, but here it is 2"):
        loaded(state, Stateless())


class InPlace:
    def __init__(self):
        self.buckets, self.rng, self.calls = [list(ITEMS)], random.Random(0), 0

    def __iter__(self):
        self.calls += 1
        self.rng.shuffle(self.buckets[0])
        return iter(np.roll(self.buckets[0], self.calls).tolist())


def test_len_leaves_the_samplers_order_alone():
    budget = Budget("t", 8, sizes=[1 + i % 3 for i in ITEMS])
    asked, plain = (NamedDataLoader(ITEMS, sampler=InPlace(), budget=budget) for _ in range(2))
    assert len(asked) == len(found := [batch.tolist() for batch in asked])
    assert found == [batch.tolist() for batch in plain]
