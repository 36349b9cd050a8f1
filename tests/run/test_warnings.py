"""Each warning in the manual's table comes once, and points at the user's line.

The warnings that need ranks or a framework are tested with those.
"""

import threading
import time
import warnings

import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset

from namedloader import NamedDataLoader, Shards
from namedloader.run import iterator
from support import ROOT, Calls


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(6))


class Longer(Numbers):
    def __len__(self):
        return 2


class Holder:
    def __init__(self, _):
        self.tensor = torch.ones(1)


def resumed(steps, dataset=range(6), epoch=None):
    earlier, later = (NamedDataLoader(dataset, 2) for _ in range(2))
    earlier.set_epoch(1)
    batches = iter(earlier)
    for _ in range(steps):
        next(batches)
    later.load_state_dict(earlier.state_dict())
    if epoch is not None:
        later.set_epoch(epoch)
    return later


def broken_file(folder):
    def read(path):
        yield 1
        raise OSError("cut off")

    (folder / "a").write_text("text")
    return NamedDataLoader(Shards([folder / "a"], read, max_broken=1))


def with_lock(_):
    tensor = torch.ones(1)
    tensor.lock = threading.Lock()
    return tensor


def slow(index):
    time.sleep(0.5 * (index == 0))
    return index


def second_epoch(_):
    loader = NamedDataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0))
    list(loader)
    return loader


LOADERS = {
    "is skipped": lambda _: NamedDataLoader(Calls(lambda n: 1 / n, 4), 2, max_skipped=1),
    "a file is left out": broken_file,
    "read again from its start": lambda _: resumed(1, Numbers()),
    "has had no batch": lambda _: NamedDataLoader(Calls(slow, 2), num_workers=1),
    "this loop gets no batch": lambda _: resumed(3),
    "goes back before epoch": lambda _: resumed(1, epoch=0),
    "leaves out the last": lambda _: resumed(1, epoch=2),
    "gives the same order": second_epoch,
    "no process group": lambda _: NamedDataLoader(Numbers(), 2, ranks=(0, 2)),
    "Length of IterableDataset": lambda _: (len(loader := NamedDataLoader(Longer())), loader)[1],
    "batches are not pinned": lambda _: NamedDataLoader(range(4), pin_memory=True),
    "stay on the CPU": lambda _: NamedDataLoader([1], collate_fn=Holder, device="meta"),
    "stays in the worker": lambda _: NamedDataLoader(Calls(with_lock, 4), None, num_workers=2),
}


@pytest.mark.parametrize("words", LOADERS)
def test_a_warning_comes_once_at_the_users_line(words, tmp_path, monkeypatch, forks):
    if "pinned" in words and torch.accelerator.is_available():
        pytest.skip("batches can be pinned here")
    monkeypatch.setattr(iterator, "_STALL_SECONDS", 0.1 if "no batch" in words[-8:] else 60)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(LOADERS[words](tmp_path))
    assert [each.filename for each in caught if words in str(each.message)] == [__file__]
    assert words in (ROOT / "docs" / "warnings.rst").read_text()
