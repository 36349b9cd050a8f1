import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from namedloader import Budget, NamedDataLoader
from sentences import OPTIONS, SENTENCES, Bag
from support import free_port, run_python

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.bag = Bag()

    def training_step(self, batch):
        return self.bag(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return NamedDataLoader(SENTENCES, 4, num_workers=1, device="auto", **OPTIONS)


def fit(devices, in_hook):
    trainer = lightning.Trainer(devices=devices, max_epochs=1, enable_checkpointing=False, **QUIET)
    task = Task()
    before = task.bag.embedding.weight.clone()
    trainer.fit(task, None if in_hook else task.train_dataloader())
    loader = trainer.train_dataloader
    assert (type(loader), loader.device, loader.pad) == (NamedDataLoader, "auto", OPTIONS["pad"])
    assert not torch.equal(before, task.bag.embedding.weight)
    assert len(task.bag.seen) == 16 // devices
    return sorted(task.all_gather(torch.tensor(task.bag.seen)).flatten().tolist())


def counts_under_a_budget(folder):
    saver = ModelCheckpoint(folder, every_n_train_steps=1)
    trainer = lightning.Trainer(devices=2, max_epochs=3, callbacks=[saver], **QUIET)
    budget = Budget("time", 6, sizes=[len(sentence["ids"]) for sentence in SENTENCES])
    loader = NamedDataLoader(SENTENCES, shuffle=True, seed=1, budget=budget, **OPTIONS)
    trainer.fit(task := Task(), loader)
    counts = torch.bincount(torch.tensor(task.bag.seen), minlength=16)
    torch.distributed.all_reduce(counts)
    return counts.tolist()


@pytest.mark.parametrize("in_hook", [False, True])
def test_fit(in_hook):
    assert fit(1, in_hook) == list(range(16))


def test_fit_in_two_processes(tmp_path):
    output = run_python(__file__, tmp_path, MASTER_PORT=str(free_port()))
    assert output.count(str(list(range(16)))) == 4
    assert output.count(str([3] * 16)) == 2


if __name__ == "__main__":
    print(fit(2, False), fit(2, True), counts_under_a_budget(sys.argv[1]))
