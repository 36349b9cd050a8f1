"""The cost of names in small operations, and in a training step."""

import torch
from torch import nn

from namedloader import named

from . import measure

_WEIGHT = nn.Parameter(torch.ones(8, 8))
SMALL = {
    "x + y": lambda x, y, dim: x + y,
    "x * 2": lambda x, y, dim: x * 2,
    "x.relu()": lambda x, y, dim: x.relu(),
    "x.sum(dim)": lambda x, y, dim: x.sum(dim),
    "x.softmax(dim)": lambda x, y, dim: x.softmax(dim),
    "x.transpose(0, dim)": lambda x, y, dim: x.transpose(0, dim),
    "x.unsqueeze(0)": lambda x, y, dim: x.unsqueeze(0),
    "x[0]": lambda x, y, dim: x[0],
    "x[:, 1:]": lambda x, y, dim: x[:, 1:],
    "x.view(8, 2, 4)": lambda x, y, dim: x.view(8, 2, 4),
    "x.reshape(8, 2, -1)": lambda x, y, dim: x.reshape(8, 2, -1),
    "x @ y": lambda x, y, dim: x @ y,
    "torch.relu(x)": lambda x, y, dim: torch.relu(x),
    "torch.add(x, y)": lambda x, y, dim: torch.add(x, y),
    "torch.cat([x, y])": lambda x, y, dim: torch.cat([x, y]),
    "F.linear(x, weight)": lambda x, y, dim: nn.functional.linear(x, _WEIGHT),
}


def _normalized(inputs, outputs, size, stride):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _normalized(inputs, outputs, 3, stride), nn.ReLU(), _normalized(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _normalized(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [_normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def run(options):
    x, y = torch.randn(2, 8, 8)
    named_x, named_y = named(x, "row", "column"), named(y, "row", "column")
    rows = []
    for label, operation in SMALL.items():
        ratio, ours, plain = measure.call_ratio(
            lambda f=operation: f(named_x, named_y, "column"),
            lambda f=operation: f(x, y, 1),
            5 * options.rounds,
            2000,
        )
        rows.append([label, plain * 1e6, ours * 1e6, ratio])
    header = ["8 x 8", "plain us", "named us", "ratio (at most 2.5)"]
    measure.print_table("Small operations", header, rows)

    model = resnet18()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    images, labels = torch.randn(4, 3, 224, 224), torch.arange(4)

    def step(images):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    named_images = named(images, "batch", "channel", "height", "width")
    ratio, ours, plain = measure.call_ratio(
        lambda: step(named_images), lambda: step(images), 8 * options.rounds, 1
    )
    header = ["", "plain ms", "named ms", "ratio (at most 1.03)"]
    row = ["ResNet-18, 4 x 3 x 224 x 224", plain * 1e3, ours * 1e3, f"{ratio:.3f}"]
    measure.print_table("A training step", header, [row])
