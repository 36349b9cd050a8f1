"""`TrainerMixin.loader_options`, and evaluation with batches of several sizes.

test_two_ranks.py runs these in two processes.
"""

import shutil

import numpy as np
import pytest
import torch
import transformers
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from namedloader import Budget, NamedDataLoader
from namedloader.integrations import TrainerMixin
from namedloader.ranks import global_ranks
from support import Calls, warned

SIZES = [1 + i % 7 for i in range(21)]


def exact(index):
    return {"x": torch.tensor([float(index)]), "labels": torch.tensor([float(index)])}


def noisy(index):
    return {"x": torch.rand(1) / 2 + index, "labels": torch.zeros(1)}


def faulty(index):
    if index in (2, 3, 9):
        raise OSError("unreadable")
    return exact(index)


class Stream(IterableDataset):
    def __init__(self, rank=0, ranks=1):
        self.indices = range(rank, 24, ranks)

    def __iter__(self):
        return map(noisy, self.indices)


class Model(torch.nn.Module):
    """A sample's loss is its index."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, x, labels):
        self.seen.append(x.flatten().tolist())
        return {"loss": labels.mean() + 0 * self.weight, "logits": x}


class Fast(TrainerMixin, transformers.Trainer):
    pass


def trainer_of(folder, cls=Fast, dataset=None, steps=8, **attributes):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=2,
        max_steps=steps,
        save_steps=1,
        disable_tqdm=True,
        report_to=[],
        use_cpu=True,
    )

    def metrics(found):
        assert np.array_equal(found.predictions, found.label_ids)
        return {"rows": sorted(found.predictions.flatten().tolist())}

    trainer = cls(Model(), arguments, train_dataset=dataset, compute_metrics=metrics)
    vars(trainer).update(attributes)
    return trainer


def trained(folder, dataset, options, start=None, steps=8):
    trainer = trainer_of(folder, dataset=dataset, steps=steps, loader_options=options)
    trainer.train(start and str(start))
    trainer.accelerator.wait_for_everyone()
    return trainer.model.seen


def without_states(checkpoint):
    """Return a copy that is like the checkpoints of earlier releases."""
    copy = checkpoint.with_name(f"{checkpoint.name} of rank {global_ranks().rank}")
    assert list(checkpoint.glob("namedloader*"))
    return shutil.copytree(checkpoint, copy, ignore=shutil.ignore_patterns("namedloader*"))


class Resumable(IterableDataset):
    def __init__(self):
        self.at, self.read = 0, []

    def __iter__(self):
        while self.at < 40:
            self.read.append(self.at)
            self.at += 1
            yield exact(self.at - 1)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def for_two_epochs(folder, start=None, accumulates=1, options=(("seed", 5),), **arguments):
    """Return the samples of all ranks, and the trainer's state."""
    trainer = trainer_of(folder, dataset=Calls(exact, 35), steps=-1, loader_options=dict(options))
    vars(trainer.args).update(arguments, num_train_epochs=2)
    trainer.args.gradient_accumulation_steps = accumulates
    trainer.train(start and str(start))
    return sorted(gather_object([x for batch in trainer.model.seen for x in batch])), trainer.state


