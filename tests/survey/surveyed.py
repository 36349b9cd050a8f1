"""What the tests of `survey` share."""

import torch
from torch.utils import data

from namedloader import Check, NamedDataLoader


class Faulty(data.Dataset):
    """`faults` has a function for some indices, which spoils that sample."""

    def __init__(self, samples, faults):
        self.samples, self.faults = samples, faults

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        return self.faults[index](sample) if index in self.faults else sample


def broken(sample):
    raise OSError("truncated file")


def found(report):
    return {(each.index, each.kind, *each.field) for each in report.findings}


def pasted(report):
    options = eval(f"dict({report.code})", {"torch": torch, "Check": Check})
    assert options == report.options
    return options


def loaded(dataset, report):
    """The indices that the pasted options load."""
    loader = NamedDataLoader(dataset, 8, **pasted(report))
    assert sum(1 for _ in loader) > 0
    skipped = {index for index, _ in loader.stats().skipped}
    return [index for index in range(len(dataset)) if index not in skipped]
