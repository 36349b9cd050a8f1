"""The sizes of one dimension, and whether it is fixed or ragged."""

from __future__ import annotations

import numpy as np

from ..tensor.arrays import Array
from .tally import Tally, is_rare

# Further sizes are counted together, as OTHER.
_MOST_SIZES = 64
OTHER = -1
# So many other sizes may be faults, and so many if they are very rare.
_FEW_SIZES, _SEVERAL_SIZES = 2, 8


class Dimension:
    """:param length: of a map-style dataset, whose every size is kept if they differ."""

    def __init__(self, first: int, length: int | None) -> None:
        self.least = self.most = self._first = first
        self.tally = Tally[int](self._odd)
        self._length = length
        self._each: Array | None = None

    def add(self, size: int, index: object) -> None:
        groups = self.tally.groups
        self.tally.add(size if len(groups) < _MOST_SIZES or size in groups else OTHER, index)
        if size != self._first:
            self.least, self.most = min(self.least, size), max(self.most, size)
            if self._length is not None and isinstance(index, int):
                if self._each is None:
                    self._each = np.full(self._length, self._first)
                self._each[index] = size

    def each(self) -> Array:
        """A sample that has no such dimension gets the size of the first that has."""
        return np.broadcast_to(self._first, self._length or 0) if self._each is None else self._each

    def fixed_size(self, empties: int = 0) -> int | None:
        """The size of all samples but a rare few, or None if the dimension is ragged."""
        counts = self.tally.counts()
        if empties:
            counts[0] = counts.get(0, 0) + empties
        total, usual = sum(counts.values()), max(counts, key=counts.__getitem__)
        others = total - counts.pop(usual)
        if usual in (0, OTHER) or not is_rare(others, total):
            return None
        # Two kinds of ragged dimension also have one size in most samples: a count of objects,
        # and a length that was truncated.
        if counts.get(usual - 1, 0) + counts.get(usual + 1, 0) > max(2, total / 50):
            return None
        is_varied = len(counts) > (_FEW_SIZES if others > total / 200 else _SEVERAL_SIZES)
        is_at_an_end = usual <= 2 or usual == self.most
        return None if is_varied and is_at_an_end else usual

    def is_varied(self) -> bool:
        """Whether another dimension could not agree with this one by chance."""
        counts = self.tally.counts()
        return max(counts[size] * (size != OTHER) for size in counts) <= 0.8 * sum(counts.values())

    def _odd(self) -> set[int]:
        usual = self.fixed_size()
        return set() if usual is None else set(self.tally.groups) - {usual}
