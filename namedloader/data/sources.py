"""The two kinds of source in a corpus, files and a map-style dataset, as one epoch reads them.

Going through a source once is a *lap*. If a `Mix` needs more laps, each lane moves on to the next
lane's stretch, so that a lane whose own is empty gets samples too.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..read.transforms import TransformSeeder
from ..resume.generators import derived
from ..resume.lanes import Cursor
from ..resume.seeding import Seeded
from .division import RECORD_BITS, WHOLE, Numbers, part_of, shuffled
from .scan import Claim, Entry, Failure, Scan

# Samples are read this many at a time, since seeding the generators for each would be slow.
_BLOCK = 64
# Computing a permutation costs about the same for a few positions as for this many.
_SHUFFLED_AT_ONCE = 64 * _BLOCK
# How many windows one lane may fall behind another that reads the same file.
_MOST_WINDOWS_BEHIND = 4

Chunks = Iterator[list[Entry] | Failure]


class Files(NamedTuple):
    """What `Shards` was given, in sorted order."""

    paths: Sequence[str | os.PathLike[str]]
    sizes: Numbers
    read: Callable[[Any], Iterable[object]]
    window: int
    # Of the paths, and of the sizes with the paths below their common directory.
    digests: tuple[str, str]


class Rows(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class Source:
    """Gives each lane of this process its stretch.

    :param seed: of all random numbers. Without one, the global generators are left to run.
    """

    window: int  # How many samples a lane takes at a time.
    is_read_in_order: bool  # If so, its windows are read ahead, and shuffled.

    def __init__(self, cuts: Sequence[int], seed: int | None, shuffles: bool) -> None:
        self._cuts, self.seed, self.shuffles = cuts, seed, shuffles
        self.lanes = len(cuts) - 1

    def chunks(self, lane: int, cursor: Cursor, failed: Collection[Cursor]) -> Chunks:
        """The rest of the lap, without what is known to have `failed`."""
        raise NotImplementedError

    def identity(self, spot: int) -> tuple[int, str]:
        """A sample's number, which is the same in every epoch, and the words that name it."""
        raise NotImplementedError

    def _stretch(self, lane: int, lap: int) -> tuple[int, int]:
        at = (lane + lap) % self.lanes
        return self._cuts[at], self._cuts[at + 1]


@contextlib.contextmanager
def _seeding(transforms: TransformSeeder, seed: int | None, lap: int, spot: int) -> Iterator[None]:
    if seed is None:
        yield
    else:
        with Seeded(own := derived(seed, lap, spot)), transforms.seeding(own):
            yield


def file_order(files: Files, seed: int | None, shuffles: bool) -> Numbers:
    count = len(files.paths)
    return shuffled(range(count), count, seed if shuffles else None)