def check_other_ranks(folder, name, ranks):
    """Resume what that many ranks have saved. The order is that of one process on any number."""
    loader = NamedDataLoader(range(35), 4, shuffle=True, seed=5, ranks=(0, 1))
    order = [index for _ in range(2) for batch in loader for index in batch.tolist()]
    epoch = -(-9 // ranks)
    for step, done, accumulates in ((3, 12 * ranks, 1), (epoch, 35, 1), (epoch + 1, None, 2)):
        start = folder / name / f"checkpoint-{step}"
        seen, state = for_two_epochs(folder / "later", start, accumulates)
        assert seen == sorted(order[done or 35 + 4 * ranks :]), step
        assert (state.epoch, state.global_step) == (2, state.max_steps), step
    start = folder / f"{name} without options" / "checkpoint-3"
    with pytest.raises(ValueError, match=rf"Resume on {ranks}\..*ignore_data_skip=True"):
        for_two_epochs(folder / "later", start, options={})
    seen, _ = for_two_epochs(folder / "later", start, options={}, ignore_data_skip=True)
    assert set(seen) == set(range(35))


def save_for_other_ranks(folder, name):
    assert for_two_epochs(folder / name)[0] == sorted([*range(35)] * 2)  # There are no copies.
    trained(folder / f"{name} without options", Calls(exact, 35), {}, steps=3)


def test_a_stream_with_a_state_is_not_read_again(tmp_path):
    whole = trained(tmp_path, Resumable(), {}, steps=14)
    start = tmp_path / "checkpoint-12"
    assert trained(tmp_path / "later", dataset := Resumable(), {}, start, 14) == whole[12:]
    assert dataset.read == list(range(8, 20))  # Accelerate reads one batch ahead.


def test_a_state_that_does_not_fit(tmp_path):
    trained(tmp_path, Calls(exact, 21), {"seed": 5}, steps=2)
    with pytest.raises(ValueError, match=r"dataset length is 21.*ignore_data_skip=True"):
        trained(tmp_path / "later", Calls(exact, 22), {"seed": 5}, tmp_path / "checkpoint-2")


def check_training(folder):
    rows, budget = Calls(noisy, 21), Budget("t", 24, sizes=SIZES)
    args = trainer_of(folder).args
    share = Stream(args.process_index, args.world_size)
    setups = {
        "ranks": (rows, {"ranks": "auto", "seed": 5}, {"batch_size": 4, "shuffle": True}),
        "implied": (rows, {"max_skipped": 1}, {"batch_size": 4, "shuffle": True, "seed": 42}),
        "budget": (rows, {"budget": budget, "seed": 5, "shuffle": True}, {}),
        "stream": (share, {"ranks": "auto", "seed": 5}, {"batch_size": 4}),
    }
    for name, (dataset, options, rest) in setups.items():
        loader = NamedDataLoader(dataset, **{"ranks": "auto"} | options | rest)
        plain = [batch["x"].flatten().tolist() for _ in range(4) for batch in loader][:8]
        assert trained(folder / name, dataset, options) == plain, name
        step = 2 if dataset is share else 7
        start = folder / name / f"checkpoint-{step}"
        assert trained(folder / "later", dataset, options, start) == plain[step:], name
        if name in ("ranks", "stream"):
            start = without_states(start)
            assert trained(folder / "later", dataset, options, start) == plain[step:], name
            # The checkpoints of a run that has skipped its first batches hold a state again.
            start = without_states(folder / name / "checkpoint-1")
            assert trained(folder / "again", dataset, options, start, steps=3) == plain[1:3], name
            start = folder / "again" / "checkpoint-2"
            assert trained(folder / "later", dataset, options, start) == plain[2:], name

    # Accelerate still divides a stream that nothing else does.
    seen = trained(folder / "later", Stream(), {"seed": 5}, steps=6 // args.world_size)
    everyone = trainer_of(folder).accelerator.gather(torch.tensor(seen).flatten())
    assert sorted(everyone.long().tolist()) == list(range(24))
    if args.world_size > 1:
        with pytest.raises(ValueError, match="uneven='split' or 'drop'"):
            trained(folder / "later", rows, {"uneven": "keep"})


class Rotating(IterableDataset):
    """Each epoch has its own order, and there is no state to save."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (exact((index + 5 * self.epoch) % 24) for index in range(24))


def check_a_stream_past_its_first_epoch(folder):
    def seen(name, accumulates, options, start=None):
        trainer = trainer_of(folder / name, dataset=Rotating(), steps=15, loader_options=options)
        trainer.args.gradient_accumulation_steps = accumulates
        trainer.train(start and str(folder / "whole" / f"checkpoint-{start}"))
        trainer.accelerator.wait_for_everyone()
        return trainer.model.seen

    batches = 6 // trainer_of(folder).args.world_size
    for accumulates, options in ((1, {}), (4, {}), (1, {"seed": 5})):
        whole, steps = seen("whole", accumulates, options), -(-batches // accumulates)
        for step in (2, 6, 8, 12):
            done = step // steps * batches + step % steps * accumulates
            assert seen("later", accumulates, options, step) == whole[done:], (accumulates, step)


def check_evaluation(folder):
    rows, budget = Calls(exact, 21), Budget("t", 12, sizes=SIZES)

    def plain(prepares, **options):
        class Own(transformers.Trainer):
            def get_eval_dataloader(self, dataset):
                loader = NamedDataLoader(dataset, budget=budget, **options)
                return self.accelerator.prepare(loader) if prepares else loader

        return Own

    def mixed(prepares, **options):
        return type("Mixed", (TrainerMixin, plain(prepares, **options)), {})

    for trainer in (
        trainer_of(folder, loader_options={"ranks": "auto", "shuffle": True, "uneven": "drop"}),
        trainer_of(folder, loader_options={"seed": 0}),
        trainer_of(folder, eval_loader_options={"budget": budget}),
        trainer_of(folder, mixed(True)),
        trainer_of(folder, mixed(True, ranks="auto")),
        trainer_of(folder, mixed(False, ranks="auto")),
    ):
        for _ in range(2):
            found = trainer.evaluate(rows)
            assert found["eval_rows"] == list(range(21))
            if trainer.args.world_size > 1 or trainer.loader_options:
                assert found["eval_loss"] == pytest.approx(10)
        assert trainer.predict(rows).predictions.flatten().tolist() == list(range(21))

    assert trainer_of(folder, plain(True)).evaluate(rows)["eval_rows"] == list(range(21))
    if trainer.args.world_size > 1:
        with pytest.raises(ValueError, match=r"cannot gather.*TrainerMixin"):
            trainer_of(folder, plain(False, ranks="auto")).evaluate(rows)

    skipping = trainer_of(folder, loader_options={"max_skipped": 3})
    assert skipping.evaluate(Calls(faulty, 11))["eval_rows"] == [0, 1, 4, 5, 6, 7, 8, 10]


def check_all(folder):
    with warned() as texts:
        check_training(folder)
        check_a_stream_past_its_first_epoch(folder)
        check_evaluation(folder)
    assert not [text for text in texts if "the same" in text], texts


def test_one_process(tmp_path):
    check_all(tmp_path)
