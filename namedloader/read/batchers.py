"""Cuts a sequence of samples into batches: by count, or by a budget.

A batcher may hold samples between batches. Those and its `progress` are its whole state, and both
stay sound if drawing a sample raises.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..collate.budget import Sizing
from ..data.feed import Item

# A task ends after this many bad samples, so that the loop can apply its limit to an endless run.
MOST_SKIPPED_AT_ONCE = 1000

Draw = Callable[[], Item | None]
IdOf = Callable[[Item], object]


class BadSample(Exception):
    """A sample that has been left out. The batcher can go on without it."""

    def __init__(self, index: object, error: Exception, *, may_skip: bool = True) -> None:
        self.index, self.error, self.may_skip = index, error, may_skip


class Batch(NamedTuple):
    """The items of one batch, and what to collate of them."""

    items: list[Item]
    samples: list[object]
    sizes: Sequence[int] = ()  # Along the packed dimension.
    continued: int = 0  # How many of the first items began in an earlier batch.


def whole(items: list[Item]) -> Batch:
    return Batch(items, [item[0] for item in items])


class Batcher:
    """Gives one batch after another."""

    def __init__(self) -> None:
        self.held: list[Item] = []
        self.progress: tuple[int, ...] = ()

    def restore(self, held: list[Item], progress: tuple[int, ...]) -> None:
        self.held, self.progress = held, progress

    def next_batch(self, draw: Draw) -> Batch | None:
        """None once the samples have ended."""
        raise NotImplementedError

    def _hold(self, count: int, draw: Draw) -> None:
        self.held.extend(itertools.islice(iter(draw, None), count - len(self.held)))


class ByCount(Batcher):
    """For `batch_size`."""

    def __init__(self, count: int, drop_last: bool) -> None:
        super().__init__()
        self._count, self._fewest = count, count if drop_last else 1

    def next_batch(self, draw: Draw) -> Batch | None:
        self._hold(self._count, draw)
        items, self.held = self.held, []
        return whole(items) if len(items) >= self._fewest else None


class ByBudget(Batcher):
    """Groups a window at a time. `progress` has the count of each batch that is left of it."""

    def __init__(self, sizing: Sizing, salt: int, id_of: IdOf) -> None:
        super().__init__()
        self._sizing, self._salt, self._id_of = sizing, salt, id_of
        self._bad: deque[BadSample] = deque()

    def next_batch(self, draw: Draw) -> Batch | None:
        while not (self.progress or self._bad):
            self._hold(self._sizing.window, draw)
            if not self.held:
                return None
            self._group()
        if self._bad:
            raise self._bad.popleft()
        count, self.progress = self.progress[0], self.progress[1:]
        items, self.held = self.held[:count], self.held[count:]
        return whole(items)

    def _group(self) -> None:
        items, ids = self.held, list(map(self._id_of, self.held))
        groups, errors, refusals = self._sizing.grouped(whole(items).samples, ids, self._salt)
        unmeasured = sorted(set(range(len(items))).difference(refusals, *groups))
        bad = dict(zip(unmeasured, errors, strict=True)) | refusals
        self._bad.extend(BadSample(ids[at], error) for at, error in sorted(bad.items()))
        self.held = [items[at] for group in groups for at in group]
        self.progress = tuple(map(len, groups))
