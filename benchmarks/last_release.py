"""Each kind of source beside the last release, which is taken from the repository's history."""

import functools
import itertools
import tempfile

import torch

import namedloader

from . import corpora, everyday, measure, small_batches
from .regression import release_at

LAST_RELEASE = "c649f1a"
_ENDLESS = 10**9


def _cases(package):
    """For each case, the loader's dataset and arguments, made with this release's classes."""
    arrays = corpora.documents(5000)
    documents = [{"input_ids": each, "labels": each} for each in arrays]
    files = package.Shards([f"part-{n}" for n in range(64)], lambda _: iter(documents))
    rows = everyday.Labelled(torch.randn(1000, 32), _ENDLESS)
    # Under its other name, the last release cannot pickle a NamedTensor.
    time = {"names": {...: ("time",)}, "batch_transform": package.unnamed}
    pack = {"pack": package.Pack("time", 2048, positions="at"), "batch_size": 8, **time}
    budget = {"budget": package.Budget("time", 16384, window=256), "pad": "time", **time}

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            return itertools.cycle(documents[info.id :: info.num_workers] if info else documents)

    def endless(source):
        return package.Mix({"all": (source, 1)}, until="never")

    return {
        "two integers": (range(_ENDLESS), {"batch_size": 2}),
        "256 tensor rows": (rows, {"batch_size": 256}),
        "32 rows, ranks=": (rows, {"batch_size": 32, "shuffle": True, "ranks": (0, 8)}),
        "stream of two integers": (small_batches.Counting(), {"batch_size": 2}),
        "stream of 64 integers": (small_batches.Counting(), {"batch_size": 64}),
        "stream, budget=": (Stream(), budget),
        "stream, pack=": (Stream(), pack),
        "Mix of rows": (endless(range(10**6)), {"batch_size": 64, "shuffle": True}),
        "Mix of rows, pack=": (endless(documents), pack | {"shuffle": True}),
        "Shards, pack=": (endless(files), pack | {"shuffle": True}),
    }


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        last = release_at(LAST_RELEASE, "last", folder)
    if last is None:
        return print("\nComparing with the last release needs a clone with its whole history.")
    cases, rows = {package: _cases(package) for package in (namedloader, last)}, []
    for label in cases[last]:
        rows.append([label])
        for workers in (0, measure.WORKERS):
            calls = []
            for package, each in cases.items():
                dataset, arguments = each[label]
                loader = package.NamedDataLoader(dataset, num_workers=workers, **arguments)
                calls.append(functools.partial(next, iter(loader)))
            rows[-1].append(measure.call_ratio(*calls, 10 * options.rounds, 32)[0])
    header = ["at most 1.1", "no workers", "2 workers"]
    measure.print_table(f"A batch's time over that of release {last.__version__}", header, rows)
