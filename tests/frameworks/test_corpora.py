"""Shards, Mix and Pack under each framework. test_two_ranks.py runs these in two processes."""

import itertools
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
from accelerate.utils import gather_object
from test_accelerate_ranks import accelerator_with
from test_lightning_ranks import trainer_of as lightning_trainer
from test_trainer_options import trainer_of
from torch.utils.data import DataLoader

from namedloader import Mix, NamedCollate, NamedDataLoader, Pack, Shards, unnamed
from namedloader.integrations import prepare, skip_first_batches, upgrade
from support import warned

FILES = [range(1, 4), range(4, 34), range(34, 45)]
NAMES = {...: ("t",)}
PACKING = {"names": NAMES, "pack": Pack("t", 6)}
SHUFFLED = {"shuffle": True, "seed": 1, "ranks": "auto"}


def document(number):
    """Each element is unlike any other, and unlike the padding."""
    elements = number * 10.0 + torch.arange(1 + number % 4)
    return {"x": elements, "labels": elements}


ELEMENTS = [x for file in FILES for number in file for x in document(number)["x"].tolist()]


def write_files(folder):
    for at, numbers in enumerate(FILES):
        (folder / f"{at}.txt").write_text(" ".join(map(str, numbers)))


def read(path):
    return (document(int(word)) for word in Path(path).read_text().split())


def datasets(folder):
    shards = Shards(folder.glob("*.txt"), read, window=4)
    rows = [document(number) for file in FILES for number in file]
    mix = Mix({"files": (shards, 0.7), "rows": (rows, 0.3)})
    return {"shards": shards, "rows": rows, "mix": mix}


def loader_of(dataset, **options):
    return NamedDataLoader(dataset, 2, **PACKING | SHUFFLED | options)


def values(batches):
    return [unnamed(batch["x"]).flatten().tolist() for batch in batches]


def epochs_of(loader, count=2):
    return [batch for _ in range(count) for batch in values(loader)]


def elements(batches):
    return sorted(x for batch in batches for x in batch if x)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen += values([batch])
        return self.weight.square()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(devices, loader, folder=None, start=None, **options):
    lightning_trainer(devices, folder, **options).fit(task := Task(), loader, ckpt_path=start)
    return task.seen


def gathered(batches):
    shares = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shares, batches)
    return [batch for share in shares for batch in share]


def check_lightning(folder, devices):
    for name, dataset in datasets(folder).items():
        # Lightning adds its sampler only to a map-style dataset.
        options = {"use_distributed_sampler": name != "rows"}
        first, whole = values(loader_of(dataset)), epochs_of(loader_of(dataset))
        assert first != values(loader_of(dataset, shuffle=False))
        assert fit(devices, loader_of(dataset), folder / name, **options) == whole, name
        steps = (2, len(first) - 1, len(first), len(first) + 1) if name == "shards" else (3,)
        for step in steps:
            start = folder / name / f"step={step}.ckpt"
            rest = fit(devices, loader_of(dataset), None, start)
            if devices > 1 and step == len(first) - 1:
                # Ranks trade no batch at a loop's first step, so the epoch may take a step more.
                second = whole[len(first) :]
                assert rest[-len(second) :] == second
                found, expected = gathered(rest[: -len(second)]), gathered(first[step:])
                assert set(elements(found)) == set(elements(expected))
            else:
                assert rest == whole[step:], (name, step)
        found = lightning_trainer(devices, **options).predict(Task(), loader_of(dataset))
        assert values(found) == first, name
    if devices > 1:
        with pytest.raises(ValueError, match="use_distributed_sampler=False"):
            fit(devices, loader_of(datasets(folder)["rows"]), use_distributed_sampler=True)


def after_two_ranks(folder):
    """The checkpoint, after two steps of two ranks, resumes in one process."""
    shards = datasets(folder)["shards"]
    before = [values(loader_of(shards, ranks=(rank, 2), uneven="keep"))[:2] for rank in range(2)]
    with warned() as texts:
        rest = fit(1, loader_of(shards), None, folder / "shards" / "step=2.ckpt", max_epochs=1)
    assert not [text for text in texts if "lacks" in text], texts
    assert elements(before[0] + before[1] + rest) == ELEMENTS


def check_accelerate(folder):
    accelerator = accelerator_with()
    for name, dataset in datasets(folder).items():
        loader, later = (prepare(accelerator, loader_of(dataset)) for _ in range(2))
        plain = loader_of(dataset)
        epochs = [values(plain) for _ in range(3)]
        gathered = values(accelerator.gather_for_metrics(batch) for batch in loader)
        assert name == "mix" or elements(gathered) == ELEMENTS
        assert values(loader) == epochs[1]
        assert values(itertools.islice(loader, 2)) == epochs[2][:2]
        later.load_state_dict(gather_object([loader.state_dict()]))
        assert values(later) == epochs[2][2:]
        rest = skip_first_batches(loader, 3)
        rest.set_epoch(1)
        assert values(rest) == epochs[1][3:]

    shards, padded = datasets(folder)["shards"], NamedCollate(names=NAMES, pad="t")
    shuffled = NamedDataLoader(shards, 2, shuffle=True, collate_fn=padded)
    for call in (accelerator.prepare, accelerate.skip_first_batches):
        with pytest.raises(ValueError, match="lose its shuffle="):
            call(shuffled)
    for dispatches, options in ((True, {"collate_fn": padded}), (False, PACKING)):
        stock = accelerator_with(dispatch_batches=dispatches).prepare(DataLoader(shards, 2))
        if accelerator.num_processes == 1:
            assert elements(values(upgrade(stock, shuffle=True, **options))) == ELEMENTS
        else:
            with pytest.raises(ValueError, match="cannot divide these batches"):
                upgrade(stock, **options)


