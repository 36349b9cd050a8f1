"""Corpora on disk, and ranks simulated in one process. Spawned workers import it too."""

import gzip
import itertools
import json
import random

import numpy as np
import torch

from namedloader import NamedDataLoader, Shards


def write_files(folder, lengths, first=0, suffix=".jsonl"):
    """Documents are numbered from `first`, through all the files."""
    folder.mkdir(exist_ok=True)
    numbers, paths = itertools.count(first), []
    for at, length in enumerate(lengths):
        paths.append(folder / f"part-{at:03}{suffix}")
        with (gzip.open if suffix.endswith(".gz") else open)(paths[-1], "wt") as file:
            file.writelines(json.dumps({"id": next(numbers)}) + "\n" for _ in range(length))
    return paths


def read_lines(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt") as file:
        yield from map(json.loads, file)


def tokens_of(number):
    """Each token says which document it is in, and where."""
    return number * 100 + np.arange(number * 7 % 23 + 1)


def read_documents(path):
    for record in read_lines(path):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        yield record | {"tokens": tokens_of(record["id"]), "noise": noise}


def shards(folder, lengths, first=0, read=read_lines, window=8, **options):
    return Shards(write_files(folder, lengths, first), read, window=window, **options)


def numbered(lengths, first=0, **options):
    """Shards over made-up names, which hold the numbers from `first` on."""
    bounds = list(itertools.accumulate([first, *lengths]))
    files = {f"made-up/{first}/{at:05}": range(*bounds[at : at + 2]) for at in range(len(lengths))}
    return Shards(files, files.get, **options)


def flat(batches):
    return [number for batch in batches for number in batch.flatten().tolist()]


def plain(batch):
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()
    }


def ids(batches):
    return [number for batch in batches for number in plain(batch)["id"]]


def loaders_of(dataset, count, batch_size=4, **options):
    options = {"shuffle": True, "seed": 0, "uneven": "keep"} | options
    return [NamedDataLoader(dataset, batch_size, ranks=(r, count), **options) for r in range(count)]


def run(loaders, steps=None):
    """The batches of all ranks, step by step."""
    each = [list(map(plain, itertools.islice(loader, steps))) for loader in loaders]
    return [batch for step in itertools.zip_longest(*each) for batch in step if batch is not None]


def in_any_order(batches):
    return sorted(map(repr, batches))
