"""Classify images from tars that are sorted by class, with a shuffle over all of the tars.

A reader that streams such tars fills a batch with one or two classes, which ruins BatchNorm.
"""

import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import random_split

from namedloader import NamedDataLoader, Records

EPOCHS = 6


def write_tars(folder):
    """Stands in for the tars that you already have: one for each digit, in WebDataset's layout."""
    pixels, labels = map(np.asarray, load_digits(return_X_y=True))
    for digit in range(10):
        with tarfile.open(folder / f"digit-{digit}.tar", "w") as tar:
            for number, row in enumerate(pixels[labels == digit]):
                image = Image.fromarray((row.reshape(8, 8) * 15).astype(np.uint8))
                image.save(png := io.BytesIO(), "PNG")
                for extension, data in (("png", png.getvalue()), ("cls", b"%d" % digit)):
                    member = tarfile.TarInfo(f"{digit}/{number:04}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def decode(sample):
    image = np.array(Image.open(io.BytesIO(sample["png"])), np.float32)
    return {"image": image[None] / 255, "label": int(sample["cls"])}


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU()


def train(images):
    training, held_out = random_split(images, [0.8, 0.2])
    loader = NamedDataLoader(
        training, 32, shuffle=True, seed=0, num_workers=2, persistent_workers=True, device="auto"
    )
    print(f"classes in the first batch: {len(loader.batch_at(0)['label'].unique())}")

    model = nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    model.to(loader.target_device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.inference_mode():
        correct = sum(
            (model(batch["image"]).argmax(1) == batch["label"]).sum().item()
            for batch in NamedDataLoader(held_out, 128, device="auto")
        )
    print(f"held-out accuracy: {correct / len(held_out):.1%}")


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_tars(Path(folder))
        train(Records(f"{folder}/digit-{{0..9}}.tar", transform=decode, cache=folder))


if __name__ == "__main__":
    main()
