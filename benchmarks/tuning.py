"""`num_workers="auto"` against the best hand-picked count."""

import statistics
import sys
import time

from . import contenders, measure, workloads

_STEP_SECONDS = 0.02
# What "auto" is given to make up its mind, whichever comes first.
_SETTLING_BATCHES, _SETTLING_SECONDS = 150, 2.0
_ENDLESS = 1_000_000


def _take(batches, step, count, seconds):
    """Batches a second. The step sleeps, as one that waits for a device does."""
    began, taken = time.perf_counter(), 0
    while taken < count and time.perf_counter() - began < seconds:
        measure.touch(next(batches))
        taken += 1
        if step:
            time.sleep(step)
    return taken / (time.perf_counter() - began)


def _settled(workload, count, step, seconds):
    """Batches a second, and the number of workers at the end."""
    loader = contenders.ours(workload, _ENDLESS, num_workers=count, seed=0)
    batches = iter(loader)
    _take(
        batches, step, _SETTLING_BATCHES if count == "auto" or not step else 12, _SETTLING_SECONDS
    )
    return _take(batches, step, _ENDLESS, seconds), loader.stats().workers


def _against_the_best(workload, step, options):
    rates, choices = {count: [] for count in ("auto", *range(measure.WORKERS + 1))}, []
    for _ in range(options.rounds):
        for count in rates:
            rate, workers = _settled(workload, count, step, options.seconds / 5)
            rates[count].append(rate)
            choices += [str(workers)] * (count == "auto")
    medians = {count: statistics.median(each) for count, each in rates.items()}
    tuned = medians.pop("auto")
    best = max(medians, key=medians.get)
    return [tuned / medians[best], ",".join(choices), best]


def run(options):
    rows = []
    for name, workload in workloads.chosen(options, workloads.ALL).items():
        print(f"measuring {name}", file=sys.stderr)
        cells = [_against_the_best(workload, step, options) for step in (0, _STEP_SECONDS)]
        rows.append([name, *cells[0], *cells[1], 0.85])
    header = ["workload", "no step", "chose", "best", "20 ms step", "chose", "best", "must reach"]
    measure.print_table("Batches a second under 'auto', over the best count's", header, rows)
