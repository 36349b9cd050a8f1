"""One pass through one file, for all lanes of this process that have a part in it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from .division import WHOLE, fraction_of

# A sample, and its offset in its source.
Entry = tuple[object, int]


class Failure(NamedTuple):
    """What a source raised in the place of the sample at this offset."""

    error: Exception
    offset: int


class Claim(NamedTuple):
    """The records of a file that one lane wants."""

    part: range  # Of the fractions.
    first: int  # The offset from which on.


class Scan:
    """Calls `read` once, and keeps each lane's records until it asks for them.

    It reads a block at a time under that block's seed, so a record is the same whoever reads it.

    :param first: the offset of the file's first record.
    :param most_kept: a lane that falls further behind is let go, and must scan the file itself.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[object]],
        seeding: Callable[[int], AbstractContextManager[object]],
        first: int,
        claims: dict[int, Claim],
        block: int,
        most_kept: int,
    ) -> None:
        self._read, self._seeding, self._offset = read, seeding, first
        self._claims, self._block, self._most_kept = claims, block, most_kept
        self._kept: dict[int, list[Entry]] = {lane: [] for lane in claims}
        self._records: Iterator[object] | None = None
        self._has_ended = False
        self._failure: Failure | None = None

    def serves(self, lane: int) -> bool:
        return lane in self._kept

    def take(self, lane: int) -> list[Entry]:
        """The lane's next records. There are none once the file has ended or failed."""
        while not self._kept[lane] and not self._has_ended:
            self._deal(self._next_block())
        entries, self._kept[lane] = self._kept[lane], []
        return entries

    def has_failed_before(self, offset: int) -> bool:
        return self._failure is not None and self._failure.offset < offset

    def hand_over_failure(self) -> Failure:
        """Give the failure to one lane. Any other lane must then scan the file for itself.

        The scan cannot keep an error that is raised. The error's traceback would refer to the
        loop's iterator, whose workers and open files would then never be released.
        """
        assert self._failure is not None
        failure, self._failure, self._kept = self._failure, None, {}
        return failure

    def _next_block(self) -> list[Entry]:
        samples, first = list[object](), self._offset
        with self._seeding(first):
            try:
                if self._records is None:
                    self._records = iter(self._read())
                samples.extend(itertools.islice(self._records, self._block))
            except Exception as error:
                self._failure = Failure(error, first + len(samples))
        self._offset += len(samples)
        if len(samples) < self._block:
            self._has_ended, self._records = True, None
        return list(zip(samples, range(first, self._offset), strict=True))

    def _deal(self, entries: list[Entry]) -> None:
        for lane, kept in list(self._kept.items()):
            part, first = self._claims[lane]
            if len(kept) > self._most_kept:
                del self._kept[lane]
            elif self._offset > first:
                wanted = entries[max(first - self._offset + len(entries), 0) :]
                is_whole = len(part) == WHOLE
                kept += wanted if is_whole else [e for e in wanted if fraction_of(e[1]) in part]
