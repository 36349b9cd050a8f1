"""What a training run meets: the time in `next()`, slow samples, statistics, state and budgets."""

import contextlib
import importlib.util
import statistics
import time
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from namedloader import Budget, NamedDataLoader, integrations

from . import measure, workloads
from .contenders import ours, stock

_STEP_SECONDS = 0.02


def _seconds_in_next(loader):
    """The mean, in a loop so slow that the workers are always ahead."""
    batches, waits = iter(loader), []
    for _ in range(len(loader) - 8):
        end = time.perf_counter() + _STEP_SECONDS
        while (start := time.perf_counter()) < end:
            pass
        batch = next(batches)
        waits.append(time.perf_counter() - start)
        measure.touch(batch)
    return statistics.mean(waits[8:])


class Uneven(Dataset):
    """One sample in fifty takes 20 times as long as the others."""

    def __init__(self, batches):
        self.is_slow = np.random.default_rng(0).random(4 * batches) < 1 / 50

    def __len__(self):
        return len(self.is_slow)

    def __getitem__(self, index):
        time.sleep(0.002 * (20 if self.is_slow[index] else 1))
        return {"index": index}


def _uneven(cls, batches, **options):
    return cls(Uneven(batches), 4, num_workers=measure.WORKERS, **options)


def _prepared(upgrades, batches):
    from accelerate import Accelerator

    loader = Accelerator(cpu=True).prepare(stock(workloads.ALL["fields"], batches))
    return integrations.upgrade(loader) if upgrades else loader


def _cost_of_statistics(rounds):
    """Without workers, where nothing hides it, against a loader whose clock and sums do nothing."""
    loader = ours(workloads.ALL["tokens"], 100, num_workers=0)

    def epoch(keeps_statistics):
        with contextlib.ExitStack() as stack:
            if not keeps_statistics:
                stack.enter_context(mock.patch("namedloader.sources.rows.perf_counter", float))
                stack.enter_context(mock.patch("namedloader.run.iterator.add_delivery", slice))
            start = time.perf_counter()
            for _ in loader:
                pass
            return (time.perf_counter() - start) / len(loader)

    return statistics.median(epoch(True) - epoch(False) for _ in range(30 * rounds))


def _ratio(ours_, theirs, options):
    runs = measure.side_by_side({"a": ours_, "b": theirs}, options.rounds, options.seconds)
    return measure.ratio(runs, "a", "b")


def run(options):
    rows = []
    for name in ("tokens", "fields"):
        workload = workloads.ALL[name]
        pairs = [
            [1e3 * _seconds_in_next(make(workload, 56)) for make in (ours, stock)]
            for _ in range(options.rounds)
        ]
        rows.append([name, *map(statistics.median, zip(*pairs, strict=True))])
    title = "Milliseconds in next() when the workers are ahead"
    measure.print_table(title, ["workload", "namedloader", "stock"], rows)

    seeded, plain = partial(_uneven, NamedDataLoader, seed=0), partial(_uneven, DataLoader)
    rows = [["seed=, one sample in fifty 20 times slower", _ratio(seeded, plain, options)]]
    if importlib.util.find_spec("accelerate"):
        ratio = _ratio(partial(_prepared, True), partial(_prepared, False), options)
        rows.append(["`fields` through Accelerate (at least 5)", ratio])
    measure.print_table("Batches a second, over stock's", ["", "ratio"], rows)

    tokens = partial(ours, workloads.ALL["tokens"])
    runs = measure.side_by_side({"ours": tokens}, options.rounds, options.seconds)["ours"]
    share = _cost_of_statistics(options.rounds) / statistics.median(run.cpu for run in runs)
    loader = NamedDataLoader(range(10**6), 32, shuffle=True)
    next(iter(loader))
    _, state_seconds, _ = measure.call_ratio(loader.state_dict, float, options.rounds, 100)
    sizes = torch.empty(10**7).log_normal_(5, 0.8).clamp(1, 4096).long()
    start = time.perf_counter()
    budget = Budget("time", 16_384, sizes=sizes)
    next(iter(NamedDataLoader(range(len(sizes)), shuffle=True, budget=budget)))
    rows = [
        ["statistics, % of the CPU time of `tokens` (at most 2)", 100 * share],
        ["state_dict(), microseconds", 1e6 * state_seconds],
        ["planning a budget for ten million sizes, seconds", time.perf_counter() - start],
    ]
    measure.print_table("Costs", ["", ""], rows)
