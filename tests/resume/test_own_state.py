"""A dataset's own state comes back exactly, and taking it never disturbs the loop."""

import itertools
import os
import threading
import time

import pytest
import torch
from resume.sources import Counting, Endless, loaded, state_after
from torch.utils.data import IterableDataset

from namedloader import NamedDataLoader
from support import ids

PLACES = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def broken(self):
    raise KeyError("offset")


class Tally:
    """Each sample depends on how many this copy has given."""

    position = asked = 0
    seconds = 0
    load_state_dict = Counting.load_state_dict

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.position += 1
        return self.position, self.asked

    def state_dict(self):
        self.asked += 1
        time.sleep(self.seconds)
        return {"position": self.position}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("role", ["stream", "rows", "sampler"])
def test_a_state_dict_that_raises(role, workers):
    source = type("Broken", (Tally if role == "rows" else Endless,), {"state_dict": broken})()
    options = (
        {"dataset": range(99), "sampler": source} if role == "sampler" else {"dataset": source}
    )
    loader = NamedDataLoader(**options, num_workers=workers)
    assert len(list(itertools.islice(loader, 3))) == 3
    with pytest.raises(KeyError, match="offset"):
        loader.state_dict()


@pytest.mark.parametrize("options", PLACES, ids=str)
def test_a_slow_state_is_seldom_taken_and_still_exact(options):
    def make():
        dataset = Tally()
        dataset.seconds = 0.02
        return NamedDataLoader(dataset, None, **options)

    loader, later = make(), make()
    list(loader)
    batches = iter(loader)
    asked = [count for _, count in itertools.islice(batches, 101)]
    assert max(asked) < 25
    later.load_state_dict(loader.state_dict())
    assert [value for value, _ in later] == [value for value, _ in batches]


def test_with_threads_the_state_never_runs_backwards():
    class Late(Tally):
        def __getitem__(self, index):
            if index == 0:
                assert others_are_read.wait(30)
            self.position += 1
            if index == 3:
                others_are_read.set()
            return index

    others_are_read, positions = threading.Event(), []
    loader = NamedDataLoader(Late(), sampler=range(8), num_workers=2, worker_method="thread")
    for _ in loader:
        dataset = Tally()
        iter(loaded(loader.state_dict(), dataset, sampler=range(8)))
        positions.append(dataset.position)
    assert positions == sorted(positions)
    assert positions[-1] == 8


class Unpredictable(Counting):
    """Only its state tells where a worker's copy begins."""

    position = None

    def __iter__(self):
        if self.position is None:
            self.position = int.from_bytes(os.urandom(4), "little")
        return Endless.__iter__(self)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("options", PLACES, ids=str)
def test_a_worker_that_has_not_delivered(options, steps):
    loader = NamedDataLoader(Unpredictable(), **options)
    batches = iter(loader)
    list(itertools.islice(batches, steps))
    later = loaded(loader.state_dict(), Unpredictable(), **options)
    assert ids(itertools.islice(later, 4)) == ids(itertools.islice(batches, 4))


class GlobalRows:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.rand(())

    def state_dict(self):
        return {"rng": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["rng"])


class GlobalStream(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield torch.rand(())
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "rng": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.position = state["position"]
        torch.set_rng_state(state["rng"])


@pytest.mark.parametrize("steps", [0, 1, 99])
@pytest.mark.parametrize("options", PLACES, ids=str)
@pytest.mark.parametrize("cls", [GlobalRows, GlobalStream])
def test_a_state_that_holds_the_global_generator(cls, options, steps):
    def rest(loader, batches):
        # The loop draws as well, as dropout does.
        return [
            (b.item(), not options and torch.rand(()).item()) for b in [batches, loader] for b in b
        ]

    loader = NamedDataLoader(cls(), **options)
    rest(loader, ())
    batches = iter(loader)
    for _ in itertools.islice(batches, steps):
        torch.rand(())
    state = loader.state_dict()
    expected = rest(loader, batches if steps < 99 else loader)
    torch.manual_seed(1)
    later = loaded(state, cls(), **options)
    assert rest(later, later) == expected


def test_a_state_for_a_dataset_that_has_none():
    class Plain(IterableDataset):
        __iter__, position = Endless.__iter__, 0

    with pytest.raises(ValueError, match="Plain, which has no load_state_dict"):
        iter(loaded(state_after(NamedDataLoader(Endless()), 2), Plain()))


def test_index_goes_on_after_a_stream_has_loaded_its_own_state():
    first, later = (NamedDataLoader(Endless(), 2, index="id") for _ in range(2))
    later.load_state_dict(state_after(first, 2))
    assert next(iter(later))[1].tolist() == [4, 5]
