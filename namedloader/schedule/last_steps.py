"""Cuts an epoch's last batches again, so that every rank has a batch in every step.

Each function takes the batches that are left, and returns the batches of the next step alone. Those
hold the first samples, in their order. A position therefore only needs to count the samples that
have been used, and a resume on any number of ranks cuts the rest by the same rule.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

Batches = list[list[object]]
Splitter = Callable[[Batches, int], Batches]  # It also takes the number of ranks.


def evenly(size: int, batches: Batches, ranks: int) -> Batches:
    """Share the samples equally among the fewest steps in which no batch exceeds `size`."""
    samples = list(itertools.chain.from_iterable(batches))
    steps = -(-len(samples) // (size * ranks))
    return _parts(samples, steps * ranks)[:ranks]


def by_halving(batches: Batches, ranks: int) -> Batches:
    """Divide the batches with the most samples. A part of a batch stays within its budget."""
    counts, missing = [1] * len(batches), -len(batches) % ranks
    largest_first = sorted(range(len(batches)), key=lambda at: -len(batches[at]))
    while divisible := [at for at in largest_first if len(batches[at]) > counts[at]][:missing]:
        for at in divisible:
            counts[at] += 1
        missing -= len(divisible)
    return list(itertools.chain.from_iterable(map(_parts, batches, counts)))[:ranks]


def _parts(samples: list[object], count: int) -> Batches:
    """The longer parts come first. There are fewer parts than `count` if the samples are too
    few."""
    size, longer = divmod(len(samples), count)
    starts = [number * size + min(number, longer) for number in range(min(count, len(samples)) + 1)]
    return [samples[start:end] for start, end in itertools.pairwise(starts)]
