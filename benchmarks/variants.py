"""Other ways to use the loader, none of which may be slow."""

import random
import statistics
import time
from functools import partial

import torch
from torch.utils.data import default_collate

from namedloader import named_collate

from . import measure, workloads
from .contenders import ours, stock

HAS_NATIVE_NAMES = hasattr(torch.Tensor, "refine_names")


def _own_collate(samples):
    return {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}


def _cloned(batch):
    return {key: value.clone() for key, value in batch.items()}


def _collated_and_cloned(samples):
    return _cloned(named_collate(samples))


def _changing(make, workload, batches):
    size, sizes = workload.batch_size, random.Random(0)
    sampler = [list(range(sizes.randint(1, 2 * size))) for _ in range(batches)]
    return make(workload, batches, batch_size=1, batch_sampler=sampler)


_plain, _native = partial(ours, carrier="plain"), partial(ours, carrier="native")
# What is measured, what it is measured against, and the least ratio that is wanted.
COMPARISONS = {
    "no workers / stock": (partial(_plain, num_workers=0), partial(stock, num_workers=0), 0.95),
    "named_collate in stock / stock": (partial(stock, collate_fn=named_collate), stock, 0.95),
    "plain / NamedTensor": (_plain, ours, 0.9),
    "native / NamedTensor": (_native, ours, 0.9),
    "default_collate as collate_fn / stock": (
        partial(_plain, collate_fn=default_collate),
        stock,
        3,
    ),
    "own collate_fn / stock with it": (
        partial(_plain, collate_fn=_own_collate),
        partial(stock, collate_fn=_own_collate),
        3,
    ),
    "batch_transform / the same in collate_fn": (
        partial(_plain, batch_transform=_cloned),
        partial(_plain, collate_fn=_collated_and_cloned),
        0.95,
    ),
    "changing sizes / stock": (partial(_changing, ours), partial(_changing, stock), 3),
}


def _first_batch_seconds(loader):
    start = time.perf_counter()
    iterator = iter(loader)
    measure.touch(next(iterator))
    return time.perf_counter() - start


def run(options):
    chosen = workloads.chosen(options, workloads.TRANSPORT)
    rows = []
    for label, (ours_, theirs, least) in COMPARISONS.items():
        if ours_ is _native and not HAS_NATIVE_NAMES:
            continue
        ratios = []
        for workload in chosen.values():
            pair = {"ours": partial(ours_, workload), "theirs": partial(theirs, workload)}
            runs = measure.side_by_side(pair, options.rounds, options.seconds)
            ratios.append(measure.ratio(runs, "ours", "theirs"))
        rows.append([label, *ratios, f">= {least}"])
    waits = []
    for workload in chosen.values():
        a, b = ours(workload, 8), stock(workload, 8)
        rounds = range(3 * options.rounds)
        waits.append(
            statistics.median(_first_batch_seconds(a) / _first_batch_seconds(b) for _ in rounds)
        )
    rows.append(["time to first batch / stock", *waits, "<= 1.2"])
    measure.print_table("Ratios of batches a second", ["", *chosen, "target"], rows)

    grown = {
        "base": workloads.features(20),
        "10 times the batch size": workloads.features(20, 640),
        "10 times the fields": workloads.features(200),
    }
    makers = {name: partial(ours, workload) for name, workload in grown.items()}
    runs = measure.side_by_side(makers, options.rounds, options.seconds)
    rows = [[name, measure.ratio(runs, "base", name)] for name in list(grown)[1:]]
    measure.print_table("Time for each batch of `fields`", ["", "over the base (linear: 10)"], rows)
