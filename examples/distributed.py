"""Train on many ranks, and validate on each sample exactly once.

torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/distributed.py --checkpoints run

Kill it, and run it again on 1, 2, 4 or 8 ranks. It ends with an unbroken run's weights.
"""

import argparse
import contextlib
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from namedloader import NamedDataLoader

EPOCHS, BATCH_SIZE, BATCHES_PER_UPDATE, UPDATES_PER_CHECKPOINT = 3, 16, 8, 5


class Digits(Dataset):
    def __init__(self, rows, noise=0.0):
        pixels, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(pixels[rows], dtype=torch.float32).view(-1, 8, 8) / 16 - 0.3
        self.labels, self.noise = labels[rows], noise

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index] + self.noise * torch.randn(8, 8)
        return {"image": image, "label": self.labels[index]}


def checkpoint(folder, update, model, optimizer, loader):
    weights, momenta = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": momenta, "loader": loader, "update": update}
    save(state, checkpoint_id=folder / f"{update:06}")
    report(f"saved update {update}")


def resume(folder, model, optimizer, loader):
    """Load the latest checkpoint, if there is one, and return the number of its update."""
    complete = sorted(folder.glob("*/.metadata"))  # That file is written last.
    if not complete:
        return 0
    weights, momenta = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": momenta, "loader": loader, "update": 0}
    load(state, checkpoint_id=complete[-1].parent)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=momenta)
    return state["update"]


@torch.no_grad()
def validate(model, loader):
    seen, right = totals = torch.zeros(2, len(loader.dataset), device=loader.target_device)
    for batch in loader:
        is_real = batch["id"] >= 0
        is_right = model(batch["image"]).argmax(1) == batch["label"]
        seen[batch["id"][is_real]] += 1
        right[batch["id"][is_real & is_right]] += 1
    distributed.all_reduce(totals)
    return f"accuracy: {right.mean():.1%}, each sample once: {bool((seen == 1).all())}"


def train(loader, validation, folder):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
    model = DistributedDataParallel(layers.to(loader.target_device))
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    accumulation = max(BATCHES_PER_UPDATE // distributed.get_world_size(), 1)
    update = resume(folder, model, optimizer, loader) if folder else 0
    if update:
        report(f"resuming after update {update}, with {accumulation} batches a rank in each")
    updates_per_epoch = -(-len(loader) // accumulation)
    first_epoch, done = divmod(update, updates_per_epoch)
    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader, done * accumulation + 1):
            is_due = step % accumulation == 0 or step == len(loader)
            with contextlib.nullcontext() if is_due else model.no_sync():
                scores = model(batch["image"])
                losses = nn.functional.cross_entropy(scores, batch["label"], reduction="none")
                # Filler keeps a rank in step, and must not count.
                loss = (losses * (batch["id"] >= 0)).sum() / (BATCH_SIZE * accumulation)
                loss.backward()
            if is_due:
                optimizer.step()
                optimizer.zero_grad()
                update += 1
                is_last = update == EPOCHS * updates_per_epoch
                if folder and (update % UPDATES_PER_CHECKPOINT == 0 or is_last):
                    checkpoint(folder, update, model, optimizer, loader)
        done = 0
        report(f"epoch {epoch}, {validate(model, validation)}")


def report(text):
    if distributed.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, help="a folder that all ranks share")
    folder = parser.parse_args().checkpoints
    distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    training, held_out = Digits(slice(1450), noise=0.1), Digits(slice(1450, None))
    loader = NamedDataLoader(
        training,
        BATCH_SIZE,
        shuffle=True,
        num_workers=1,
        seed=0,
        ranks="auto",
        uneven="pad",  # Then the last batches too are the same on any number of ranks.
        index="id",
        device="auto",
    )
    validation = NamedDataLoader(held_out, 64, ranks="auto", index="id", device="auto")
    if torch.cuda.is_available():
        torch.cuda.set_device(loader.target_device)  # NCCL exchanges a checkpoint's plan there.
    train(loader, validation, folder)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
