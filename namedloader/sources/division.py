"""Divides ranges of a source among lanes.

In each pass the files lie in a row, cut into *groups* of files that are read together. Each lane
takes an equal part of the row's bytes. Where a part ends within a group, the lanes on both sides
read that group, and each keeps its share of the records.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..rng.feistel import Feistel
from ..state.lane_position import LanePlan, Range, Share

# A cut moves by up to this part of a lane's bytes, if that saves reading a group twice.
_SLACK = 1 / 64

Numbers = NDArray[np.int64]


def shuffled(positions: Sequence[int], length: int, seed: int | None) -> Numbers:
    """What stands at these positions of a shuffled `range(length)`. None is for no shuffling."""
    numbers = np.array(positions, dtype=np.uint64)
    return (numbers if seed is None else Feistel(length, seed).at(numbers)).astype(np.int64)


def groups_of(whole: Range, files: int, groups: int) -> Iterator[Range]:
    """Cut a range at the groups' bounds. A range that has been begun stays as it is."""
    first = whole.first
    while first < whole.stop:
        following = ((first + 1) * groups - 1) // files + 1
        stop = whole.stop if whole.files else min(following * files // groups, whole.stop)
        yield whole._replace(first=first, stop=stop)
        first = stop


def in_turns(whole: Range, width: int, lane: int, lanes: int) -> Range:
    """Return a lane's part of a range through which all lanes go together."""
    start = whole.files[0].start if whole.files else 0
    phase = (lane + whole.pass_number + start // width) % lanes
    return whole._replace(share=Share(width=width, stride=lanes, phase=phase))


def place_in_row(lane: int, plan: LanePlan, shuffles: bool) -> int:
    """A rank's lanes are neighbours, so that few ranks read each file. In a shuffled row, so are a
    worker's lanes, while lanes that give one batch after the other lie far apart."""
    each = plan.count // plan.ranks
    own, rank = divmod(lane, plan.ranks)
    return rank * each + (_interleaved(each)[own] if shuffles else own)


@functools.lru_cache(maxsize=4)
def _interleaved(count: int) -> list[int]:
    order = sorted(range(count), key=lambda number: f"{number:032b}"[::-1])
    return sorted(range(count), key=order.__getitem__)


class Row:
    """Groups in a row, which is cut into parts of equal weight."""

    def __init__(self, groups: Sequence[Range], weights: Sequence[float], parts: int) -> None:
        self._groups, self._parts = groups, parts
        self._bounds = [0.0, *itertools.accumulate(weights)]

    def _cut(self, part: int) -> tuple[int, float]:
        """Return the group in which a part begins, and the fraction of that group before it."""
        bounds, each = self._bounds, self._bounds[-1] / self._parts
        if part == self._parts:
            return len(self._groups), 0.0
        at = bisect.bisect(bounds, part * each) - 1
        before, after = part * each - bounds[at], bounds[at + 1] - part * each
        if min(before, after) <= _SLACK * each and part:
            return at + (after < before), 0.0
        return at, before / (before + after)

    def part(self, part: int) -> list[Range]:
        (first, begin), (last, end) = self._cut(part), self._cut(part + 1)
        ranges: list[Range] = []
        for at in range(first, last + (end > 0)):
            group = self._groups[at]
            low, span = group.share.low, group.share.high - group.share.low
            share = group.share._replace(
                low=low + int(span * begin) if at == first else low,
                high=low + int(span * end) if at == last else low + span,
            )
            if share.low < share.high:
                _append(ranges, group._replace(share=share))
        return ranges


def _append(ranges: list[Range], new: Range) -> None:
    """Neighbours become one range, so that a position stays small."""
    if (
        ranges
        and not new.files
        and ranges[-1] == new._replace(first=ranges[-1].first, stop=new.first)
    ):
        ranges[-1] = ranges[-1]._replace(stop=new.stop)
    else:
        ranges.append(new)
