"""Cuts the samples of a cursor into batches: by count, or by a budget.

A batcher may hold samples between batches. Those and its `progress` are its whole state, and both
stay sound if the cursor raises.
"""

from __future__ import annotations

from collections import deque

from ..collate.budget import Sizing
from ..sources.samples import Batch, Cursor, EndOfTask, Item, Read


class Batcher:
    """Gives one batch after another.

    :param salt: the seed of any random choice that the batcher makes.
    """

    # Whether `progress` has one number for each of the first held samples, and nothing else.
    counts_used = False
    # Whether samples that are too few for a whole batch stay held, to be joined with others.
    keeps_rest = False
    # Whether a long packed sample waits for the next batch after a few rows.
    spreads = False

    def __init__(self, cursor: Cursor, salt: int) -> None:
        self._cursor, self._salt = cursor, salt
        self.held: list[Item] = []
        self.progress: tuple[int, ...] = ()

    def restore(self, held: list[Item], progress: tuple[int, ...]) -> None:
        self.held, self.progress = held, progress

    def next_batch(self) -> Batch | None:
        """Return None once the samples have ended."""
        raise NotImplementedError

    def is_empty(self) -> bool:
        return not self.held

    def read(self) -> tuple[Read | None, Batch | None]:
        """Return the answer to a task, or None at the end, and the batch that is in the answer."""
        cursor, batch = self._cursor, None
        try:
            batch = self.next_batch()
        except EndOfTask as end:
            read = end.read
        else:
            if batch is None and not cursor.skipped:
                return None, None
            read = Read((), ()) if batch is None else Read(batch.samples, batch.indices)
        if cursor.skipped:
            read.skipped, cursor.skipped = cursor.skipped, []
        return read, batch


class ByCount(Batcher):
    """Makes batches of `batch_size` samples."""

    def __init__(self, count: int, drop_last: bool, cursor: Cursor, salt: int) -> None:
        super().__init__(cursor, salt)
        self._count, self._fewest_at_end = count, count if drop_last else 1

    def next_batch(self) -> Batch | None:
        cursor, count, held = self._cursor, self._count, self.held
        if len(held) > count:  # The rests of several lanes have been joined.
            self.held = held[count:]
            return cursor.batch_of(held[:count])
        batch = cursor.next_batch(held, count - len(held))
        if self.keeps_rest and len(batch.samples) < count:
            return None
        self.held = []
        return None if cursor.has_ended and len(batch.samples) < self._fewest_at_end else batch


class ByBudget(Batcher):
    """Groups one sort window at a time. `progress` has the count of each batch that is left."""

    def __init__(self, sizing: Sizing, cursor: Cursor, salt: int) -> None:
        super().__init__(cursor, salt)
        self._sizing = sizing
        self._bad = deque[tuple[object, Exception]]()  # Each is reported in a task of its own.

    def is_empty(self) -> bool:
        return not (self.held or self._bad)

    def next_batch(self) -> Batch | None:
        if not (self.progress or self._bad):
            self._cursor.take(self.held, max(self._sizing.window - len(self.held), 0))
            if not self.held:
                return None if self._cursor.has_ended else self._cursor.batch_of([])
            self._group()
            is_last = self._cursor.has_ended and len(self.progress) == 1 and not self._bad
            if is_last and self.keeps_rest:
                self.progress = ()
                return None
        while self._bad:
            self._cursor.reject(*self._bad.popleft())
        count, self.progress = sum(self.progress[:1]), self.progress[1:]
        items, self.held = self.held[:count], self.held[count:]
        return self._cursor.batch_of(items)

    def _group(self) -> None:
        items, window = self.held, self._cursor.batch_of(self.held)
        groups, bad = self._sizing.grouped(window.samples, window.indices, self._salt)
        self._bad.extend((window.indices[at], bad[at]) for at in sorted(bad))
        self.held = [items[at] for group in groups for at in group]
        self.progress = tuple(map(len, groups))
