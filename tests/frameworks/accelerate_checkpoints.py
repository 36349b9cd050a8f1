"""`save_state` and `load_state` with a loader from our `prepare`. test_accelerate.py runs these."""

import itertools
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate import Accelerator
from packaging.version import Version
from torch.utils.data import IterableDataset

from namedloader import NamedDataLoader, Shards
from namedloader.integrations import prepare, skip_first_batches
from support import warned

COUNT = 21
IS_RECENT = Version(accelerate.__version__) >= Version("1.16")


class Share(IterableDataset):
    def __init__(self, rank, ranks):
        self.numbers = range(rank, COUNT, ranks)

    def __iter__(self):
        return iter(self.numbers)


def read(path):
    return map(int, Path(path).read_text().split())


def started(kind, folder, **options):
    accelerator = Accelerator(cpu=True)
    dataset = {
        "rows": lambda: range(COUNT),
        "corpus": lambda: Shards(folder.glob("*.txt"), read, window=4),
        "stream": lambda: Share(accelerator.process_index, accelerator.num_processes),
    }[kind]()
    options = {"shuffle": kind != "stream", "seed": 1, "ranks": "auto"} | options
    return accelerator, prepare(accelerator, NamedDataLoader(dataset, 2, **options))


def resumed(kind, folder, name, **options):
    accelerator, loader = started(kind, folder, **options)
    accelerator.load_state(folder / name)
    return loader


def values(batches):
    return [batch.tolist() for batch in batches]


def check_kind(kind, folder):
    accelerator, loader = started(kind, folder)
    epochs = [[], [], []]
    for epoch, seen in enumerate(epochs):
        for batch in loader:
            seen.append(batch.tolist())
            if epoch == 1 and (len(seen) == 2 or loader.end_of_dataloader):
                accelerator.save_state(folder / f"{kind} {'two' if len(seen) == 2 else 'last'}")
    accelerator.wait_for_everyone()

    for sets_epoch in (False, True):
        later = resumed(kind, folder, f"{kind} two")
        for epoch, expected in ((1, epochs[1][2:]), (2, epochs[2])):
            if sets_epoch:
                later.set_epoch(epoch)
            assert values(later) == expected, kind
    assert values(resumed(kind, folder, f"{kind} last")) == epochs[2], kind
    if IS_RECENT:  # Older releases fail on any empty loader.
        later = resumed(kind, folder, f"{kind} last")
        later.set_epoch(1)
        assert [values(later), values(later)] == [[], epochs[2]], kind

    # A program that finds its place by itself does not skip twice.
    accelerator, later = started(kind, folder)
    accelerator.load_state(folder / f"{kind} two")
    accelerator.save_state(folder / f"{kind} again")
    rest = skip_first_batches(later, 2)
    rest.set_epoch(1)
    seen = [next(batches := iter(rest))]
    accelerator.save_state(folder / f"{kind} three")
    assert values([*seen, *batches]) == epochs[1][2:], kind
    accelerator.save_state(folder / f"{kind} all")
    later.set_epoch(2)
    assert values(later) == epochs[2], kind
    accelerator.wait_for_everyone()
    for name, expected in (("again", epochs[1][2:]), ("three", epochs[1][3:]), ("all", epochs[2])):
        assert values(resumed(kind, folder, f"{kind} {name}")) == expected, (kind, name)

    later = resumed(kind, folder, f"{kind} two")
    assert next(iter(later)).tolist() == epochs[1][2]  # A peek does not use the state up.
    assert values(later) == epochs[1][2:], kind

    with pytest.raises(ValueError, match=r"its seed is 1.*prepare the loader after load_state"):
        values(resumed(kind, folder, f"{kind} two", seed=2))
    with pytest.warns(UserWarning, match="starts afresh"):
        assert len(values(resumed(kind, folder, f"{kind} last", seed=2))) > 2


def check_without_a_state(folder):
    """Earlier releases saved none."""

    def training():
        accelerator, loader = started("rows", folder)
        accelerator.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))
        return accelerator, loader

    accelerator, loader = training()
    whole = values(loader)
    accelerator._dataloaders.clear()
    accelerator.save_state(folder / "somewhere")
    accelerator.wait_for_everyone()

    accelerator, loader = training()
    accelerator.load_state(folder / "somewhere")
    with pytest.raises(ValueError, match=r"has no loader state.*skip_first_batches"):
        values(loader)
    with warned() as texts:
        assert values(skip_first_batches(loader, 2)) == whole[2:]
        assert len(values(loader)) == len(whole)
    assert texts == []


def check_checkpoints(folder):
    accelerator = Accelerator(cpu=True)
    if accelerator.is_main_process:
        for at, numbers in enumerate((range(3), range(3, 14), range(14, COUNT))):
            (folder / f"{at}.txt").write_text(" ".join(map(str, numbers)))
    accelerator.wait_for_everyone()
    with warned() as texts:
        for kind in ("rows", "corpus", "stream"):
            check_kind(kind, folder)
    assert not [text for text in texts if "lacks" in text], texts
    check_without_a_state(folder)

    accelerator, loader = started("rows", folder)
    batches = iter(loader)
    next(batches), next(batches)
    if accelerator.is_main_process:
        accelerator.save_state(folder / "alone")
    accelerator.wait_for_everyone()
    assert values(resumed("rows", folder, "alone")) == values(batches)


def check_one_process_after_two(folder):
    for kind in ("rows", "corpus"):
        seen = values(resumed(kind, folder, f"{kind} two"))
        for rank in range(2):
            _, loader = started(kind, folder, ranks=(rank, 2), uneven="keep")
            loader.set_epoch(1)
            seen += values(itertools.islice(loader, 2))
        assert sorted(itertools.chain(*seen)) == list(range(COUNT)), kind
