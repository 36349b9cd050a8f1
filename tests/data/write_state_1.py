"""Wrote the file beside it. Every release must resume from these states as they are."""

from pathlib import Path

import torch
from torch.utils.data import IterableDataset

from namedloader import NamedDataLoader


class Numbers(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "shuffled": lambda: NamedDataLoader(range(10), 2, shuffle=True),
    "seeded": lambda: NamedDataLoader(range(10), 2, shuffle=True, seed=5),
    "stream": lambda: NamedDataLoader(Numbers(), 2),
}

if __name__ == "__main__":
    stored = {}
    for name, make in LOADERS.items():
        batches = iter(loader := make())
        next(batches), next(batches)
        stored[name] = {"state": loader.state_dict(), "rest": [b.tolist() for b in batches]}
    with open(Path(__file__).with_name("state_1.pt"), "xb") as file:
        torch.save(stored, file)