class FileSource(Source):
    """:param cursors: where each lane of this process begins."""

    is_read_in_order = True

    def __init__(
        self,
        files: Files,
        cuts: Sequence[int],
        seed: int | None,
        shuffles: bool,
        cursors: Mapping[int, Cursor],
    ) -> None:
        super().__init__(cuts, seed, shuffles)
        self._files, self.window, self._cursors = files, files.window, dict(cursors)
        self._order = file_order(files, seed, shuffles)
        self._transforms = TransformSeeder(files.read)
        self._scans: dict[tuple[int, int, int], Scan] = {}  # By lane, lap and place.

    def chunks(self, lane: int, cursor: Cursor, failed: Collection[Cursor]) -> Chunks:
        lap, (begin, end) = cursor.lap, self._stretch(lane, cursor.lap)
        for place in range(max(begin, cursor.spot) >> RECORD_BITS, -(-end // WHOLE)):
            if part_of(place, begin, end):
                stops = [c.spot for c in failed if (c.lap, c.spot >> RECORD_BITS) == (lap, place)]
                self._cursors[lane] = max(cursor, Cursor(lap, place * WHOLE))
                yield from self._file(lane, lap, place, min(stops, default=(place + 1) * WHOLE))
                self._scans.pop((lane, lap, place), None)
        self._cursors[lane] = Cursor(lap + 1, 0)

    def _file(self, lane: int, lap: int, place: int, stop: int) -> Chunks:
        while self._cursors[lane].spot < stop:
            scan = self._scans.get((lane, lap, place))
            if scan is None or not scan.serves(lane):
                scan = self._new_scan(lap, place)
            entries = scan.take(lane)
            if not entries:
                if scan.failure is not None and scan.failure.spot < stop:
                    yield scan.failure
                return
            self._cursors[lane] = Cursor(lap, entries[-1][1] + 1)
            yield entries if entries[-1][1] < stop else [e for e in entries if e[1] < stop]

    def _new_scan(self, lap: int, place: int) -> Scan:
        """For every lane that is still to read this file, and that no other scan serves."""
        files, first, claims = self._files, place * WHOLE, {}
        for lane, cursor in self._cursors.items():
            other = self._scans.get((lane, lap, place))
            part = part_of(place, *self._stretch(lane, lap))
            is_due = Cursor(lap - 1, 0) <= cursor < Cursor(lap, first + WHOLE)
            if part and is_due and not (other and other.serves(lane)):
                claims[lane] = Claim(part, max(cursor, Cursor(lap, first)).spot)
        block = min(_BLOCK, files.window)
        scan = Scan(
            functools.partial(files.read, files.paths[self._order[place]]),
            functools.partial(_seeding, self._transforms, self.seed, lap),
            first,
            claims,
            block,
            _MOST_WINDOWS_BEHIND * files.window,
        )
        self._scans.update({(lane, lap, place): scan for lane in claims})
        return scan

    def identity(self, spot: int) -> tuple[int, str]:
        number, record = int(self._order[spot >> RECORD_BITS]), spot % WHOLE
        return number * WHOLE + record, f"record {record} of {os.fspath(self._files.paths[number])}"


class RowSource(Source):
    """A spot is a position in the epoch's order of the dataset."""

    window, is_read_in_order = _BLOCK, False

    def __init__(self, rows: Rows, cuts: Sequence[int], seed: int | None, shuffles: bool) -> None:
        super().__init__(cuts, seed, shuffles)
        self._rows, self._transforms = rows, TransformSeeder(rows)
        self._indices = functools.lru_cache(maxsize=2 * self.lanes)(
            functools.partial(_indices, cuts[-1], seed if shuffles else None)
        )

    def chunks(self, lane: int, cursor: Cursor, failed: Collection[Cursor]) -> Chunks:
        lap, (begin, end) = cursor.lap, self._stretch(lane, cursor.lap)
        spot = max(begin, cursor.spot)
        for block in range(spot - spot % _BLOCK, end if spot < end else 0, _BLOCK):
            entries, failures = list[Entry](), list[Failure]()
            indices = self._indices(block // _SHUFFLED_AT_ONCE)
            with _seeding(self._transforms, self.seed, lap, max(block, begin)):
                for at in range(max(block, begin), min(block + _BLOCK, end)):
                    try:
                        entries.append((self._rows[indices[at % _SHUFFLED_AT_ONCE]], at))
                    except Exception as error:
                        failures.append(Failure(error, at))
            yield from (f for f in failures if f.spot >= spot and (lap, f.spot) not in failed)
            yield [e for e in entries if e[1] >= spot and not (failed and (lap, e[1]) in failed)]

    def identity(self, spot: int) -> tuple[int, str]:
        index = self._indices(spot // _SHUFFLED_AT_ONCE)[spot % _SHUFFLED_AT_ONCE]
        return index, str(index)


def _indices(length: int, seed: int | None, number: int) -> list[int]:
    positions = range(length)[number * _SHUFFLED_AT_ONCE :][:_SHUFFLED_AT_ONCE]
    indices: list[int] = shuffled(positions, length, seed).tolist()
    return indices
