"""Train a small CNN on scikit-learn's bundled digits, with named batches from two workers."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, random_split
from tqdm import tqdm

from namedloader import Check, NamedDataLoader, describe, named

EPOCHS = 12


class Digits(Dataset):
    def __init__(self):
        pixels, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(pixels, dtype=torch.float32).view(-1, 8, 8) / 16
        self.labels = torch.tensor(labels).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"image": named(self.images[index], "height", "width"), "label": self.labels[index]}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
        )
        self.head = nn.Linear(64, 10)

    def forward(self, image):
        features = self.features(image.align_to("batch", "channel", "height", "width"))
        return self.head(features.amax(["height", "width"])).refine_names("batch", "digit")


def main():
    torch.manual_seed(0)
    training, held_out = random_split(Digits(), [0.8, 0.2])
    loader = NamedDataLoader(
        training,
        batch_size=32,
        shuffle=True,
        num_workers=2,
        persistent_workers=True,
        pin_memory=True,
        check={"label": Check(low=0, high=9)},
        device="auto",
    )
    print(describe(next(iter(loader))))

    model = Classifier().to(loader.target_device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, EPOCHS * len(loader))
    with tqdm(total=EPOCHS * len(loader), unit="batch") as progress:
        for _ in range(EPOCHS):
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress.update()

    model.eval()
    with torch.inference_mode():
        correct = sum(
            (model(batch["image"]).argmax("digit") == batch["label"]).sum().item()
            for batch in NamedDataLoader(held_out, batch_size=128, device="auto")
        )
    print(f"held-out accuracy: {correct / len(held_out):.1%}")


if __name__ == "__main__":
    main()
