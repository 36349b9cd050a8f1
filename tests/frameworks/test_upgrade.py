"""The Trainer on our pipeline, against itself on stock's."""

import sys
from pathlib import Path

import torch
import transformers
from noise import Stream, noisy

import snippets
from namedloader import NamedDataLoader
from namedloader.integrations import TrainerMixin, upgrade
from support import ROOT, Calls, run_python, torchrun


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Upgraded(TrainerMixin, transformers.Trainer):
    def get_resumed_dataloader(self, *args):
        loader = super().get_resumed_dataloader(*args)
        self.resumed_on = type(loader.base_dataloader)
        return loader


class Seeding(transformers.Trainer):
    def get_train_dataloader(self):
        return upgrade(super().get_train_dataloader(), seed=5)


class Seeded(TrainerMixin, Seeding):
    pass


def train(cls, dataset, folder, start=None):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=15,
        save_steps=13 if cls is Seeded else 3,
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
    # Step 13 is past the first epoch.
    rows, start = Calls(noisy, 21), folder / "d" / "checkpoint-13"
    assert train(Seeded, rows, folder / "d") == train(Seeded, rows, folder / "e", start)


def test_one_process(tmp_path):
    check_trainer(tmp_path)


def test_the_snippet_in_the_docs():
    assert run_python(snippets.__file__, ROOT / "docs" / "frameworks.rst") == "0 failures\n"


def test_two_processes(tmp_path):
    assert run_python(*torchrun(), __file__, tmp_path).count("same as stock") == 2


if __name__ == "__main__":
    check_trainer(Path(sys.argv[1]))
    print("same as stock")
    torch.distributed.destroy_process_group()
