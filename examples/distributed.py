"""DistributedDataParallel with named batches.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from namedloader import NamedDataLoader

EPOCHS = 3


def samples():
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)
    # DistributedSampler repeats samples unless the ranks divide them evenly.
    count = len(images) - len(images) % distributed.get_world_size()
    return [{"image": images[i], "label": digits.target[i], "id": i} for i in range(count)]


def train(loader, device):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model = DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        seen = torch.zeros(len(loader.dataset), device=device)
        for batch in loader:
            image, label, ids = (batch[key].to(device) for key in ("image", "label", "id"))
            loss = nn.functional.cross_entropy(model(image), label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += torch.bincount(ids, minlength=len(seen))
        distributed.all_reduce(seen)
        report(f"epoch {epoch}: loss {loss:.3f}, each sample once: {bool((seen == 1).all())}")
    return nn.utils.parameters_to_vector(model.parameters())


def report(text):
    if distributed.get_rank() == 0:
        print(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compare", action="store_true", help="also train with a stock loader")
    compare = parser.parse_args().compare
    distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    data = samples()
    options = {"batch_size": 32, "sampler": DistributedSampler(data), "num_workers": 2}
    loader = NamedDataLoader(data, names={"image": ("height", "width")}, device="auto", **options)
    report(f"names: {next(iter(loader))['image'].names}")
    weights = train(loader, loader.target_device)
    if compare:
        plain = train(DataLoader(data, **options), loader.target_device)
        report(f"same weights as with plain tensors: {torch.equal(weights, plain)}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
