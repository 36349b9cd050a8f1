"""Lightning and Accelerate each build a loader again. No option may be lost on the way."""

import inspect

import lightning
import pytest
import torch
from accelerate import Accelerator

from namedloader import Budget, NamedDataLoader, Pack, unnamed
from namedloader.integrations import prepare, skip_first_batches
from namedloader.plan.loader_options import Options
from support import Calls

SIZES = [1 + i % 4 for i in range(11)]


def sample(index):
    return {"x": torch.full((SIZES[index],), float(index))}


def doubled(batch):
    return batch | {"x": batch["x"] * 2}


# For each option, arguments that use it.
USES = {
    "seed": {"seed": 3},
    "max_skipped": {"max_skipped": 2},
    "worker_method": {"worker_method": "thread", "num_workers": 1},
    "budget": {"budget": Budget("t", 8, sizes=SIZES), "batch_size": 1},
    "ranks": {"ranks": (1, 2)},
    "uneven": {"ranks": (1, 2), "batch_size": 1, "uneven": "drop"},
    "index": {"index": "id"},
    "batch_transform": {"batch_transform": doubled},
    "concurrent_reads": {"concurrent_reads": 2},
    "pack": {"pack": Pack("t", 4), "pad": None},
    "lanes": {"pack": Pack("t", 4), "pad": None, "lanes": 2},
    "device": {"device": "cpu"},
    "num_workers": {"num_workers": "auto", "seed": 3},
}


class Forwarding(NamedDataLoader):
    """Lightning finds none of our options among these parameters."""

    def __init__(self, dataset, **options):
        super().__init__(dataset, **options)


class Predictor(lightning.LightningModule):
    def predict_step(self, batch):
        return batch


def loader_with(name, cls=NamedDataLoader):
    options = {"batch_size": 2, "names": {"x": ("t",)}, "pad": "t"} | USES[name]
    return cls(Calls(sample, len(SIZES)), **options)


def values(batches):
    return [{key: unnamed(field).tolist() for key, field in batch.items()} for batch in batches]


def test_every_option_is_tried():
    parameters = inspect.signature(NamedDataLoader.__init__).parameters
    assert {name for name in Options._fields if name in parameters} <= set(USES)


@pytest.mark.parametrize("cls", [NamedDataLoader, Forwarding])
@pytest.mark.parametrize("name", USES)
def test_lightning_keeps_it(name, cls):
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    found = trainer.predict(Predictor(), loader := loader_with(name, cls))
    assert trainer.predict_dataloaders is not loader
    assert trainer.predict_dataloaders._loader_options == loader._loader_options
    assert trainer.predict_dataloaders.stats().is_tuned == (name == "num_workers")
    assert values(found) == values(loader_with(name))


@pytest.mark.parametrize("name", USES)
def test_our_prepare_and_skipping_keep_it(name):
    loader = prepare(Accelerator(cpu=True), original := loader_with(name))
    assert values(loader) == values(loader_with(name))
    rest = skip_first_batches(loader, 1)
    assert values(rest) == values(loader_with(name))[1:]
    assert rest.stats().is_tuned == (name == "num_workers")
    # A budget may be in the batch sampler alone.
    assert name == "budget" or rest._loader_options[:-1] == original._loader_options[:-1]


@pytest.mark.parametrize("name", USES)
def test_accelerate_keeps_it_or_refuses(name):
    accelerator, loader = Accelerator(cpu=True), loader_with(name)
    if name in ("budget", "batch_transform"):
        assert values(accelerator.prepare(loader)) == values(loader)
    else:
        with pytest.raises(ValueError, match=rf"{name}=.*integrations\.prepare"):
            accelerator.prepare(loader)
