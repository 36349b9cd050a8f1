"""A worker's private memory over an epoch of two million small dicts."""

import time

import psutil
from torch.utils.data import Dataset

from namedloader import NamedDataLoader, SharedList

from . import measure

_RECORDS, _BATCH_SIZE = 2_000_000, 1000


class Labels(Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return record["label"] + len(record["path"])


def _private_bytes(workers):
    return max(psutil.Process(worker.pid).memory_full_info().uss for worker in workers)


def _measured(records, method):
    """A worker's bytes after one batch and after all, the seconds, and what stats() says."""
    options = {"multiprocessing_context": method, "persistent_workers": True}
    loader = NamedDataLoader(Labels(records), _BATCH_SIZE, num_workers=measure.WORKERS, **options)
    batches = iter(loader)
    for _ in range(measure.WORKERS):
        next(batches)
    first, began = _private_bytes(batches._workers), time.perf_counter()
    for _ in batches:
        pass
    seconds = time.perf_counter() - began
    return first, _private_bytes(batches._workers), seconds, bool(loader.stats().growing)


def run(options):
    rows, growth = [], {}
    for cls in (SharedList, list):
        records = cls({"path": f"train/{i:08}.jpg", "label": i % 1000} for i in range(_RECORDS))
        for method in ("fork", "spawn"):
            first, last, seconds, is_reported = _measured(records, method)
            growth[cls, method] = last - first
            label = f"{cls.__name__}, {method}"
            rows.append([label, first / 1e6, (last - first) / 1e6, seconds, is_reported])
    header = ["", "MB at the start", "MB of growth", "seconds", "stats() reports it"]
    measure.print_table("A worker's private memory", header, rows)
    share = growth[SharedList, "fork"] / growth[list, "fork"]
    print(f"SharedList's growth over a list's: {share:.3f} (at most 0.05)")
