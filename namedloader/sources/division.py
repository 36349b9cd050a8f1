"""Divides a source among the lanes of a corpus.

The files lie in a row, in the epoch's order, and each lane takes an equal range of their bytes.
Where a cut falls within a file, the lanes on both sides read it and keep their part of its records.
An *offset* is a file's place in that row and a record's number, as one integer that sorts likewise.
A cut has the same form, with a fraction of the file in the place of the record.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..rng.feistel import Feistel

RECORD_BITS = 32
WHOLE = 1 << RECORD_BITS
# Multiples of the golden ratio fill any part of 0 to 1 evenly, however few of them are taken.
GOLDEN = round(WHOLE * (5**0.5 - 1) / 2)

FEWEST_LANES, MOST_LANES = 8, 64
# A cut moves by up to this part of a lane's range, if that saves reading a file twice.
_SLACK = 1 / 64

Numbers = NDArray[np.int64]


def lanes_for(wanted: int, fewest: int = FEWEST_LANES) -> int:
    """A power of two, so that the usual numbers of ranks divide it."""
    return min(max(1 << max(wanted, 1).bit_length() - 1, fewest), MOST_LANES)


def shuffled(positions: range, length: int, seed: int | None) -> Numbers:
    """What stands at these positions of a shuffled `range(length)`. None is for no shuffling."""
    numbers = np.arange(positions.start, positions.stop, dtype=np.uint64)
    return (numbers if seed is None else Feistel(length, seed).at(numbers)).astype(np.int64)


def cuts_of(sizes: Numbers, lanes: int) -> tuple[int, ...]:
    """Where each lane begins, and where the last one ends."""
    ends, cuts = np.cumsum(sizes), [0]
    share = int(ends[-1]) / lanes
    for lane in range(1, lanes):
        place = int(np.searchsorted(ends, lane * share, "right"))
        size, after = int(sizes[place]), int(ends[place]) - lane * share
        fraction = 1 - after / size
        if min(after, size - after) <= _SLACK * share:
            fraction = round(fraction)
        cuts.append(place * WHOLE + int(fraction * WHOLE))
    return (*cuts, len(sizes) * WHOLE)


def part_of(place: int, begin: int, end: int) -> range:
    """The fractions of the file at this place that lie between two cuts."""
    return range(max(begin - place * WHOLE, 0), min(end - place * WHOLE, WHOLE))


def fraction_of(offset: int) -> int:
    """Decides which lane keeps a record. The place counts, or one lane would get all first ones."""
    return (offset + (offset >> RECORD_BITS)) * GOLDEN % WHOLE
