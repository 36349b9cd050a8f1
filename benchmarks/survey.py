"""`survey` beside an epoch, and its memory at ten times the samples."""

import gc
import tracemalloc

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from namedloader import NamedDataLoader, survey

from . import measure, workloads

_SAMPLES = 2000


class Clips(Dataset):
    """Ragged, with a class and a number."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        return {"audio": rng.random(rng.integers(20, 40)), "label": index % 10, "x": rng.random()}


class ClipStream(IterableDataset):
    def __init__(self, count):
        self.clips = Clips(count)

    def __iter__(self):
        return map(self.clips.__getitem__, range(len(self.clips)))


def _peak_bytes(dataset):
    gc.collect()
    tracemalloc.start()
    report = survey(dataset)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not report.findings
    return peak


def run(options):
    jpegs, rows = workloads.dataset(workloads.JPEG, "plain", 32), []
    for workers in (0, measure.WORKERS):
        loader = NamedDataLoader(jpegs, workloads.JPEG.batch_size, num_workers=workers)
        ratio, ours, epoch = measure.call_ratio(
            lambda n=workers: survey(jpegs, num_workers=n),
            lambda each=loader: sum(1 for _ in each),
            options.rounds,
            1,
        )
        rows.append([f"{workers} workers", epoch, ours, ratio])
    header = ["", "an epoch s", "survey s", "ratio (under 1.5)"]
    measure.print_table(f"Surveying {len(jpegs):,} samples of `jpeg`", header, rows)

    rows = []
    survey(Clips(100))
    for label, cls, size_bytes in (("map-style", Clips, 8), ("stream", ClipStream, 0)):
        counts = _SAMPLES, 10 * _SAMPLES
        small, large = (_peak_bytes(cls(count)) - size_bytes * count for count in counts)
        rows.append([label, small >> 10, large >> 10, large / small])
    header = ["", f"{_SAMPLES:,} samples KiB", "ten times KiB", "ratio"]
    measure.print_table("Peak memory of a survey, less the sizes for a Budget", header, rows)
