"""Wrote the files beside it, on torch 2.12.1. Every release must load them as they are."""

from pathlib import Path

import torch

import namedloader
from namedloader import named


def contents():
    tagged = named(torch.arange(6.0).view(2, 3), "row", None)
    tagged.features = "edges"
    plain = torch.ones(2)
    plain.unit = {"scale": 2}
    return {
        "named": tagged,
        "plain": plain,
        "uint16": named(torch.tensor([1, 60000], dtype=torch.uint16), "x"),
        "parameter": torch.nn.Parameter(named(torch.ones(1), "f")),
        "native": [torch.tensor([[1, 2]], names=("a", "b"))],
    }


if __name__ == "__main__":
    folder = Path(__file__).parent
    with open(folder / "format_1.pt", "xb") as file:
        namedloader.save(contents(), file)
    with open(folder / "format_1.pickle", "xb") as file:
        file.write(namedloader.dumps(contents()))
    with open(folder / "format_1_torch_save.pt", "xb") as file:
        torch.save(contents()["named"], file)
