"""`device=` against `DataLoader(pin_memory=True)` and `.to(non_blocking=True)`, on a real GPU."""

import statistics
import time

import torch

from . import measure, workloads
from .contenders import ours, stock

_BATCHES = 200


def _rate(batches, step):
    for i, batch in enumerate(batches):
        if i == _BATCHES // 4:
            torch.accelerator.synchronize()
            start = time.perf_counter()
        step(batch)
        if i == _BATCHES:
            torch.accelerator.synchronize()
            seconds = time.perf_counter() - start
    return (_BATCHES - _BATCHES // 4 + 1) / seconds


def run(options):
    if not torch.accelerator.is_available():
        print("\nOnto the device: not run, since there is no accelerator.")
        return
    device = torch.accelerator.current_accelerator()
    weights = torch.randn(options.matrix_size, options.matrix_size, device=device)

    def read(batch):
        return [field.sum() for field in batch.values()]

    def compute(batch):
        return read(batch), weights @ weights

    def by_hand(workload):
        for batch in stock(workload, _BATCHES + 8, pin_memory=True):
            yield {key: field.to(device, non_blocking=True) for key, field in batch.items()}

    rows = []
    for name, workload in workloads.chosen(options, workloads.TRANSPORT).items():
        row = [name]
        for step in (read, compute):
            ratios = [
                _rate(ours(workload, _BATCHES + 8, device="auto"), step)
                / _rate(by_hand(workload), step)
                for _ in range(options.rounds)
            ]
            row.append(statistics.median(ratios))
        rows.append(row)
    title = f"Batches a second onto {device}, over stock's"
    measure.print_table(title, ["workload", "reading only", "with a matrix product"], rows)
