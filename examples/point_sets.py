"""Classify the digits as sets of inked pixels. The sets differ in size, and `pad=` batches them."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, random_split

from namedloader import NamedDataLoader, Pad

EPOCHS = 30
NAMES = {"points": ("point", "feature")}
PAD = Pad("point", mask="mask")


class PointSets(Dataset):
    def __init__(self):
        pixels, labels = load_digits(return_X_y=True)
        self.samples = []
        for image, label in zip(torch.tensor(pixels).float().view(-1, 8, 8), labels, strict=True):
            points = torch.column_stack([image.nonzero() / 3.5 - 1, image[image > 0] / 8 - 1])
            self.samples.append({"points": points, "label": label})

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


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
    training, held_out = random_split(PointSets(), [0.8, 0.2])
    loader = NamedDataLoader(
        training, 32, shuffle=True, num_workers=2, persistent_workers=True, names=NAMES, pad=PAD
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
            for batch in NamedDataLoader(held_out, 32, names=NAMES, pad=PAD)
        )
    print(f"held-out accuracy: {correct / len(held_out):.1%}")


if __name__ == "__main__":
    main()
