"""Estimates how much of a source is left in the lanes' ranges."""

from __future__ import annotations

from ..state.lane_position import WHOLE, Lanes, Range, SourcePlace
from .ranges import Passes

# A file that has given more records than expected is taken to have this much more again.
_OVERRUN = 1.02


def left_in(passes: Passes, part: Range) -> float:
    """Return the rows that a range has left, or the bytes. Only the rows are exact."""
    fraction = float(part.share.fraction)
    if passes.files is None:
        return fraction * (part.limit - (part.files[0].start if part.files else 0))
    sizes = passes.sizes(part)
    if not part.files:
        return fraction * int(sizes.sum())
    rate, records = passes.files.records_per_byte, 0.0
    for (start, end, is_done, *_), size in zip(part.files, sizes.tolist(), strict=True):
        if passes.shuffles:
            done = start + (end - start) * part.threshold / 2**64
        else:
            done = max(start, part.threshold % WHOLE) if start < end else end
        records += (end if is_done else min(max(size * rate, end * _OVERRUN), part.limit)) - done
    return fraction * records / rate


def share_left(passes: Passes, lanes: Lanes) -> float:
    """Return the share of a source's first pass that is left, if all lanes are like these."""
    left = 0.0
    for lane, position in lanes.positions.items():
        if position.sources is not None:
            place = position.sources.get(passes.name, SourcePlace())
            ranges = place.ranges if place.next_pass else passes.part_of(lane, 0)
            left += sum(left_in(passes, part) for part in ranges if not part.pass_number)
    total = passes.length if passes.files is None else int(passes.files.sizes.sum())
    return min(left * lanes.plan.count / len(lanes.positions) / max(total, 1), 1.0)
