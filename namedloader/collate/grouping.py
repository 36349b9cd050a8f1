"""Cuts samples into batches by their padded sizes, which are all within the total."""

from __future__ import annotations

import bisect
import zlib
from typing import NamedTuple

import numpy as np

from ..tensor.arrays import Array


class Limits(NamedTuple):
    """What one batch may hold."""

    total: float
    samples: int


class Groups(NamedTuple):
    """Batch k holds the positions `order[bounds[k] : bounds[k + 1]]`."""

    order: Array
    bounds: Array

    @property
    def batches(self) -> int:
        return len(self.bounds) - 1

    def selected(self, numbers: list[int]) -> Groups:
        """Return these batches, in this order."""
        starts, counts = self.bounds[numbers], np.diff(self.bounds)[numbers]
        bounds = np.concatenate([[0], counts.cumsum()])
        shifts = (starts - bounds[:-1]).repeat(counts)
        return Groups(self.order[np.arange(bounds[-1]) + shifts], bounds)

    def split_to(self, batches: int) -> Groups:
        """Halve the fullest, until there are that many or every sample is alone."""
        bounds = self.bounds
        for _ in range(min(batches, len(self.order)) - self.batches):
            fullest = int(np.diff(bounds).argmax())
            bounds = np.insert(bounds, fullest + 1, (bounds[fullest] + bounds[fullest + 1]) // 2)
        return Groups(self.order, bounds)


def largest_first(sizes: Array) -> Array:
    if sizes.dtype.kind == "f":
        return np.argsort(-sizes, kind="stable")
    spare = sizes.max(initial=0) - sizes
    # NumPy sorts narrow integers by their digits, several times as fast.
    return np.argsort(spare.astype(np.min_scalar_type(spare.max(initial=0))), kind="stable")


def by_sum(sizes: Array, order: Array, limits: Limits) -> Groups:
    sums = np.concatenate([[0], sizes[order].cumsum()]).data
    bounds, start = [0], 0
    while start < len(order):
        end = bisect.bisect_right(sums, sums[start] + limits.total, start) - 1
        # Rounding in a long sum of floats must not leave a batch empty.
        start = min(max(end, start + 1), start + limits.samples)
        bounds.append(start)
    return Groups(order, np.array(bounds))


def by_longest(sizes: Array, order: Array, limits: Limits) -> Groups:
    """The order is largest first, or nearly so."""
    rooms = rooms_for(sizes[order], limits)
    is_sorted = (rooms[:-1] <= rooms[1:]).all()
    bounds, start, listed = [0], 0, rooms.data
    while start < len(order):
        count = min(listed[start], len(order) - start)
        if not is_sorted:
            least = np.minimum.accumulate(rooms[start : start + count])
            count = int(np.count_nonzero(least > np.arange(count)))
        start += count
        bounds.append(start)
    return Groups(order, np.array(bounds))


def rooms_for(costs: Array, limits: Limits) -> Array:
    """How many samples of each cost one batch holds."""
    least = limits.total / 2**53 if costs.dtype.kind == "f" else 1
    rooms: Array = np.clip(limits.total // np.maximum(costs, least), 1, limits.samples)
    return rooms.astype(np.int64, copy=False)


def shuffled(count: int, by: Array, salt: int = 0) -> list[int]:
    """An order that follows from `by`, so that a resumed run and every rank find the same one."""
    order: list[int] = np.random.RandomState(crc_of(by, salt)).permutation(count).tolist()
    return order


def crc_of(array: Array, salt: int = 0) -> int:
    return zlib.crc32(array.ravel().data, salt)
