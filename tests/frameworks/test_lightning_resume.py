"""Lightning saves and loads the loader's state by itself."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DistributedSampler, IterableDataset

from namedloader import Budget, NamedDataLoader
from support import Calls, environment

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*gets no batch")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
SIZES = [1 + i % 7 for i in range(40)]


def augmented(index):
    return torch.rand(SIZES[index]) + index


class Stream(IterableDataset):
    def __init__(self, length=8):
        self.length = length

    def __iter__(self):
        return map(augmented, range(self.length))


def loader_of(kind):
    dataset, options = Calls(augmented, 8), {"seed": 1, "names": ("t",), "pad": "t"}
    if kind == "stream":
        return NamedDataLoader(Stream(), 2, **options)
    if kind == "budget":
        budget = Budget("t", 12, sizes=SIZES)
        return NamedDataLoader(Calls(augmented, 40), shuffle=True, budget=budget, **options)
    if kind == "sampler":
        return NamedDataLoader(
            dataset, 2, sampler=DistributedSampler(dataset, 1, 0), num_workers=1, **options
        )
    return NamedDataLoader(dataset, 2, shuffle=True, num_workers=2, **options)


class Task(lightning.LightningModule):
    def __init__(self, dies_at=None):
        super().__init__()
        self.weight, self.dies_at, self.seen = torch.nn.Parameter(torch.ones(())), dies_at, []

    def training_step(self, batch):
        if self.global_step == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.seen += batch[:, 0].long().tolist()
        return (self.weight * batch.mean() - 1).square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(kind, folder, start=None, dies_at=None, every=1, **options):
    saver = ModelCheckpoint(folder, "{step:02}", save_top_k=-1, every_n_train_steps=every)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=[saver], **QUIET, **options
    )
    trainer.fit(task := Task(dies_at), loader_of(kind), ckpt_path=start)
    return task


@pytest.mark.parametrize("kind", ["shuffled", "sampler", "stream"])
@pytest.mark.parametrize("every", [1, None], ids=["each step", "each epoch"])
def test_resuming_from_every_checkpoint(kind, every, tmp_path):
    unbroken = fit(kind, tmp_path / "first", every=every)
    checkpoints = sorted((tmp_path / "first").iterdir())[:-1]
    assert len(checkpoints) == (11 if every else 2)
    for path in checkpoints[:5]:  # Each step of an epoch, and the first of the next.
        later = fit(kind, tmp_path / path.stem, path, every=every)
        assert later.seen == unbroken.seen[2 * int(path.stem[-2:]) :], path.stem
        assert later.weight == unbroken.weight


class Recording(Task):
    """Makes its loaders when it is asked, and keeps every batch whole."""

    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return NamedDataLoader(Calls(augmented, 1), seed=1)

    def training_step(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        self.seen.append([None if part is None else part.tolist() for part in parts])
        return self.weight.square()

    def validation_step(self, batch):
        pass


class Estimating(Recording):
    def configure_optimizers(self):
        self.steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def rows(length=6):
    return NamedDataLoader(Calls(augmented, length), 2, True, seed=1, names=("t",), pad="t")


def stream(length=6):
    return NamedDataLoader(Stream(length), 2, seed=1, names=("t",), pad="t")


def record(make, start=None, callbacks=(), module=Recording, **options):
    options = {"limit_val_batches": 0, "num_sanity_val_steps": 0, "max_epochs": 3} | options
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **QUIET,
        **options,
    )
    trainer.fit(task := module(make), ckpt_path=start)
    return task.seen


VALIDATING = {"limit_val_batches": 1, "val_check_interval": 3}
SETUPS = {
    "limit": (stream, {"limit_train_batches": 2}),
    "limit beyond the end": (lambda: stream(4), {"limit_train_batches": 3}),
    "dict of streams": (lambda: {"a": stream(), "b": stream()}, {}),
    "max_size": (lambda: CombinedLoader({"a": rows(2), "b": rows()}, "max_size"), {}),
    "max_size streams": (lambda: CombinedLoader({"a": stream(2), "b": stream()}, "max_size"), {}),
    "min_size": (lambda: CombinedLoader({"a": rows(4), "b": stream()}, "min_size"), {}),
    "validating": (rows, VALIDATING),
    "validating a stream": (stream, VALIDATING),
    "estimating": (rows, {"module": Estimating}),
    "estimating a stream": (stream, {"module": Estimating}),
    "reloading": (rows, {"reload_dataloaders_every_n_epochs": 1}),
    "reloading a stream": (stream, {"reload_dataloaders_every_n_epochs": 2}),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("every", [1, None], ids=["each step", "each epoch"])
def test_resuming_gives_the_batches_of_the_unbroken_run(setup, every, tmp_path):
    make, options = SETUPS[setup]
    saver = ModelCheckpoint(tmp_path, "{step:02}", save_top_k=-1, every_n_train_steps=every)
    unbroken = record(make, callbacks=[saver], **options)
    # Those of the second epoch, and the one before it.
    length = len(unbroken) // 3
    steps = range(length, 2 * length + 1, every or length)
    for step in steps:
        assert record(make, tmp_path / f"step={step:02}.ckpt", **options) == unbroken[step:], step
    assert len(steps) >= 2


@pytest.mark.parametrize("kind", ["shuffled", "sampler", "stream"])
def test_resuming_a_loader_that_was_started_to_estimate_the_steps(kind, tmp_path):
    def run(*args, **options):
        loader = loader_of(kind)
        return record(lambda: loader, *args, module=Estimating, **options)

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    unbroken = run(callbacks=[saver])
    for step in (1, 4, 6):
        assert run(tmp_path / f"step={step}.ckpt") == unbroken[step:], step


@pytest.mark.parametrize("make", [rows, stream])
@pytest.mark.parametrize("period", [0, 1, 2])
def test_each_epoch_is_that_of_a_plain_loop_whenever_loaders_are_reloaded(make, period):
    loader = make()
    plain = [[batch.tolist()] for _ in range(3) for batch in loader]
    assert plain[:3] != plain[3:6]
    assert record(make, reload_dataloaders_every_n_epochs=period) == plain


def test_another_loader_may_follow_the_end_of_an_epoch(tmp_path):
    fit("shuffled", tmp_path / "first", every=None)
    with pytest.warns(UserWarning, match="starts afresh.*dataset length is 8"):
        later = fit("budget", tmp_path / "later", min((tmp_path / "first").iterdir()), every=None)
    assert sorted(later.seen) == sorted([*range(40)] * 2)


class Endless(IterableDataset):
    """Each epoch goes on from where the last one was left."""

    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield torch.tensor([self.at])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_stream_that_would_repeat_its_samples_is_refused(tmp_path):
    class Forgetting(Recording):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    def run(seed, *args, **options):
        loader = NamedDataLoader(Endless(), 2, seed=seed)
        return record(lambda: loader, *args, limit_train_batches=2, **options)

    whole = run(1, callbacks=[ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)])
    with pytest.raises(ValueError, match=r"its seed is 1.*on_load_checkpoint"):
        run(2, tmp_path / "step=2.ckpt")
    assert run(2, tmp_path / "step=2.ckpt", module=Forgetting) == whole[:4]


def test_a_run_that_is_killed(tmp_path):
    command = [sys.executable, __file__, tmp_path / "killed"]
    assert subprocess.run(command, env=environment(), capture_output=True).returncode == -9
    later = fit("shuffled", tmp_path / "later", max((tmp_path / "killed").iterdir()))
    assert (len(later.seen), later.weight) == (12, fit("shuffled", tmp_path / "unbroken").weight)


def test_predicting_with_a_budget():
    class Predicting(Task):
        def predict_step(self, batch):
            return batch[:, 0].long().tolist()

    found = lightning.Trainer(accelerator="cpu", **QUIET).predict(Predicting(), loader_of("budget"))
    assert sorted(index for batch in found for index in batch) == list(range(40))


if __name__ == "__main__":
    fit("shuffled", Path(sys.argv[1]), dies_at=6)


def test_an_epoch_of_one_batch_is_not_taken_for_a_peek(tmp_path):
    loader, expected = loader_of("shuffled"), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        expected += next(iter(loader))[:, 0].long().tolist()
    assert fit("shuffled", tmp_path, limit_train_batches=1).seen == expected
