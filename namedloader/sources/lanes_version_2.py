"""Finishes an epoch that release 0.3.0 began in lanes, whose state has version 2.

That release gave each lane a stretch of each source, and shuffled it one window at a time. Its
state counts samples in that order, and where a Mix ends depends on it too. So the rest of such an
epoch is read in the same order, and nothing here may change. The next epoch has the present lanes.
"""

from __future__ import annotations

import bisect
import itertools
import os
import random
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..errors import START_AFRESH
from ..rng.generators import derived
from ..state.fingerprint import AnyOf, Fingerprint
from ..state.lane_position import GOLDEN, RECORD_BITS, WHOLE, LanePosition, Share
from .corpus import Corpus
from .file_ranges import FileSource
from .lane import BaseLane, Sources
from .ranges import BadSample, RangeSource
from .row_ranges import RowSource
from .samples import Item, is_none
from .shard_files import Files

# A pass, and an offset in it: a position in a dataset's order, or `place * 2**32 + record`.
Place = tuple[int, int]
Entries = Iterator[tuple[int, Any]]

_ROWS = 64
_FRESH = {"start": (0, 0), "first": 0, "drawn": 0, "formed": 0, "end": (0, 0), "failed": ()}


def require_same_corpus(corpus: Corpus, stored: dict[str, Any]) -> None:
    sources = zip(corpus.names, corpus.sources, strict=True)
    files = {name: each for name, each in sources if isinstance(each, Files)}
    present = {
        "source_names": list(corpus.names),
        "source_files": {name: AnyOf(_digests(each)) for name, each in files.items()},
        "shuffle_windows": [each.shuffle_window for each in files.values()],
    }
    Fingerprint(dict(present), {}, "").require_fit(stored, True)


def _digests(files: Files) -> tuple[str, str]:
    """Files may have been mended where they are, or moved with their sizes unchanged."""
    names = [os.fspath(path).replace(os.sep, "/") for path in files.paths]
    pairs = zip(names[0].split("/")[:-1], names[-1].split("/")[:-1], strict=False)
    directory = "/".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    below = "\0".join(name[len(directory) :].lstrip("/") for name in names)
    crc = zlib.crc32(below.encode(errors="surrogatepass"))
    with_sizes = zlib.crc32(files.sizes.astype("<i8").tobytes(), crc)
    return (
        f"{len(names)} files in {directory or '.'}, names {crc:08x}",
        f"{len(names)} files, names and sizes {with_sizes:08x}",
    )


