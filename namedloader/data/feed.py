"""One source's samples in one lane, shuffled a window at a time."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection
from typing import Any

from ..resume.generators import derived
from ..resume.lanes import Cursor, FeedPosition
from .scan import Entry, Failure
from .sources import Chunks, Source

# A sample, the number of its source, its spot, and its ordinal among those of its feed. It is a
# plain tuple because one is made for every sample.
Item = tuple[Any, int, int, int]


class Unreadable(Exception):
    """A source has failed. The feed goes on after that sample, or after that file."""

    def __init__(self, source: int, failure: Failure) -> None:
        self.source, self.failure = source, failure


class Feed:
    """A window follows from the cursor at which it begins, so a position holds no sample."""

    def __init__(self, source: Source, number: int, lane: int, position: FeedPosition) -> None:
        self._source, self._number, self._lane = source, number, lane
        self._cursor, self._failed = position.start, set(position.failed)
        self._chunks: Chunks | None = None
        self._ahead: list[Entry] = []  # Read, and in no window yet.
        self._failure: Failure | None = None  # It follows those.
        self._window: list[Item] = []  # What is left of it, last first.
        self._formed = position.first  # How many samples have been in a window.
        self._starts = deque([(position.start, position.first)])  # Of the windows still needed.

    @property
    def lap(self) -> int:
        return self._cursor.lap

    def draw(self) -> Item | None:
        """None at the end of each lap."""
        window, source = self._window, self._source
        if not window:
            window = self._window = self._next_window()
        # Reading as the window empties keeps the work even from batch to batch.
        elif len(self._ahead) + len(window) < source.window and source.is_read_in_order:
            self._read_chunk()
        return window.pop() if window else None

    def _read_chunk(self) -> bool:
        if self._chunks is None:
            self._chunks = self._source.chunks(self._lane, self._cursor, self._failed)
        chunk = None if self._failure else next(self._chunks, None)
        if isinstance(chunk, Failure):
            self._failure = chunk
        elif chunk is not None:
            self._ahead += chunk
        return chunk is not None

    def _next_window(self) -> list[Item]:
        source, start = self._source, self._cursor
        while len(self._ahead) < source.window and self._read_chunk():
            pass
        if len(self._ahead) < source.window and self._failure is not None:
            failure, self._failure = self._failure, None
            self._failed.add(Cursor(start.lap, failure.spot))
            raise Unreadable(self._number, failure)
        entries, self._ahead = self._ahead[: source.window], self._ahead[source.window :]
        if not entries:
            self._cursor, self._chunks = Cursor(start.lap + 1, 0), None
            return []
        self._cursor = Cursor(start.lap, entries[-1][1] + 1)
        if source.shuffles and source.is_read_in_order:
            # Of all that `random` offers, only `random()` is the same in every version of Python.
            draw = random.Random(derived(source.seed, self._lane, *start)).random
            entries.sort(key=lambda _: draw())
        self._starts.append((start, self._formed))
        numbered = enumerate(entries, self._formed)
        self._formed += len(entries)
        return [(sample, self._number, spot, n) for n, (sample, spot) in numbered][::-1]

    def position(self, oldest_held: int | None) -> FeedPosition:
        """:param oldest_held: the lowest ordinal that has been drawn, and is in no batch yet."""
        drawn, starts = self._formed - len(self._window), self._starts
        while len(starts) > 1 and starts[1][1] <= (drawn if oldest_held is None else oldest_held):
            starts.popleft()
        start, first = starts[0]
        self._failed -= {cursor for cursor in self._failed if cursor < start}
        failed = tuple(sorted(self._failed))
        return FeedPosition(start, first, drawn, self._formed, self._cursor, failed)

    def catch_up(self, position: FeedPosition, held: Collection[int]) -> dict[int, Item] | None:
        """Make the position's windows again, and return the items with these ordinals. Return None
        if the source does not give what it gave."""
        items: dict[int, Item] = {}
        while self._cursor < position.end:
            window = self._next_window()
            items.update({item[3]: item for item in window if item[3] in held})
            self._window = [item for item in window if item[3] >= position.drawn]
        is_same = (self._cursor, self._formed) == (position.end, position.formed)
        return items if is_same else None
