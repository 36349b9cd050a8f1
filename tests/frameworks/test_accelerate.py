"""Accelerate, on stock's pipeline and on ours. This also runs on the oldest that we support."""

import copy
import itertools
import sys
import time
import weakref
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate_checkpoints import check_checkpoints, check_one_process_after_two
from noise import Stream, noisy
from packaging.version import Version
from torch.utils.data import DataLoader

from namedloader import Budget, NamedDataLoader, named
from namedloader.integrations import upgrade
from sentences import OPTIONS, SENTENCES, Bag
from support import Calls, run_python, torchrun


def train():
    accelerator = Accelerator(cpu=True)
    bag = Bag()
    loader = NamedDataLoader(SENTENCES, 2, num_workers=1, **OPTIONS)
    model, optimizer, loader = accelerator.prepare(bag, torch.optim.SGD(bag.parameters()), loader)
    firsts = []
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        padded = accelerator.pad_across_processes(batch["ids"], batch["ids"].axis("time"))
        gathered = accelerator.gather(padded)
        assert padded.names == gathered.names == ("n", "time")
        firsts += gathered.select("time", 0).tolist()
    assert accelerator.gather(named(torch.ones(1), "n")).shape == (accelerator.num_processes,)
    return firsts


def history(change, dataset, dispatches):
    torch.manual_seed(0)
    config = DataLoaderConfiguration(dispatch_batches=dispatches)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    shuffle = not isinstance(dataset, Stream)
    loader = change(accelerator.prepare(DataLoader(dataset, 2, shuffle, num_workers=1)))
    seen = []
    for each in (loader, change(skip_first_batches(loader, 2)), loader):
        assert (type(each.base_dataloader) is NamedDataLoader) == (change is upgrade)
        seen += [(batch["x"].tolist(), each.end_of_dataloader) for batch in each]
    return seen


def check_accelerate():
    for setup in ((Calls(noisy, 21), False), (Stream(), False), (Stream(), True)):
        ours = history(upgrade, *setup)
        assert ours == history(lambda loader: loader, *setup)
        assert sum(is_last for _, is_last in ours) == 3

    # Older releases refuse to even out batches that have no one size.
    config = DataLoaderConfiguration(
        even_batches=Version(accelerate.__version__) >= Version("1.16")
    )
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    sizes = [1 + i % 7 for i in range(41)]
    loader = NamedDataLoader(range(41), shuffle=True, budget=Budget("t", 12, sizes=sizes))
    seen = torch.zeros(41)
    for batch in upgrade(accelerator.prepare(loader)):
        seen += accelerator.reduce(torch.bincount(batch, minlength=41))
    assert (seen == 1).all()


def prepared(dataset, seedable=False, workers=0, **options):
    torch.manual_seed(0)
    config = DataLoaderConfiguration(dispatch_batches=False, use_seedable_sampler=seedable)
    loader = DataLoader(dataset, 2, not isinstance(dataset, Stream), num_workers=workers)
    return upgrade(Accelerator(cpu=True, dataloader_config=config).prepare(loader), **options)


def values(batches):
    return [batch["x"].tolist() for batch in batches]


def check_resuming():
    rows = Calls(noisy, 21)
    for setup in ((rows,), (rows, True), (rows, False, 1), (Stream(),)):
        loader = prepared(*setup, seed=3)
        epochs = [values(loader) for _ in range(4)]
        assert epochs[0] != epochs[2]

        loader = prepared(*setup, seed=3)
        rest = upgrade(skip_first_batches(loader, 2), seed=3)
        rest.set_epoch(2)
        assert values(rest) == epochs[2][2:]
        loader.set_epoch(3)
        assert values(loader) == epochs[3]

        for step in (2, len(epochs[2])):
            loader.set_epoch(2)
            assert values(itertools.islice(loader, step)) == epochs[2][:step]
            later = prepared(*setup, seed=3)
            later.load_state_dict(loader.state_dict())
            if epochs[2][step:]:
                assert values(later) == epochs[2][step:]
            assert values(later) == epochs[3]


def test_one_process():
    assert train() == list(range(1, 17))
    check_accelerate()


def test_resuming():
    check_resuming()


def test_save_state_and_load_state(tmp_path):
    check_checkpoints(tmp_path)


def test_two_processes(tmp_path):
    assert run_python(*torchrun(), __file__, tmp_path).count(str(list(range(1, 17)))) == 2
    check_one_process_after_two(tmp_path)


def test_a_loop_that_is_left_early_still_moves_on():
    loader, whole = prepared(Calls(noisy, 8), seed=3), prepared(Calls(noisy, 8), seed=3)
    for _ in range(3):
        assert values(itertools.islice(loader, 2)) == values(whole)[:2]


def test_a_state_holds_the_global_generator_from_before_the_batch_that_is_read_ahead():
    loader = prepared(Stream())
    batches = iter(loader)
    next(batches), next(batches)
    state, rest = loader.state_dict(), values(batches)
    later = prepared(Stream())
    later.load_state_dict(state)
    assert values(later) == rest


class Counting:
    def __init__(self, seconds=0.0, error=None):
        self.count, self.asked, self.seconds, self.error = 0, 0, seconds, error

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.count += 1
        return {"x": torch.tensor([index, self.count])}

    def state_dict(self):
        self.asked += 1
        if self.error:
            raise self.error
        time.sleep(self.seconds)
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_a_state_of_the_dataset_is_exact_and_seldom_taken_if_slow(seconds):
    loader, later = prepared(dataset := Counting(seconds), seed=3), prepared(Counting(), seed=3)
    batches = iter(loader)
    values(itertools.islice(batches, 5))
    later.load_state_dict(loader.state_dict())
    assert values(later) == values(batches)
    assert not seconds or dataset.asked < 10


@pytest.mark.parametrize("count", [3, 30])
def test_a_failing_state_waits_for_the_call(count, workers):
    loader = prepared(Counting(error=OSError("no state")), workers=workers)
    assert len(values(itertools.islice(loader, count))) == count
    if count < 30 or not workers:
        with pytest.raises(OSError, match="no state"):
            loader.state_dict()


def test_a_prepared_loader_can_be_copied_and_is_freed_at_once():
    loader = prepared(Calls(noisy, 8), seed=3)
    copied = copy.deepcopy(loader)
    copied.set_epoch(1)
    assert (loader.iteration, copied.iteration) == (0, 1)
    assert values(copied) == [values(loader) for _ in range(2)][1]
    alive = weakref.ref(upgrade(skip_first_batches(loader, 1)))
    assert alive() is None


def test_the_state_of_a_prepared_loader():
    def make():
        return upgrade(Accelerator(cpu=True).prepare(DataLoader(range(9), 2, True)), seed=3)

    loader, later = make(), make()
    batches = iter(loader)
    next(batches), next(batches)
    later.load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat(list(later)), torch.cat(list(batches)))


def test_an_accelerate_that_has_changed():
    loader = Accelerator(cpu=True).prepare(DataLoader(range(2)))
    loader.inner = vars(loader).pop("base_dataloader")
    with pytest.warns(UserWarning, match="version of Accelerate.*stock loader"):
        assert upgrade(loader) is loader


if __name__ == "__main__":
    check_accelerate()
    check_resuming()
    check_checkpoints(Path(sys.argv[1]))
    print(train())
    torch.distributed.destroy_process_group()