def _of_files(source: FileSource, pass_number: int, cuts: range, start: int) -> Entries:
    """A cut has the form of an offset, with a fraction of the file in the place of the record."""
    for place in range(max(cuts.start, start) >> RECORD_BITS, -(-cuts.stop // WHOLE)):
        first = place << RECORD_BITS
        share = Share(max(cuts.start - first, 0), min(cuts.stop - first, WHOLE))
        try:
            if share.low < share.high:
                for entry in source.entries(pass_number, place, share, max(start - first, 0)):
                    yield first + entry[0], entry[2]
        except BadSample as bad:
            assert isinstance(bad.key, int)
            yield first + bad.key % WHOLE, bad


def _of_rows(source: RowSource, pass_number: int, cuts: range, start: int) -> Entries:
    own = range(max(cuts.start, start), cuts.stop)
    for first in range(own.start - own.start % _ROWS, own.stop if own else 0, _ROWS):
        rows = enumerate(source.read(*source.blocks(pass_number, [first])), first)
        yield from (each for each in rows if each[0] in own)


class _Shuffled:
    """One source in one lane. Its samples are numbered in their shuffled order."""

    def __init__(self, source: RangeSource, lane: int, cuts: list[int], at: dict[str, Any]) -> None:
        self._source, self._lane, self._cuts = source, lane, cuts
        self.place: Place = tuple(at["start"])
        self._failed: set[Place] = set(map(tuple, at["failed"]))
        self._formed: int = at["first"]  # How many samples have been in a window.
        self._starts = deque([(self.place, self._formed)])  # Of the windows that are still needed.
        self._entries: Entries | None = None
        self._ahead: list[tuple[int, Any]] = []
        self._window: list[tuple[int, tuple[int, Any]]] = []  # By number, last first.

    def next(self) -> Item | None:
        """Return the next sample, or None at the end of each pass."""
        self._window = self._window or self._next_window()
        return self._item(self.place[0], *self._window.pop()) if self._window else None

    def _item(self, pass_number: int, number: int, entry: tuple[int, Any]) -> Item:
        (offset, found), source = entry, self._source
        if isinstance(source, FileSource):
            file = int(source.passes.order(0)[offset >> RECORD_BITS])
            found = source.sample(pass_number, file, offset, found)
        return found[0], found[1], found[2], number

    def _read(self, pass_number: int, start: int) -> Entries:
        source, at = self._source, (self._lane + pass_number) % (len(self._cuts) - 1)
        cuts = range(self._cuts[at], self._cuts[at + 1])
        if isinstance(source, RowSource):
            rows = _of_rows(source, pass_number, cuts, start)
            return (each for each in rows if (pass_number, each[0]) not in self._failed)
        assert isinstance(source, FileSource)
        stops = {stop >> RECORD_BITS: stop for n, stop in self._failed if n == pass_number}
        records = _of_files(source, pass_number, cuts, start)
        return (
            each
            for each in records
            if each[0] < stops.get(each[0] >> RECORD_BITS, cuts.stop + WHOLE)
        )

    def _next_window(self) -> list[tuple[int, tuple[int, Any]]]:
        passes, start = self._source.passes, self.place
        self._entries = self._entries or self._read(*start)
        count = _ROWS if passes.files is None else passes.files.shuffle_window
        for offset, found in itertools.islice(self._entries, count - len(self._ahead)):
            if isinstance(found, BadSample):
                self._failed.add((start[0], offset))
                raise _Failed(found)
            self._ahead.append((offset, found))
        entries, self._ahead = self._ahead, []
        if not entries:
            self.place, self._entries = (start[0] + 1, 0), None
            return []
        self.place = start[0], entries[-1][0] + 1
        if passes.shuffles and passes.files is not None:
            draw = random.Random(derived(passes.seed, self._lane, *start)).random
            entries.sort(key=lambda _: draw())
        self._starts.append((start, self._formed))
        self._formed += len(entries)
        return list(enumerate(entries, self._formed - len(entries)))[::-1]

    def position(self, oldest_held: int | None) -> dict[str, Any]:
        drawn, starts = self._formed - len(self._window), self._starts
        while len(starts) > 1 and starts[1][1] <= (drawn if oldest_held is None else oldest_held):
            starts.popleft()
        start, first = starts[0]
        failed = sorted(place for place in self._failed if place >= start)
        values = start, first, drawn, self._formed, self.place, failed
        return dict(zip(_FRESH, values, strict=True))

    def catch_up(self, at: dict[str, Any], held: Collection[int]) -> dict[int, Item]:
        """Make the position's windows again, and return the samples with these numbers."""
        items, cause = dict[int, Item](), None
        try:
            while self.place < tuple(at["end"]):
                window = self._next_window()
                items |= {n: self._item(self.place[0], n, e) for n, e in window if n in held}
                self._window = [each for each in window if each[0] >= at["drawn"]]
        except _Failed as failed:
            cause = failed.bad.error
        if cause is None and (self.place, self._formed) == (tuple(at["end"]), at["formed"]):
            return items
        raise RuntimeError(
            "the corpus has changed since the state was saved. Give it the data that it had. "
            + START_AFRESH
        ) from cause


class _Failed(Exception):
    """A row or a file has failed while a window was being filled."""

    def __init__(self, bad: BadSample) -> None:
        self.bad = bad


class OldLane(BaseLane):
    """Chooses each sample's source in steps of the golden ratio."""

    def __init__(self, sources: Sources, number: int, position: LanePosition) -> None:
        super().__init__(sources, position)
        lanes, names = sources.lanes, self._corpus.names
        assert lanes.plan.version_2 is not None
        stored = position.version_2 or {"draws": 0, "feeds": (), "held": ((), ())}
        self._feeds = stored["feeds"] or [_FRESH] * len(names)
        self._draws, self._held = stored["draws"], list(zip(*stored["held"], strict=True))
        parts = zip(sources.each, lanes.plan.version_2["cuts"], self._feeds, strict=True)
        self._shuffled = [_Shuffled(source, number, cuts, at) for source, cuts, at in parts]
        self._weights = [lanes.stages[-1].weights[name] for name in names]
        totals = list(itertools.accumulate(self._weights))
        self._bounds = [round(total / totals[-1] * WHOLE) for total in totals]
        self._phase = derived(lanes.plan.seed, number) % WHOLE

    def _is_at_end(self) -> bool:
        return self._corpus.has_ended((s.place[0] > 0 for s in self._shuffled), self._weights)

    def open(self) -> list[Item]:
        found = [
            each.catch_up(self._feeds[at], {n for source, n in self._held if source == at})
            for at, each in enumerate(self._shuffled)
        ]
        self.has_ended = self._is_at_end()
        return [self._sources.labelled(found[source][number]) for source, number in self._held]

    def next(self) -> Item | None:
        empty_passes = 0
        while not self.has_ended:
            at = bisect.bisect(self._bounds, (self._phase + self._draws * GOLDEN) % WHOLE)
            try:
                item = self._shuffled[at].next()
            except _Failed as failed:
                if isinstance(self._sources.each[at], FileSource):
                    raise self._report_broken(at, [failed.bad]) from None
                self.reject(self._corpus.index_of(at, failed.bad.key), failed.bad.error)
                continue
            except BadSample as bad:
                self.reject(self._corpus.index_of(at, bad.key), bad.error)
                continue
            if item is None:
                self.has_ended, empty_passes = self._is_at_end(), empty_passes + 1
                if empty_passes > self._sources.lanes.plan.count + 1:
                    raise self._report_empty(at)
                continue
            self._draws, empty_passes = self._draws + 1, 0
            if item[0] is not None or not self.may_skip:
                return self._sources.labelled(item)
            self.reject(index := self.index_of(item), is_none(index))
        return None

    def position(
        self, items: Sequence[Item], progress: tuple[int, ...], counts_used: bool
    ) -> LanePosition:
        held = [item[1] for item in items], [item[3] for item in items]
        oldest = dict(sorted(zip(*held, strict=True), reverse=True))
        feeds = [each.position(oldest.get(at)) for at, each in enumerate(self._shuffled)]
        stored = {"draws": self._draws, "feeds": feeds, "held": held}
        return LanePosition(progress=progress, version_2=stored)
