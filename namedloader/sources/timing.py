"""Notes which samples are the slowest to read, for `loader.stats()`."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

MOST_SLOW = 5
# Timing each of such quick samples would slow them down, so it stops after so many batches of them.
_QUICK_SAMPLE_SECONDS = 0.00002
_TIMED_BATCHES = 32


class Slow(NamedTuple):
    """A sample that took long to read."""

    index: object  # type: ignore[assignment]
    seconds: float


class SampleTimer:
    """The worker sends `slowest` and `call_seconds` with each batch, and then clears them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.slowest: Slow | None = None  # Of this batch, if it is among the epoch's slowest.
        self.call_seconds = 0.0  # The sum over this batch's calls, if they ran at the same time.
        self.timed_batches = _TIMED_BATCHES  # While this is above 0, each sample is timed.
        self._slow_times = [0.0] * MOST_SLOW  # A heap.

    def note(self, index: object, seconds: float) -> None:
        if seconds > self._slow_times[0]:
            heapq.heapreplace(self._slow_times, seconds)
            if self.slowest is None or seconds > self.slowest.seconds:
                self.slowest = Slow(index, seconds)

    def note_batch(self, stamps: list[float], indices: Sequence[object]) -> None:
        """:param stamps: the time before the first sample, and after each one that was timed."""
        was_timed = len(stamps) > 1
        seconds = (stamps[-1] if was_timed else perf_counter()) - stamps[0]
        if seconds > _QUICK_SAMPLE_SECONDS * len(indices):
            self.timed_batches = _TIMED_BATCHES
            if not was_timed:
                self.note(indices[0] if len(indices) == 1 else list(indices), seconds)
        elif was_timed:
            self.timed_batches -= 1
        if was_timed and seconds > self._slow_times[0]:
            times = list(map(operator.sub, stamps[1:], stamps))
            self.note(indices[times.index(longest := max(times))], longest)
