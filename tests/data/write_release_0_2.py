"""Release 0.2.0 wrote the file beside it: states, pickled loaders, and the batches of `seed=`.

Every later release must give the same batches from them.
"""

import itertools
import multiprocessing
import pickle
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

from namedloader import Budget, NamedDataLoader

LENGTH = 12
ITEMS = range(LENGTH)
SIZES = [1 + i % 5 for i in ITEMS]


def noisy(index):
    drawn = int(torch.randint(999, ())), random.randrange(999), int(np.random.randint(999))
    return torch.tensor([index, *drawn])


def share():
    info = data.get_worker_info()
    return list(ITEMS if info is None else ITEMS[info.id :: info.num_workers])


class Noisy(data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return noisy(index)


class Tally(Noisy):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return 100 * self.count + index

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Stateless(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(share(), len(share())))


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        return map(noisy, share())


class Ragged(data.IterableDataset):
    def __iter__(self):
        return (torch.full((SIZES[index],), index) for index in share())


class Stateful(data.IterableDataset):
    at = epoch = 0

    def __iter__(self):
        items = share()
        while self.at < len(items):
            self.at += 1
            yield items[self.at - 1] + 100 * self.epoch
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __iter__(self):
        return iter(self.generator.permutation(LENGTH).tolist())


class LateFirst(Noisy):
    def __init__(self):
        self.go = multiprocessing.Event()

    def __getitem__(self, index):
        return index if index else 0 * self.go.wait(60)


WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
RAGGED = {"names": ("t",), "pad": "t"}
LOADERS = {
    "shuffled": lambda: NamedDataLoader(ITEMS, 2, shuffle=True),
    "workers": lambda: NamedDataLoader(ITEMS, 2, shuffle=True, **WORKERS),
    "persistent": lambda: NamedDataLoader(ITEMS, 2, shuffle=True, **PERSISTENT),
    "generator": lambda: NamedDataLoader(ITEMS, 2, True, generator=torch.Generator()),
    "own generator": lambda: NamedDataLoader(ITEMS, 2, sampler=OwnGenerator()),
    "distributed": lambda: NamedDataLoader(ITEMS, 2, sampler=data.DistributedSampler(ITEMS, 2, 1)),
    "budget": lambda: NamedDataLoader(ITEMS, shuffle=True, budget=Budget("t", 8, sizes=SIZES)),
    "stateful rows": lambda: NamedDataLoader(Tally(), 2),
    "stateful rows, persistent": lambda: NamedDataLoader(Tally(), 2, **PERSISTENT),
    "stateful stream": lambda: NamedDataLoader(Stateful(), 2),
    "stateful stream, workers": lambda: NamedDataLoader(Stateful(), 2, **WORKERS),
    "stateful stream, persistent": lambda: NamedDataLoader(Stateful(), 2, **PERSISTENT),
    "stateless stream": lambda: NamedDataLoader(Stateless(), 2),
    "stateless stream, workers": lambda: NamedDataLoader(Stateless(), 2, **WORKERS),
    "stream budget": lambda: NamedDataLoader(Ragged(), budget=Budget("t", 8, window=7), **RAGGED),
    "seed": lambda: NamedDataLoader(Noisy(), 2, shuffle=True, seed=5),
    "seed, unbatched": lambda: NamedDataLoader(Noisy(), None, shuffle=True, seed=5),
    "seed, persistent": lambda: NamedDataLoader(Noisy(), 2, shuffle=True, seed=5, **PERSISTENT),
    "seed, weighted": lambda: NamedDataLoader(
        Noisy(), 2, sampler=data.WeightedRandomSampler(SIZES, LENGTH), seed=5
    ),
    "seed, distributed": lambda: NamedDataLoader(
        Noisy(), 2, sampler=data.DistributedSampler(ITEMS, 2, 1), seed=5
    ),
    "seed, budget": lambda: NamedDataLoader(
        Noisy(), shuffle=True, budget=Budget("t", 8, sizes=SIZES), seed=5
    ),
    "seed, stream": lambda: NamedDataLoader(NoisyStream(), 2, seed=5),
    "seed, stream, workers": lambda: NamedDataLoader(NoisyStream(), 2, seed=5, **WORKERS),
}
PICKLED = ("shuffled", "budget", "distributed")
EPOCHS = 3


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def begin(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    return iter(loader)


def listed(batches):
    return [batch.tolist() for batch in batches]


def recorded(name):
    """Three epochs' batches, and the states from between the first two and within the second."""
    seed_all(0)
    loader = LOADERS[name]()
    epochs = [listed(begin(loader, 0))]
    states = {"between": loader.state_dict()}
    batches = begin(loader, 1)
    head = listed(itertools.islice(batches, 2))
    states["within"] = loader.state_dict()
    pickled = pickle.dumps(loader) if name in PICKLED else None
    epochs += [head + listed(batches), listed(begin(loader, 2))]
    return {"epochs": epochs, "states": states, "pickled": pickled}


def out_of_order():
    dataset = LateFirst()
    loader = NamedDataLoader(dataset, num_workers=2, in_order=False)
    batches = iter(loader)
    head, state = listed(itertools.islice(batches, 2)), loader.state_dict()
    dataset.go.set()
    return {"head": head, "state": state}


if __name__ == "__main__":
    stored = {name: recorded(name) for name in LOADERS} | {"out of order": out_of_order()}
    with open(Path(__file__).with_name("release_0_2.pt"), "xb") as file:
        torch.save(stored, file)
