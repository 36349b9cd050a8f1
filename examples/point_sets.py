"""Classify the digits as sets of inked pixels. The sets differ in size, and `pad=` batches them."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import random_split

from namedloader import NamedDataLoader, Pad

EPOCHS = 30
OPTIONS = {
    "batch_size": 32,
    "names": {"points": ("point", "feature")},
    "pad": Pad("point", mask="mask"),
}


def point_sets():
    digits = load_digits()
    for image, label in zip(torch.tensor(digits.images).float(), digits.target, strict=True):
        places = image.nonzero() / 3.5 - 1
        yield {"points": torch.column_stack([places, image[image > 0] / 8 - 1]), "label": label}


class SetClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.each_point = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 128), nn.ReLU())
        self.head = nn.Sequential(
            nn.LayerNorm(128), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    def forward(self, batch):
        features = self.each_point(batch["points"])
        mask = batch["mask"].align_as(features)
        pooled = (features * mask).sum("point") / mask.sum("point")
        return self.head(pooled).refine_names("batch", "digit")


def main():
    torch.manual_seed(0)
    training, held_out = random_split(list(point_sets()), [0.8, 0.2])
    loader = NamedDataLoader(
        training, shuffle=True, num_workers=2, persistent_workers=True, **OPTIONS
    )
    model = SetClassifier()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch["label"]).backward()
            optimizer.step()
            schedule.step()

    with torch.inference_mode():
        correct = sum(
            (model(batch).argmax("digit") == batch["label"]).sum().item()
            for batch in NamedDataLoader(held_out, **OPTIONS)
        )
    print(f"held-out accuracy: {correct / len(held_out):.1%}")


if __name__ == "__main__":
    main()
