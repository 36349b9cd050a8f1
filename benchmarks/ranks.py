"""Many ranks: a billion shuffled indices, and one rank's cost among 1,024."""

import itertools
import statistics
import time
import tracemalloc
from functools import partial

import numpy as np
from torch.utils.data import DataLoader, WeightedRandomSampler

from namedloader import Budget, NamedDataLoader

from . import measure

_BATCH_SIZE, _BILLION, _MANY = 32, 10**9, 1024


def _shuffled(length, ranks, **options):
    return NamedDataLoader(range(length), _BATCH_SIZE, True, seed=0, ranks=ranks, **options)


def _first_batch(make, state=None):
    loader = make()
    if state is not None:
        loader.load_state_dict(state)
    return next(iter(loader))


def _state_before_the_last_batch():
    """Any rank's state resumes all, so one step of very many ranks stands for the whole epoch."""
    loader = _shuffled(_BILLION, (0, _BILLION // _BATCH_SIZE - 1), uneven="pad")
    next(iter(loader))
    return loader.state_dict()


def _seconds_and_megabytes(function, rounds):
    """Memory is the peak of what Python and NumPy allocate, which leaves out torch's tensors."""
    _, seconds, _ = measure.call_ratio(function, float, rounds, 1)
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def _cpu_seconds_a_batch(loader, batches):
    """From the second batch on, and with the first, for which a sampler draws its whole epoch."""
    start = time.process_time()
    next(iterator := iter(loader))
    begun = time.process_time()
    count = sum(1 for _ in itertools.islice(iterator, batches - 1))
    end = time.process_time()
    return (end - begun) / count, (end - start) / (count + 1)


def _weighted(batches, ranks):
    sampler = WeightedRandomSampler([1.0] * 1000, batches * _BATCH_SIZE * ranks[1])
    return NamedDataLoader(range(1000), _BATCH_SIZE, sampler=sampler, ranks=ranks)


def _budgeted(batches, ranks):
    sizes = np.random.default_rng(0).integers(90, 110, batches * _BATCH_SIZE * ranks[1])
    budget = Budget("time", 100 * _BATCH_SIZE, sizes=sizes)
    return NamedDataLoader(range(len(sizes)), shuffle=True, budget=budget, ranks=ranks)


def _idle_share(balance, ranks=8):
    """Of the ranks' time, if a batch costs its count times the square of its padded length."""
    lengths = np.random.default_rng(0).lognormal(7, 0.7, 10_000).astype(int).clip(1, 8000)
    budget = Budget("time", 24_000, sizes=lengths, balance=balance)
    loaders = [
        NamedDataLoader(lengths, shuffle=True, budget=budget, ranks=(rank, ranks))
        for rank in range(ranks)
    ]
    costs = np.array([[len(batch) * int(batch.max()) ** 2 for batch in each] for each in loaders])
    return 1 - costs.mean(axis=0).sum() / costs.max(axis=0).sum()


def run(options):
    huge, state = partial(_shuffled, _BILLION, (0, 1)), _state_before_the_last_batch()
    stock = partial(DataLoader, range(_BILLION // 1000), _BATCH_SIZE, shuffle=True)
    assert _first_batch(huge, state).equal(huge().batch_at(len(huge()) - 1))
    cases = {
        "the first batch": partial(_first_batch, huge),
        "resuming at the last batch": partial(_first_batch, huge, state),
        "stock's first batch, of a million": partial(_first_batch, stock),
    }
    costs = {name: _seconds_and_megabytes(case, options.rounds) for name, case in cases.items()}
    rows = [[name, 1e3 * seconds, size] for name, (seconds, size) in costs.items()]
    title = "A billion shuffled indices (at most 1,000 ms and 50 MB)"
    measure.print_table(title, ["", "ms", "MB"], rows)

    rows = []
    for name, make, batches in [
        ("shuffle=True (at most 2)", partial(_shuffled, _BILLION), 4096),
        ("WeightedRandomSampler (at most 5)", partial(_weighted, 64), 60),
        ("budget= (at most 5)", partial(_budgeted, 64), 60),
    ]:
        times = [
            [_cpu_seconds_a_batch(make(ranks), batches) for ranks in ((0, 1), (517, _MANY))]
            for _ in range(options.rounds + 1)
        ][1:]
        alone, among_many = np.transpose(times, (1, 0, 2))
        medians = [1e6 * statistics.median(each[:, 0]) for each in (alone, among_many)]
        rows.append([name, *medians, *np.median(among_many / alone, axis=0)])
    title = "Microseconds of a rank's CPU time for each of its batches"
    header = ["", "1 rank", f"{_MANY:,} ranks", "ratio", "ratio with the epoch's start"]
    measure.print_table(title, header, rows)

    rows = [[f"balance={balance}", 100 * _idle_share(balance)] for balance in (1, 8)]
    measure.print_table("Eight ranks under attention's cost", ["", "% idle (under 10)"], rows)
