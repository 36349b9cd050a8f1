"""The shuffling of `ranks=`. Each statistic must lie within four deviations of `randperm`'s."""

import collections
import math
import tracemalloc

import numpy as np
import pytest
import torch

from namedloader import NamedDataLoader
from namedloader.rng.feistel import Feistel
from support import ids


def permutation(length, seed):
    return Feistel(length, seed).at(np.arange(length, dtype=np.uint64)).astype(np.int64)


@pytest.mark.parametrize("length", [1, 2, 3, 63, 64, 65, 127, 129, 8191, 8193, 100_003])
def test_every_index_once(length):
    loader = NamedDataLoader(np.arange(length), 1000, shuffle=True, ranks="auto")
    assert torch.cat(list(loader)).sort().values.tolist() == list(range(length))


def test_the_order_of_a_seed_never_changes():
    loader = NamedDataLoader(range(8), 8, shuffle=True, seed=0, ranks="auto")
    assert ids(loader) + ids(loader) == [[6, 1, 2, 0, 7, 4, 5, 3], [0, 7, 2, 3, 5, 1, 6, 4]]


def chi_square(counts):
    return float(((counts - counts.mean()) ** 2 / counts.mean()).sum())


def spread(a, b, length):
    """How unevenly the pairs fall into a grid."""
    return chi_square(np.histogram2d(a, b, min(length // 3, 16), [[0, length]] * 2)[0])


STATISTICS = {
    "position": lambda p, later: spread(np.arange(len(p)), p, len(p)),
    "neighbours": lambda p, later: spread(p[1:], p[:-1], len(p)),
    "gaps": lambda p, later: np.abs(np.diff(p)).mean(),
    "low bits": lambda p, later: (p % 2 == np.arange(len(p)) % 2).mean(),
    "next epoch": lambda p, later: spread(p, later, len(p)),
    "kept neighbours": lambda p, later: (np.abs(np.diff(np.argsort(later)[p])) == 1).sum(),
}


@pytest.mark.parametrize("length", [10, 257, 4096])
def test_as_mixed_as_randperm(length):
    ours = [permutation(length, seed) for seed in range(201)]
    theirs = [torch.randperm(length).numpy() for _ in range(201)]
    for name, statistic in STATISTICS.items():
        a, b = (np.array(list(map(statistic, orders, orders[1:]))) for orders in (ours, theirs))
        assert abs(a.mean() - b.mean()) < 4 * b.std() * math.sqrt(2 / 200), name
        assert 0.7 < a.std() / b.std() < 1.4, name


def test_each_order_of_four_is_as_likely():
    counts = collections.Counter(tuple(permutation(4, seed)) for seed in range(480))
    assert len(counts) == 24
    assert chi_square(np.array(list(counts.values()))) < 23 + 4 * math.sqrt(2 * 23)


def test_a_billion_indices_take_no_memory():
    def make(rank, count):
        # One step of so many ranks goes to the epoch's end. Splitting would list that whole step.
        return NamedDataLoader(range(10**9), 32, shuffle=True, ranks=(rank, count), uneven="pad")

    batches = 10**9 // 32
    tracemalloc.start()
    first, last = make(0, batches - 1), make(0, 1)
    next(iter(first))
    last.load_state_dict(first.state_dict())
    rest = ids(last)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rest == [make(0, 1).batch_at(batches - 1).tolist()]
    assert peak < 5_000_000
