"""Samples that draw from the global generator."""

import torch
from torch.utils.data import IterableDataset


def noisy(index):
    return {"x": torch.rand(2) + index, "labels": torch.tensor([index % 3.0]), "unused": index}


class Stream(IterableDataset):
    def __iter__(self):
        return map(noisy, range(21))
