"""Cuts the samples of a cursor into batches: by count, or by a budget.

A batcher may hold samples between batches. Those and its `progress` are its whole state, and both
stay sound if the cursor raises.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..collate.budget import Sizing
from ..sources.samples import Cursor, EndOfTask, Item, Read


class Batch(NamedTuple):
    """The items of one batch, and the samples to collate."""

    items: list[Item]
    samples: list[object]
    sizes: Sequence[int] = ()  # Along the packed dimension.
    continued: int = 0  # How many of the first items began in an earlier batch.


def _whole(items: list[Item]) -> Batch:
    return Batch(items, [item[0] for item in items])


class Batcher:
    """Gives one batch after another.

    :param salt: the seed of any random choice that the batcher makes.
    """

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
            read = Read(batch.samples, cursor.indices_of(batch.items)) if batch else Read((), ())
        if cursor.skipped:
            read.skipped, cursor.skipped = cursor.skipped, []
        return read, batch


class ByCount(Batcher):
    """Makes batches of `batch_size` samples."""

    def __init__(self, count: int, drop_last: bool, cursor: Cursor, salt: int) -> None:
        super().__init__(cursor, salt)
        self._count, self._fewest_at_end = count, count if drop_last else 1

    def next_batch(self) -> Batch | None:
        self._cursor.take(self.held, self._count - len(self.held))
        items, self.held = self.held, []
        return (
            None if len(items) < self._fewest_at_end and self._cursor.has_ended else _whole(items)
        )


class ByBudget(Batcher):
    """Groups one sort window at a time. `progress` has the count of each batch that is left of
    it."""

    def __init__(self, sizing: Sizing, cursor: Cursor, salt: int) -> None:
        super().__init__(cursor, salt)
        self._sizing = sizing
        self._bad: deque[tuple[object, Exception]] = (
            deque()
        )  # Each is reported in a task of its own.

    def is_empty(self) -> bool:
        return not (self.held or self._bad)

    def next_batch(self) -> Batch | None:
        if not (self.progress or self._bad):
            self._cursor.take(self.held, self._sizing.window - len(self.held))
            if not self.held:
                return None if self._cursor.has_ended else _whole([])
            self._group()
        while self._bad:
            self._cursor.reject(*self._bad.popleft())
        count, self.progress = sum(self.progress[:1]), self.progress[1:]
        items, self.held = self.held[:count], self.held[count:]
        return _whole(items)

    def _group(self) -> None:
        items, indices = self.held, self._cursor.indices_of(self.held)
        groups, bad = self._sizing.grouped(_whole(items).samples, indices, self._salt)
        self._bad.extend((indices[at], bad[at]) for at in sorted(bad))
        self.held = [items[at] for group in groups for at in group]
        self.progress = tuple(map(len, groups))
