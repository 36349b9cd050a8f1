"""`ranks=` under Lightning. test_two_ranks.py runs the checks that need two processes."""

import math

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint

from namedloader import NamedDataLoader
from support import Calls

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
BATCHES = 9  # In an epoch, so the second rank ends with filler.


def noisy(index):
    return {"x": torch.rand(1) + index}


def divided(**options):
    options = {"shuffle": True, "seed": 1, "ranks": "auto", "index": "id"} | options
    return NamedDataLoader(Calls(noisy, 17), 2, **options)


class Task(lightning.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        self.weight, self.estimates = torch.nn.Parameter(torch.ones(())), estimates
        self.seen, self.validated = [], []

    def training_step(self, batch):
        batch = batch.get("long", batch)
        if "id" not in batch or batch["id"][0] >= 0:
            self.seen.append(batch["x"].tolist())
        return self.weight.square()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        if self.estimates:
            steps = math.ceil(BATCHES / self.trainer.world_size)
            assert self.trainer.estimated_stepping_batches == 2 * steps
        return torch.optim.SGD(self.parameters(), 1e-3)


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, *args):
        pass


def trainer_of(devices, folder=None, **options):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    defaults = {"use_distributed_sampler": False, "max_epochs": 2, "num_sanity_val_steps": 0}
    defaults |= {"callbacks": [saver] if folder else [], "enable_checkpointing": bool(folder)}
    return lightning.Trainer(accelerator="cpu", devices=devices, **QUIET, **defaults | options)


def fit(devices, folder=None, start=None, estimates=False, loader=None):
    task, loader = Task(estimates), loader or divided()
    trainer_of(devices, folder).fit(task, loader, divided(shuffle=False), ckpt_path=start)
    return task


def expected(done, rank=0, ranks=1):
    """A rank's batches in the rest of two epochs, by a plain loop in one process."""
    loader = divided(ranks=(0, 1))
    epochs = [[batch["x"].tolist() for batch in loader] for _ in range(2)]
    return epochs[0][done:][rank::ranks] + epochs[1][max(done - BATCHES, 0) :][rank::ranks]


def batches_before(step):
    """Of a run on two ranks, which takes 5 steps for an epoch."""
    return step // 5 * BATCHES + step % 5 * 2


def on_two_ranks(folder):
    with pytest.raises(ValueError, match="use_distributed_sampler=False"):
        trainer_of(2, use_distributed_sampler=True).fit(Task(), divided())
    rank, loader = torch.distributed.get_rank(), divided()
    if rank == 0:
        next(iter(loader))
    assert fit(2, folder / "two", loader=loader).seen == expected(0, rank, 2)
    for step, estimates in ((2, False), (5, False), (7, True)):
        later = fit(2, start=folder / "two" / f"step={step}.ckpt", estimates=estimates)
        assert later.seen == expected(batches_before(step), rank, 2), step
    for step in (3, 8, 9, 13):
        later = fit(2, start=folder / "one" / f"step={step}.ckpt", estimates=step == 3)
        assert later.seen == expected(step, rank, 2), step

    found = trainer_of(2).predict(Task(), divided(shuffle=False))
    assert found == [batch["id"].tolist() for batch in divided(shuffle=False)]
    with pytest.raises(ValueError, match="batch_indices"):
        trainer_of(2, callbacks=[Writer()]).predict(Task(), divided(index=None))

    # Lightning's own sampler keeps its epoch while it validates twice, or cycles a short loader.
    long, short = (NamedDataLoader(Calls(noisy, n), 2, True, seed=1) for n in (24, 8))
    trainer = trainer_of(2, use_distributed_sampler=True, val_check_interval=3)
    trainer.fit(Task(), {"long": long, "short": short}, short)


def before_two_ranks(folder):
    assert fit(1, folder / "one").seen == expected(0)


def after_two_ranks(folder):
    for step in (1, 4, 5, 8):
        later = fit(1, start=folder / "two" / f"step={step}.ckpt")
        assert later.seen == expected(batches_before(step)), step
        # Lightning validates only if it knows the epoch's last step for what it is.
        assert set(later.validated) == set(range(step // 5, 2))


@pytest.mark.parametrize(("before", "after"), [(1, 2), (4, 1)])
@pytest.mark.parametrize("is_after_training", [False, True])
def test_the_end_of_an_epoch_on_another_number_of_ranks(before, after, is_after_training, tmp_path):
    def run(count, start=None, **options):
        loaders = divided(ranks=(0, count)), divided(shuffle=False)
        trainer_of(1, **options).fit(task := Task(), *loaders, ckpt_path=start)
        return task.seen

    saver = ModelCheckpoint(tmp_path, "end", save_on_train_epoch_end=is_after_training)
    run(before, callbacks=[saver], enable_checkpointing=True, max_epochs=1)
    assert run(after, tmp_path / "end.ckpt") == expected(BATCHES, 0, after)