def check_trainer(folder):
    def trainer_with(dataset, options, steps=1, accumulates=1, **attributes):
        trainer = trainer_of(folder / "trainer", dataset=dataset, steps=steps, **attributes)
        trainer.loader_options = options
        trainer._train_batch_size = trainer.args.per_device_train_batch_size = 2
        trainer.args.gradient_accumulation_steps = accumulates
        return trainer

    def trained(*args, start=None, **attributes):
        trainer = trainer_with(*args, **attributes)
        trainer.train(str(folder / "trainer" / f"checkpoint-{start}") if start else None)
        return trainer.model.seen

    found, options = datasets(folder), PACKING | {"seed": 1, "shuffle": True}
    assert trained(found["mix"], options, 3) == values(loader_of(found["mix"]))[:3]

    # The Trainer's own sampler shuffles the rows, and the names may be in its collator.
    bare, collator = {"pack": PACKING["pack"], "seed": 1}, NamedCollate(names=NAMES)
    seen = trained(found["rows"], bare, 3, data_collator=collator)
    assert seen == values(loader_of(found["rows"]))[:3]

    # Each step takes up to 4 batches, and the last of an epoch fewer.
    plain = loader_of(found["shards"])
    epochs = [values(plain) for _ in range(4)]
    steps = [each[at : at + 4] for each in epochs for at in range(0, len(each), 4)]
    first = -(-len(epochs[0]) // 4)
    for start in (0, 1, first, 2 * first + 1):
        if len(steps[start]) == 1:  # check_lightning covers a resume at an epoch's last batch.
            continue
        seen = trained(found["shards"], options, len(steps), 4, start=start)
        assert seen == [batch for step in steps[start:] for batch in step], start

    padded = NamedCollate(names=NAMES, pad="t")
    rows = trainer_with(None, {}, data_collator=padded).get_eval_dataloader(found["shards"])
    assert values(rows) == values(loader_of(found["shards"], shuffle=False, pack=None, pad="t"))
    for name in ("shards", "rows"):
        assert (
            elements([trainer_with(None, options).evaluate(found[name])["eval_rows"]]) == ELEMENTS
        )
    equal = [document(number) for number in range(4, 24, 4)]
    predictions = trainer_with(None, options).predict(equal).predictions
    assert predictions.tolist() == [each["x"].tolist() for each in equal]


def check_all(folder, devices):
    with warned() as texts:
        check_lightning(folder, devices)
        check_accelerate(folder)
        check_trainer(folder)
    for words in ("the same", "whole corpus", "lacks"):
        assert not [text for text in texts if words in text], texts


def test_one_process(tmp_path):
    write_files(tmp_path)
    check_all(tmp_path, 1)


@pytest.mark.parametrize("split", [True, False])
def test_the_trainer_counts_the_epochs_of_planned_rows(split, tmp_path):
    rows = [document(number) for file in FILES for number in file]
    pack = Pack("t", 6, split=split, sizes=[len(row["x"]) for row in rows])
    options = {"names": NAMES, "pack": pack, "shuffle": True}
    trainer = trainer_of(tmp_path, dataset=rows, steps=-1, loader_options=options)
    trainer.args.num_train_epochs, trainer.args.save_strategy = 2, "no"
    trainer.train()
    assert elements(trainer.model.seen) == sorted(ELEMENTS * 2)
    assert trainer.state.global_step == 2 * len(trainer.get_train_dataloader())


def test_each_framework_runs_and_resumes_an_indexed_mix(tmp_path):
    def rows(first, count):
        return [
            {"x": torch.tensor([first + n + 1.0]), "labels": torch.zeros(1)} for n in range(count)
        ]

    mix = Mix({"a": (rows(0, 14), 2), "b": (rows(100, 9), 1)})
    whole = epochs_of(NamedDataLoader(mix, 4, **SHUFFLED))
    assert fit(1, NamedDataLoader(mix, 4, **SHUFFLED), tmp_path) == whole
    assert fit(1, NamedDataLoader(mix, 4, **SHUFFLED), None, tmp_path / "step=3.ckpt") == whole[3:]
    prepared = prepare(accelerator_with(), NamedDataLoader(mix, 4, **SHUFFLED))
    assert values(skip_first_batches(prepared, 2)) == whole[2 : len(prepared)]
    for start, rest in [(None, whole), (str(tmp_path / "checkpoint-3"), whole[3:])]:
        trainer = trainer_of(tmp_path, dataset=mix, steps=-1, loader_options=SHUFFLED)
        trainer.args.num_train_epochs = 2
        trainer.train(start)
        assert trainer.model.seen == rest
