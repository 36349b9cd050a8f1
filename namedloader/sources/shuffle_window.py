"""One source's samples in one lane, shuffled one window at a time."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection

from ..rng.generators import derived
from ..state.lane_position import Place, ShufflePosition
from .ranges import Chunks, Ranges
from .samples import Item
from .scan import Entry, Failure


class Unreadable(Exception):
    """A source has failed. Reading goes on after that sample, or after that file."""

    def __init__(self, source: int, failure: Failure) -> None:
        self.source, self.failure = source, failure


class ShuffledSource:
    """A shuffle window follows from the place where it begins, so a position holds no sample."""

    def __init__(self, ranges: Ranges, lane: int, position: ShufflePosition) -> None:
        self._ranges, self._number, self._lane = ranges, ranges.number, lane
        self._place, self._failed = position.start, set(position.failed)
        self._chunks: Chunks | None = None
        self._ahead: list[Entry] = []  # Read, and in no window yet.
        self._failure: Failure | None = None  # It comes after the samples that have been read.
        self._window: list[Item] = []  # What is left of the present window, last first.
        self._formed = position.first  # How many samples have been in a window.
        self._starts = deque([(position.start, position.first)])  # Of the windows still needed.

    @property
    def pass_number(self) -> int:
        return self._place.pass_number

    def next(self) -> Item | None:
        """Return the next sample, or None at the end of each pass."""
        window, ranges = self._window, self._ranges
        if not window:
            window = self._window = self._next_window()
        # Reading as the window empties keeps the work even from batch to batch.
        elif len(self._ahead) + len(window) < ranges.shuffle_window and ranges.is_read_in_order:
            self._read_chunk()
        return window.pop() if window else None

    def _read_chunk(self) -> bool:
        if self._chunks is None:
            self._chunks = self._ranges.chunks(self._lane, self._place, self._failed)
        chunk = None if self._failure else next(self._chunks, None)
        if isinstance(chunk, Failure):
            self._failure = chunk
        elif chunk is not None:
            self._ahead += chunk
        return chunk is not None

    def _next_window(self) -> list[Item]:
        ranges, start = self._ranges, self._place
        shift = start.pass_number * ranges.pass_stride
        while len(self._ahead) < ranges.shuffle_window and self._read_chunk():
            pass
        if len(self._ahead) < ranges.shuffle_window and self._failure is not None:
            failure, self._failure = self._failure, None
            self._failed.add(Place(start.pass_number, failure.offset))
            raise Unreadable(self._number, failure._replace(offset=shift + failure.offset))
        entries = self._ahead[: ranges.shuffle_window]
        del self._ahead[: ranges.shuffle_window]
        if not entries:
            self._place, self._chunks = Place(start.pass_number + 1, 0), None
            return []
        self._place = Place(start.pass_number, entries[-1][1] + 1)
        if ranges.source.shuffles and ranges.is_read_in_order:
            # Of all that `random` offers, only `random()` is the same in every version of Python.
            draw = random.Random(derived(ranges.seed, self._lane, *start)).random
            entries.sort(key=lambda _: draw())
        self._starts.append((start, self._formed))
        numbered = enumerate(entries, self._formed)
        self._formed += len(entries)
        return [(sample, self._number, shift + offset, n) for n, (sample, offset) in numbered][::-1]

    def position(self, oldest_held: int | None) -> ShufflePosition:
        """:param oldest_held: the lowest ordinal that has been taken, and is in no batch yet."""
        taken, starts = self._formed - len(self._window), self._starts
        while len(starts) > 1 and starts[1][1] <= (taken if oldest_held is None else oldest_held):
            starts.popleft()
        start, first = starts[0]
        self._failed -= {place for place in self._failed if place < start}
        failed, states = tuple(sorted(self._failed)), self._ranges.block_states(self._lane, start)
        return ShufflePosition(start, first, taken, self._formed, self._place, failed, states)

    def catch_up(self, position: ShufflePosition, held: Collection[int]) -> dict[int, Item] | None:
        """Make the position's windows again, and return the items with these ordinals. Return None
        if the source does not give what it gave."""
        items: dict[int, Item] = {}
        while self._place < position.end:
            window = self._next_window()
            items.update({item[3]: item for item in window if item[3] in held})
            self._window = [item for item in window if item[3] >= position.taken]
        is_same = (self._place, self._formed) == (position.end, position.formed)
        return items if is_same else None
