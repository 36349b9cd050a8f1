"""Samples made in `__getitem__`, as real datasets make them, with and without workers."""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from namedloader import Check, NamedDataLoader, Pad, named

from . import measure, workloads

_ROWS, _FEATURES, _SEQUENCES = 100_000, 32, 4096


class Labelled(Dataset):
    def __init__(self, rows, length, prepare=None):
        self.rows, self.length, self.prepare = rows, length, prepare
        self.count = len(rows)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        row = self.rows[index % self.count]
        return row if self.prepare is None else self.prepare(row), index % 10


@functools.cache
def _table():
    rows = TensorDataset(torch.randn(1_000_000, _FEATURES), torch.randint(10, (1_000_000,)))
    return random_split(rows, [0.8, 0.2])[0]


@functools.cache
def _tensor():
    return torch.randn(_ROWS, _FEATURES)


@functools.cache
def _sequences(as_lists):
    lengths = np.random.default_rng(0).integers(20, 257, _SEQUENCES)
    arrays = [np.random.randint(30_000, size=length) for length in lengths]
    return [array.tolist() for array in arrays] if as_lists else arrays


def _pad_by_hand(samples):
    ids = [torch.as_tensor(sequence) for sequence, _ in samples]
    padded = pad_sequence(ids, batch_first=True)
    lengths = torch.tensor([len(sequence) for sequence, _ in samples])
    labels = torch.tensor([label for _, label in samples])
    return padded, labels, torch.arange(padded.shape[1]) < lengths[:, None]


def _name(row):
    return named(row, "feature")


class Everyday(NamedTuple):
    batch_size: int
    rows: Callable
    options: dict
    floors: tuple[float, float]  # Without workers, and with.
    prepare: Callable | None = None
    stock_collate: Callable | None = None


_NAMES = {"names": (("feature",),)}
_CHECKS = {"check": (Check(finite=True), Check(low=0, high=9))}
_PADDING = {"names": (("time",),), "pad": Pad("time", mask="mask")}
ALL = {
    "table": Everyday(256, _table, {}, (6, 5)),
    "arrays": Everyday(256, lambda: _tensor().numpy(), _NAMES, (2.5, 4)),
    "tensors": Everyday(256, _tensor, _NAMES, (0.95, 2.5)),
    "checked": Everyday(256, _tensor, _CHECKS, (0.7, 2.2)),
    "named": Everyday(256, _tensor, {}, (0.5, 2), prepare=_name),
    "padded": Everyday(32, lambda: _sequences(False), _PADDING, (1.8, 6), None, _pad_by_hand),
    "lists": Everyday(32, lambda: _sequences(True), _PADDING, (3, 5), None, _pad_by_hand),
}


def loader(workload, workers, is_ours, batches):
    options = {"batch_size": workload.batch_size, "num_workers": workers}
    length = batches * workload.batch_size
    if workload.rows is _table:
        data = _table()
        options["sampler"] = torch.utils.data.RandomSampler(data, num_samples=length)
    else:
        data = Labelled(workload.rows(), length, workload.prepare if is_ours else None)
    if is_ours:
        return NamedDataLoader(data, **options, **workload.options)
    return DataLoader(data, collate_fn=workload.stock_collate, **options)


def run(options):
    rows = []
    for name, workload in workloads.chosen(options, ALL).items():
        print(f"measuring {name}", file=sys.stderr)
        row = [name]
        for workers, floor in zip((0, measure.WORKERS), workload.floors, strict=True):
            pair = {
                label: functools.partial(loader, workload, workers, label == "ours")
                for label in ("ours", "stock")
            }
            runs = measure.side_by_side(pair, options.rounds, options.seconds)
            row += [measure.ratio(runs, "ours", "stock"), floor]
        rows.append(row)
    header = ["workload", "no workers", "must reach", "2 workers", "must reach"]
    measure.print_table("Everyday batches a second, over stock's", header, rows)
