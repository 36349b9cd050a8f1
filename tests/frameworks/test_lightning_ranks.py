"""`ranks=` under Lightning. test_two_ranks.py runs the checks that need two processes."""

import math
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from torch.utils.data import IterableDataset

from namedloader import NamedDataLoader
from namedloader.integrations import collected_states
from support import Calls

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
BATCHES = 9  # In an epoch, so with uneven="pad" the second rank ends with filler.


def noisy(index):
    return {"x": torch.rand(1) + index}


def divided(**options):
    options = {
        "shuffle": True,
        "seed": 1,
        "ranks": "auto",
        "index": "id",
        "uneven": "pad",
    } | options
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


class Counter(Task):
    """A sample is a number, which is also its loss."""

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight.square()

    def validation_step(self, batch):
        self.log("loss", batch.float().mean(), sync_dist=True)


class Resumable(IterableDataset):
    def __init__(self):
        self.at, self.read = 0, []

    def __iter__(self):
        while self.at < 10:
            self.read.append(self.at + 10 * torch.distributed.get_rank())
            self.at += 1
            yield self.read[-1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def of_all_ranks(values):
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, values)
    return sorted(gathered[0] + gathered[1])


def check_each_sample_counts_once(folder):
    def numbers():
        return NamedDataLoader(range(17), 2, shuffle=True, ranks="auto")

    trainer = trainer_of(2, folder / "split", max_epochs=1)
    trainer.fit(task := Counter(), numbers(), numbers())
    assert of_all_ranks(task.seen) == list(range(17))
    assert trainer.callback_metrics["loss"] == pytest.approx(8)
    assert trainer.validate(task, numbers(), verbose=False) == [{"loss": pytest.approx(8)}]
    # This checkpoint lies between the two steps that share their samples.
    start = folder / "split" / "step=4.ckpt"
    trainer_of(2, max_epochs=1).fit(later := Counter(), numbers(), numbers(), ckpt_path=start)
    assert later.seen == task.seen[-1:]


def check_a_stream_is_not_read_again(folder):
    def run(folder=None, start=None, **options):
        trainer = trainer_of(2, folder, max_epochs=1, limit_val_batches=0)
        loader = NamedDataLoader(stream := Resumable(), 2, **options)
        trainer.fit(task := Counter(), loader, ckpt_path=start)
        return task.seen, stream.read

    for name, options in (("stream", {}), ("stream under ranks", {"ranks": "auto"})):
        whole, _ = run(folder / name, **options)
        assert run(start=folder / name / "step=2.ckpt", **options) == (whole[4:], whole[4:]), name


def check_one_rank_may_save_alone(folder):
    class Failing(Counter):
        def on_train_batch_end(self, *args):
            if self.global_step == 2:
                raise OSError("stop")

    class Alone(lightning.Callback):
        """It leaves out the barrier in which Lightning's own saving would wait."""

        def on_exception(self, trainer, *args):
            if trainer.global_rank == self.rank:
                with mock.patch.object(trainer.strategy, "barrier"):
                    trainer.save_checkpoint(folder / "alone.ckpt")

    class Plain(IterableDataset):
        def __iter__(self):
            return iter(range(torch.distributed.get_rank(), 20, 2))

    options = {"max_epochs": 1, "limit_val_batches": 0}
    for Alone.rank in (0, 1):
        with (
            mock.patch.object(collected_states, "_PATIENCE_SECONDS", 0.1),
            pytest.raises(OSError, match="stop"),
        ):
            trainer_of(2, callbacks=[Alone()], **options).fit(
                Failing(), NamedDataLoader(Plain(), 2)
            )
        torch.distributed.barrier()
    start = folder / "alone.ckpt"
    trainer_of(2, **options).fit(task := Counter(), NamedDataLoader(Plain(), 2), ckpt_path=start)
    assert task.seen == list(Plain())[4:]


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

    check_each_sample_counts_once(folder)
    check_a_stream_is_not_read_again(folder)
    check_one_rank_may_save_alone(folder)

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
