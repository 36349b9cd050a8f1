"""Accelerate and the Trainer on our pipeline, against themselves on stock's."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import DataLoader, IterableDataset

from namedloader import Budget, NamedDataLoader
from namedloader.integrations import TrainerMixin, upgrade
from support import Calls, run_python, torchrun


def noisy(index):
    return {"x": torch.rand(2) + index, "labels": torch.tensor([index % 3.0]), "unused": index}


class Stream(IterableDataset):
    def __iter__(self):
        return map(noisy, range(21))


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

    accelerator, sizes = Accelerator(cpu=True), [1 + i % 7 for i in range(41)]
    loader = NamedDataLoader(range(41), shuffle=True, budget=Budget("t", 12, sizes=sizes))
    seen = torch.zeros(41)
    for batch in upgrade(accelerator.prepare(loader)):
        seen += accelerator.reduce(torch.bincount(batch, minlength=41))
    assert (seen == 1).all()


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Upgraded(TrainerMixin, transformers.Trainer):
    def get_resumed_dataloader(self, *args):
        loader = super().get_resumed_dataloader(*args)
        self.resumed_on = type(loader.base_dataloader)
        return loader


def train(cls, dataset, folder, start=None):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=14,
        save_steps=3,
        learning_rate=0.01,
        dataloader_num_workers=1,
        disable_tqdm=True,
        report_to=[],
        use_cpu=True,
    )
    torch.manual_seed(0)
    trainer = cls(Line(2, 1), arguments, train_dataset=dataset)
    trainer.train(start and str(start))
    assert start is None or cls is not Upgraded or trainer.resumed_on is NamedDataLoader
    return trainer.model.weight.tolist()


def check_trainer(folder):
    for name, dataset in {"map": Calls(noisy, 21), "stream": Stream()}.items():
        start = folder / name / "checkpoint-3"
        assert train(transformers.Trainer, dataset, folder / name) == train(
            Upgraded, dataset, folder / "a"
        )
        assert train(transformers.Trainer, dataset, folder / "b", start) == train(
            Upgraded, dataset, folder / "c", start
        )


def test_one_process(tmp_path):
    check_accelerate()
    check_trainer(tmp_path)


def test_two_processes(tmp_path):
    assert run_python(*torchrun(), __file__, tmp_path).count("same as stock") == 2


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
    check_trainer(Path(sys.argv[1]))
    print("same as stock")
    torch.distributed.destroy_process_group()
