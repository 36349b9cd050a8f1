"""Notices a worker whose private memory keeps growing. Only Linux tells that."""

from __future__ import annotations

import mmap
import operator
import re
import sys
from pathlib import Path

if sys.platform == "linux":
    import resource

_ACCOUNTS = Path("/proc/self/smaps_rollup")
# Private memory raises both. Shared blocks that no other process has read yet raise only the first.
_SIZES = re.compile(rb"^(?:Private_Dirty|Pss_Anon): +(\d+) kB", re.MULTILINE)
# The largest rises do not count. Warming up is a step or two, and so is the main process's first
# write to a model that the worker has inherited.
_IGNORED_RISES = 2
_LEAST_RISE_BYTES = 1 << 20
_LEAST_GROWTH_BYTES = 8 << 20
_WARM_BATCHES = 8


class MemoryWatch:
    """Lives in a worker. Reading the accounts takes milliseconds, so it is done after ever more
    batches, and only if the process has touched new pages."""

    def __init__(self) -> None:
        self._batches, self._due = 0, 2 if _ACCOUNTS.exists() else -1
        self._touched: int | None = None
        self._first: list[int] = []
        self._peak = self._grown = 0
        self._rises: list[int] = []

    def grown_bytes(self) -> int:
        """Call once for each batch. Zero unless the memory keeps growing."""
        self._batches += 1
        if self._batches == self._due:
            touched, peak = _touched_bytes(), self._peak
            if self._touched is None:
                self._touched = touched
            elif touched - self._touched >= _LEAST_RISE_BYTES:
                self._touched = touched
                self._record(_sizes())
                if self._peak == peak and self._batches > _WARM_BATCHES:
                    self._due *= 2  # It only frees memory and takes it again.
            self._due += self._due // 2
        return self._grown

    def _record(self, sizes: list[int]) -> None:
        self._first = self._first or sizes
        growth = min(map(operator.sub, sizes, self._first), default=0)
        if growth >= self._peak + _LEAST_RISE_BYTES:
            self._rises.append(growth - self._peak)
            self._peak = growth
        steady = growth - sum(sorted(self._rises)[-_IGNORED_RISES:])
        self._grown = growth if steady >= _LEAST_GROWTH_BYTES else 0


def _touched_bytes() -> int:
    """Rises with the private memory. A copied page is a fault, and a huge page raises the peak."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt * mmap.PAGESIZE + usage.ru_maxrss * 1024


def _sizes() -> list[int]:
    try:
        return [int(size) * 1024 for size in _SIZES.findall(_ACCOUNTS.read_bytes())]
    except OSError:  # As when the dataset has used up all descriptors.
        return []
