"""Counts samples by some trait, in bounded memory.

Which samples are odd is known only at the end, and the odd one may come first. So each group keeps
its members' indices, until it has many and is seen to be ordinary.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

# A group is first judged when its indices take this many entries.
_FIRST_REVIEW = 128


def is_rare(count: int, total: int) -> bool:
    """A tenth at most. In a very small dataset, one in five."""
    return count <= max(total / 10, min(2, total / 5))


def is_very_rare(count: int, total: int) -> bool:
    """A thirtieth at most. In a small dataset, two samples."""
    return count <= max(total / 30, min(2, total / 10))


class Group:
    """The samples that have one trait. Consecutive indices take one entry."""

    __slots__ = ("_bounds", "_others", "_review_at", "count")

    def __init__(self) -> None:
        self.count = 0
        self._bounds = array.array("q")  # The start and the end of each run.
        self._others: list[object] = []  # Indices that are more than a number.
        self._review_at = _FIRST_REVIEW  # 0 once it keeps no more.

    def add(self, index: object) -> bool:
        """Return whether `review` is due."""
        self.count += 1
        if not self._review_at:
            return False
        bounds = self._bounds
        if type(index) is not int:
            self._others.append(index)
        elif bounds and bounds[-1] == index:
            bounds[-1] += 1
            return False
        else:
            bounds.extend((index, index + 1))
        return len(bounds) // 2 + len(self._others) == self._review_at

    def review(self, is_odd: bool) -> None:
        self._review_at = 2 * self._review_at if is_odd else 0

    def indices(self) -> Iterator[object]:
        runs = map(range, self._bounds[::2], self._bounds[1::2])
        return itertools.chain(*runs, self._others)


class Tally(Generic[K]):
    """Groups by their trait.

    :param odd: gives the traits that are odd, by what has been counted so far.
    """

    def __init__(self, odd: Callable[[], Container[Hashable]]) -> None:
        self.groups: dict[K, Group] = {}
        self._odd = odd

    def add(self, trait: K, index: object) -> None:
        group = self.groups.get(trait)
        if group is None:
            group = self.groups[trait] = Group()
        if group.add(index):
            group.review(trait in self._odd())

    def counts(self) -> dict[K, int]:
        return {trait: group.count for trait, group in self.groups.items()}
