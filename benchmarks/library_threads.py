"""Samples made with OpenBLAS or OpenCV, whose threads stock's workers leave unlimited."""

import functools
import importlib.util
import os

import numpy as np
from torch.utils.data import DataLoader, Dataset

from namedloader import NamedDataLoader

from . import measure

_BATCH_SIZE = 4
_MATRIX = np.ones((200, 200))
_PICTURE = np.ones((512, 512, 3), np.uint8)


def _product():
    return _MATRIX @ _MATRIX


def _blurred():
    import cv2

    return cv2.resize(cv2.GaussianBlur(_PICTURE, (7, 7), 2), (224, 224))


class Made(Dataset):
    def __init__(self, make, batches):
        self.make, self.length = make, batches * _BATCH_SIZE

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return (self.make()[0].copy(),)


def _loader(cls, make, batches):
    return cls(Made(make, batches), _BATCH_SIZE, num_workers=measure.WORKERS)


def run(options):
    if chosen := [name for name in os.environ if name.endswith(("_NUM_THREADS", "_THREADS_NUM"))]:
        print(f"\nUnset {', '.join(chosen)} to measure what the libraries do by default.")
    makers = {"OpenBLAS": _product} | (
        {"OpenCV": _blurred} if importlib.util.find_spec("cv2") else {}
    )
    rows = []
    for name, make in makers.items():
        pair = {
            "ours": functools.partial(_loader, NamedDataLoader, make),
            "stock": functools.partial(_loader, DataLoader, make),
        }
        runs = measure.side_by_side(pair, options.rounds, options.seconds)
        cpu = [1e3 * min(run.cpu for run in runs[each]) for each in pair]
        rows.append([name, measure.ratio(runs, "ours", "stock"), *cpu])
    header = ["", "rate over stock's", "CPU ms a batch", "stock's"]
    measure.print_table("Other libraries' threads in 2 workers", header, rows)
