"""Plans the rows of a packed epoch from the samples' sizes.

The number of rows follows from the sizes alone, so every epoch has the same length. The same sizes
must give the same rows in every release, since a stored position counts rows.
"""

from __future__ import annotations

import bisect
import functools
import zlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..tensor.arrays import Array

# A sample's index, and the start and the stop of its part along the packed dimension.
Piece = tuple[int, int, int]
Row = tuple[Piece, ...]


class RowLayout:
    """What all epochs have in common."""

    def __init__(self, sizes: Array, length: int, split: bool) -> None:
        self.length, self.split = length, split
        self.checksum = zlib.crc32(sizes.astype("<i8").tobytes())
        # A sample that is too long for a row gets no room. It is reported when it is read.
        self.sizes = sizes if split else np.where(sizes > length, 0, sizes)

    @functools.cached_property
    def count(self) -> int:
        """The number of rows."""
        return -(-int(self.sizes.sum()) // self.length) if self.split else len(self.slots[1]) - 1

    @functools.cached_property
    def slots(self) -> tuple[Array, Array]:
        """For whole samples: the size in each place of each row, and where each row's places
        begin."""
        values, counts = np.unique(self.sizes[self.sizes > 0], return_counts=True)
        rows = list(
            _filled_rows(dict(zip(values.tolist(), counts.tolist(), strict=True)), self.length)
        )
        empty = np.zeros(len(self.sizes) - counts.sum(), np.int64)  # These join the first row.
        slots = np.concatenate([empty, *(np.tile(row, times) for row, times in rows)])
        widths = np.repeat([len(row) for row, _ in rows], [times for _, times in rows])
        return slots, np.append(0, len(empty) + widths.cumsum()).astype(np.int64)


def _filled_rows(waiting: dict[int, int], length: int) -> Iterator[tuple[list[int], int]]:
    """Yield the sizes in a row, and how many such rows there are.

    :param waiting: how many samples have each size.
    """
    sizes = sorted(waiting)
    while sizes:
        row, room = list[int](), length
        while sizes and sizes[0] <= room:
            row.append(size := _next_size(sizes, room) if row else sizes[-1])
            room -= size
            waiting[size] -= 1
            if not waiting[size]:
                del sizes[bisect.bisect_left(sizes, size)]
        uses = Counter(row)
        more = min(waiting[size] // count for size, count in uses.items())
        for size, count in uses.items() if more else ():
            waiting[size] -= more * count
            if not waiting[size]:
                del sizes[bisect.bisect_left(sizes, size)]
        yield row, 1 + more


def _next_size(sizes: list[int], room: int) -> int:
    """Return the largest size that leaves room which the other sizes could still fill exactly."""
    later = -(-room // sizes[-1]) - 1  # The fewest samples that must follow this one.
    limit = room - later * sizes[0]
    return sizes[bisect.bisect_right(sizes, limit if limit >= sizes[0] else room) - 1]


class SplitRows:
    """The samples lie end to end in the given order, and are cut at the end of each row."""

    def __init__(self, layout: RowLayout, order: Array) -> None:
        self._length, self._last, self._order = layout.length, layout.count - 1, order
        self._starts = np.append(0, layout.sizes[order].cumsum())

    def row(self, number: int) -> Row:
        begin, starts = number * self._length, self._starts
        end = begin + self._length
        first, stop = starts.searchsorted((begin, end)).tolist()
        first -= int(starts[first] > begin)  # That sample began in an earlier row.
        stop = len(self._order) if number == self._last else stop
        bounds, indices = starts[first : stop + 1].tolist(), self._order[first:stop].tolist()
        return tuple(
            (index, max(begin - start, 0), min(after, end) - start)
            for index, start, after in zip(indices, bounds, bounds[1:], strict=False)
        )


class WholeRows:
    """The samples of each size take the places of that size, in the given order."""

    def __init__(self, layout: RowLayout, order: Array) -> None:
        self._slots, self._bounds = layout.slots
        self._indices = np.empty_like(order)
        by_size = order[np.argsort(layout.sizes[order], kind="stable")]
        self._indices[np.argsort(self._slots, kind="stable")] = by_size

    def row(self, number: int) -> Row:
        places = slice(*self._bounds[number : number + 2].tolist())
        pairs = zip(self._indices[places].tolist(), self._slots[places].tolist(), strict=True)
        return tuple((index, 0, size) for index, size in pairs)
