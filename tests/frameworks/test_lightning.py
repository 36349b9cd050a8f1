import lightning
import pytest
import torch

from namedloader import NamedDataLoader
from sentences import OPTIONS, SENTENCES, Bag
from support import free_port, run_python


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
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=1, **quiet)
    task = Task()
    before = task.bag.embedding.weight.clone()
    trainer.fit(task, None if in_hook else task.train_dataloader())
    loader = trainer.train_dataloader
    assert (type(loader), loader.device, loader.pad) == (NamedDataLoader, "auto", OPTIONS["pad"])
    assert not torch.equal(before, task.bag.embedding.weight)
    assert len(task.bag.seen) == 16 // devices
    return sorted(task.all_gather(torch.tensor(task.bag.seen)).flatten().tolist())


@pytest.mark.parametrize("in_hook", [False, True])
def test_fit(in_hook):
    assert fit(1, in_hook) == list(range(16))


@pytest.mark.parametrize("in_hook", [False, True])
def test_fit_in_two_processes(in_hook):
    output = run_python(__file__, int(in_hook), MASTER_PORT=str(free_port()))
    assert output.count(str(list(range(16)))) == 2


if __name__ == "__main__":
    import sys

    print(fit(2, sys.argv[1] == "1"))
