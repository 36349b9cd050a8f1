"""Streams that keep their own state, in each of the ways that people write them."""

import itertools
import time

from torch.utils.data import IterableDataset, get_worker_info

from namedloader import NamedDataLoader

LENGTH = 9


def share():
    info = get_worker_info()
    return range(LENGTH) if info is None else range(LENGTH)[info.id :: info.num_workers]


class Counting(IterableDataset):
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Endless(Counting):
    """Each epoch goes on where the last one was left."""

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position - 1


class SlowEndless(Endless):
    def state_dict(self):
        time.sleep(0.003)
        return super().state_dict()


class Restarting(Counting):
    """Each epoch begins at the start, unless a state has just been loaded."""

    is_loaded = False

    def __iter__(self):
        self.position, self.is_loaded = self.position * self.is_loaded, False
        for item in share()[self.position :]:
            self.position += 1
            yield item

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.is_loaded = True


class OwnIterator(IterableDataset):
    """What its state fills is made in __iter__."""

    def __iter__(self):
        self.place = {"position": 0}
        return self

    def __next__(self):
        if self.place["position"] == len(share()):
            raise StopIteration
        self.place["position"] += 1
        return share()[self.place["position"] - 1]

    def state_dict(self):
        return dict(self.place)

    def load_state_dict(self, state):
        self.place.update(state)


class Stateless(IterableDataset):
    def __iter__(self):
        return iter(share())


def state_after(loader, steps):
    batches = iter(loader)
    assert len(list(itertools.islice(batches, steps))) == steps
    return loader.state_dict()


def loaded(state, *arguments, **options):
    loader = NamedDataLoader(*arguments, **options)
    loader.load_state_dict(state)
    return loader
