"""Many ranks: a billion shuffled indices, and one rank's cost among 1,024."""

import itertools
import statistics
import time
import tracemalloc
from functools import partial

from torch.utils.data import DataLoader, WeightedRandomSampler

from namedloader import NamedDataLoader

from . import measure

_BATCH_SIZE, _BILLION, _MANY = 32, 10**9, 1024


def _shuffled(length, ranks):
    return NamedDataLoader(range(length), _BATCH_SIZE, shuffle=True, seed=0, ranks=ranks)


def _first_batch(make, state=None):
    loader = make()
    if state is not None:
        loader.load_state_dict(state)
    return next(iter(loader))


def _state_before_the_last_batch():
    """Any rank's state resumes all, so one step of very many ranks stands for the whole epoch."""
    loader = _shuffled(_BILLION, (0, _BILLION // _BATCH_SIZE - 1))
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
    start = time.process_time()
    count = sum(1 for _ in itertools.islice(loader, batches))
    return (time.process_time() - start) / count


def _weighted(batches, ranks):
    sampler = WeightedRandomSampler([1.0] * 1000, batches * _BATCH_SIZE * ranks[1])
    return NamedDataLoader(range(1000), _BATCH_SIZE, sampler=sampler, ranks=ranks)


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
        ("a sampler, which every rank runs whole", partial(_weighted, 32), 32),
    ]:
        pairs = [
            [_cpu_seconds_a_batch(make(ranks), batches) for ranks in ((0, 1), (517, _MANY))]
            for _ in range(options.rounds + 1)
        ][1:]
        medians = [1e6 * statistics.median(column) for column in zip(*pairs, strict=True)]
        rows.append([name, *medians, statistics.median(many / one for one, many in pairs)])
    title = "Microseconds of a rank's CPU time for each of its batches"
    measure.print_table(title, ["", "1 rank", f"{_MANY:,} ranks", "ratio"], rows)
