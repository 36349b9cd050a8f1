"""Notices workers that each read the whole of a stream. Each takes a fingerprint of its first
samples, and the main process compares those."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence

import torch

from .._torch_private import has_asked_for_worker
from ..tensor.arrays import ADDRESS_SPACE
from ..tensor.containers import leaves
from ..tensor.pickling import detached_data

COMPARED_SAMPLES = 32


class StreamWatch:
    """Takes one worker's fingerprint."""

    def __init__(self) -> None:
        self._seen: list[int | None] = []
        self.is_done = False

    def after(self, samples: Sequence[object], has_ended: bool) -> int | None:
        """Return the fingerprint once it is complete, if an equal one would prove a fault."""
        self._seen += map(fingerprint_of, samples[: COMPARED_SAMPLES - len(self._seen)])
        # A stream that asks which worker it is in may well have two shares that begin alike.
        if None in self._seen or has_asked_for_worker():
            self.is_done = True
            return None
        self.is_done = has_ended or len(self._seen) == COMPARED_SAMPLES
        # Shares of a constant stream look alike, however well they are cut.
        return hash(tuple(self._seen)) if self.is_done and len(set(self._seen)) > 1 else None


def fingerprint_of(value: object) -> int | None:
    """None if it cannot be read, and so cannot be judged."""
    try:
        return _fingerprint(value)
    except Exception:
        return None


def _fingerprint(sample: object) -> int:
    total = 0
    for _, leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor):
            data = detached_data(leaf).cpu().contiguous()
            total = zlib.crc32(
                ADDRESS_SPACE[data.data_ptr() : data.data_ptr() + data.nbytes], total
            )
        else:
            total = zlib.crc32(pickle.dumps(leaf), total)
    return total
