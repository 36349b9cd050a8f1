"""The method: alternate the contenders, and take the median of the rounds' ratios."""

import contextlib
import mmap
import statistics
import time
from typing import NamedTuple

import psutil
import torch

WORKERS = 2
_PILOT_BATCHES = 24


class Run(NamedTuple):
    rate: float  # Batches a second.
    cpu: float  # Seconds for each batch, in all processes.


def touch(batch):
    """Read one element from every page."""
    for value in batch.values() if isinstance(batch, dict) else batch:
        array = value.numpy() if torch.is_tensor(value) else value
        array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize].copy()


def _cpu_seconds():
    me, total = psutil.Process(), 0.0
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def timed(loader, batches):
    """Skips the first quarter, and stops before shutdown. `loader` must have a batch to spare."""
    iterator = iter(loader)
    for _ in range(batches // 4):
        touch(next(iterator))
    count = batches - batches // 4
    cpu, start = _cpu_seconds(), time.perf_counter()
    for _ in range(count):
        batch = next(iterator)
        touch(batch)
    seconds = time.perf_counter() - start
    cpu = _cpu_seconds() - cpu
    for _ in iterator:  # Some peers stop their workers only at the end.
        pass
    return Run(count / seconds, cpu / count)


def side_by_side(contenders, rounds, seconds):
    """Each contender's runs. A contender takes a number of batches, and returns a loader."""
    spare = 4 * WORKERS
    counts = {}
    for name, make in contenders.items():
        count = _PILOT_BATCHES
        for share in (0.2, 1):  # The first few batches are too cold to plan a whole run by.
            rate = timed(make(count + spare), count).rate
            count = max(int(rate * seconds * share), _PILOT_BATCHES)
        counts[name] = count
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, make in contenders.items():
            runs[name].append(timed(make(counts[name] + spare), counts[name]))
    return runs


def ratio(runs, name, baseline):
    pairs = zip(runs[name], runs[baseline], strict=True)
    return statistics.median(ours.rate / theirs.rate for ours, theirs in pairs)


def system_bytes(*kinds):
    """From Linux's own accounts, which count memory that no process has mapped at the moment."""
    with open("/proc/meminfo") as file:
        sizes = dict(line.split()[:2] for line in file)
    return sum(int(sizes[f"{kind}:"]) for kind in kinds) * 1024


def peak_memory(make):
    loader = make(2 * _PILOT_BATCHES)
    before = peak = system_bytes("AnonPages", "Shmem")
    for batch in loader:
        touch(batch)
        time.sleep(0.005)  # A training step, during which the workers fill their queues.
        peak = max(peak, system_bytes("AnonPages", "Shmem"))
    return peak - before


def call_ratio(ours, theirs, rounds, calls):
    """The median of `ours`'s time over `theirs`'s, and the median seconds for a call of each."""

    def seconds(function):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    pairs = [(seconds(ours), seconds(theirs)) for _ in range(rounds + 1)][1:]
    medians = map(statistics.median, zip(*pairs, strict=True))
    return statistics.median(a / b for a, b in pairs), *medians


def print_table(title, header, rows):
    cells = [[f"{c:.2f}" if isinstance(c, float) else str(c) for c in r] for r in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for first, *rest in cells:
        right = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        print("  ".join([first.ljust(widths[0]), *right]), flush=True)
