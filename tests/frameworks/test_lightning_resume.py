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
from torch.utils.data import DistributedSampler, IterableDataset

from namedloader import Budget, NamedDataLoader
from support import Calls, environment, free_port, run_python

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
SIZES = [1 + i % 7 for i in range(40)]


def augmented(index):
    return torch.rand(SIZES[index]) + index


class Stream(IterableDataset):
    def __iter__(self):
        return map(augmented, range(8))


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
    for path in checkpoints:
        later = fit(kind, tmp_path / path.stem, path, every=every)
        assert later.seen == unbroken.seen[2 * int(path.stem[-2:]) :], path.stem
        assert later.weight == unbroken.weight


def test_another_loader_may_follow_the_end_of_an_epoch(tmp_path):
    fit("shuffled", tmp_path / "first", every=None)
    with pytest.warns(UserWarning, match="starts afresh.*dataset length is 8"):
        later = fit("budget", tmp_path / "later", min((tmp_path / "first").iterdir()), every=None)
    assert sorted(later.seen) == sorted([*range(40)] * 2)


def test_a_run_that_is_killed(tmp_path):
    command = [sys.executable, __file__, "die", tmp_path / "killed"]
    assert subprocess.run(command, env=environment(), capture_output=True).returncode == -9
    later = fit("shuffled", tmp_path / "later", max((tmp_path / "killed").iterdir()))
    assert (len(later.seen), later.weight) == (12, fit("shuffled", tmp_path / "unbroken").weight)


def test_a_budget_in_two_processes(tmp_path):
    output = run_python(__file__, "budget", tmp_path, MASTER_PORT=str(free_port()))
    assert output.count("each sample three times") == 2


def test_predicting_with_a_budget():
    class Predicting(Task):
        def predict_step(self, batch):
            return batch[:, 0].long().tolist()

    found = lightning.Trainer(accelerator="cpu", **QUIET).predict(Predicting(), loader_of("budget"))
    assert sorted(index for batch in found for index in batch) == list(range(40))


if __name__ == "__main__":
    if sys.argv[1] == "die":
        fit("shuffled", Path(sys.argv[2]), dies_at=6)
    else:
        seen = torch.bincount(
            torch.tensor(fit("budget", Path(sys.argv[2]), devices=2).seen), minlength=40
        )
        torch.distributed.all_reduce(seen)
        print("each sample three times" if (seen == 3).all() else seen)
