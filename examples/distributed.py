"""DistributedDataParallel with named batches. With --checkpoint, kill it and run it again.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py --checkpoint run.pt
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from namedloader import NamedDataLoader, load, save

EPOCHS, STEPS_BETWEEN_CHECKPOINTS = 3, 10


class Digits(Dataset):
    def __init__(self):
        pixels, self.labels = load_digits(return_X_y=True)
        self.images = torch.tensor(pixels, dtype=torch.float32).view(-1, 8, 8) / 16

    def __len__(self):
        # DistributedSampler repeats samples unless the ranks divide them evenly.
        return len(self.images) - len(self.images) % distributed.get_world_size()

    def __getitem__(self, index):
        return {"image": self.images[index], "label": self.labels[index], "id": index}


def write_checkpoint(path, shared, own):
    """One file holds every rank's place, so that a kill cannot leave them at different steps."""
    ranks = [None] * distributed.get_world_size()
    distributed.all_gather_object(ranks, own)
    if distributed.get_rank() == 0:
        save((shared, ranks), path)


def train(loader, device, checkpoint=None, last_step=None):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model = DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    first_epoch, step, seen = 0, 0, []
    if checkpoint and checkpoint.exists():
        (weights, moments, first_epoch, step), ranks = load(checkpoint, "cpu")
        place, seen = ranks[distributed.get_rank()]
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        loader.load_state_dict(place)
        report(f"resuming after step {step}")
    for epoch in range(first_epoch, EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            scores = model(batch["image"].to(device))
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["label"].to(device)).backward()
            optimizer.step()
            step, seen = step + 1, seen + batch["id"].tolist()
            if checkpoint and step % STEPS_BETWEEN_CHECKPOINTS == 0:
                shared = model.state_dict(), optimizer.state_dict(), epoch, step
                write_checkpoint(checkpoint, shared, (loader.state_dict(), seen))
            if step == last_step:
                return nn.utils.parameters_to_vector(model.parameters())
        counts = torch.tensor(seen, device=device).bincount(minlength=len(loader.dataset))
        distributed.all_reduce(counts)
        report(f"epoch {epoch}, each sample once: {bool((counts == 1).all())}")
        seen = []
    return nn.utils.parameters_to_vector(model.parameters())


def report(text):
    if distributed.get_rank() == 0:
        print(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    parser.add_argument("--compare", action="store_true", help="also train with a stock loader")
    options = parser.parse_args()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    data, names = Digits(), {"image": ("height", "width")}
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = NamedDataLoader(data, 32, sampler=sampler, num_workers=2, names=names, device="auto")
    report(f"names: {next(iter(loader))['image'].names}")
    weights = train(loader, loader.target_device, options.checkpoint, options.stop_after)
    if options.compare:
        plain = train(DataLoader(data, 32, sampler=sampler, num_workers=2), loader.target_device)
        report(f"same weights as an unbroken run on plain tensors: {torch.equal(weights, plain)}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
