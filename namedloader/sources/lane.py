"""A lane of a corpus: a cursor that takes its samples from the sources, by their weights."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence

from ..collate.budget import Sizing
from ..errors import START_AFRESH
from ..rng.generators import derived
from ..state.lane_position import (
    GOLDEN,
    RECORD_BITS,
    WHOLE,
    Held,
    LanePosition,
    Lanes,
    SourcePlace,
)
from .calls import Calls
from .file_ranges import FileSource
from .host import Host
from .kinds import CorpusSource
from .ranges import BadSample, BrokenFiles, Passes, RangeSource
from .row_ranges import RowSource
from .samples import Cursor, EndOfTask, Item, Read, Skipped, is_none
from .shard_files import Files

# Takes a sample and a function that gives its index, and returns its size along `Mix(by=)`.
Measure = Callable[[object, Callable[[], object]], int]

# A source is given up after so many passes for each lane that have had no good sample.
_MOST_EMPTY_PASSES = 64


class Sources:
    """The sources of a corpus, opened for the lanes that one worker reads in one epoch."""

    def __init__(
        self,
        source: CorpusSource,
        host: Host,
        lanes: Lanes,
        may_skip: bool,
        measure: Measure | None,
    ) -> None:
        self.lanes, self.may_skip, self.measure = lanes, may_skip, measure
        corpus = self.corpus = source.corpus
        divided = corpus if lanes.keys is None else corpus._replace(sources=(lanes.keys,))
        calls = Calls(source.concurrent_reads) if source.concurrent_reads else None
        self.each: list[RangeSource] = []
        for number, each in enumerate(corpus.sources):
            passes = Passes(divided, number, lanes.plan, source.shuffles)
            self.each.append(
                FileSource(passes, host, source.seeds_reads, corpus.ending.may_repeat)
                if isinstance(each, Files)
                else RowSource(passes, source, host, lanes, calls)
            )

    def close(self) -> None:
        for each in self.each:
            each.close()

    def reads(self) -> tuple[int, int]:
        """Return how many records the user's `read` has given, and how many a lane has kept."""
        totals = [s.totals for s in self.each if isinstance(s, FileSource) and s.files.read]
        return sum(each.read for each in totals), sum(each.kept for each in totals)

    def made_again(self, held: Sequence[Held]) -> dict[Held, Item]:
        items: dict[Held, Item] = {}
        for source in self.each:
            own = [each for each in held if each.source == source.passes.name]
            try:
                made = source.made_again(own)
            except BadSample as bad:
                index = self.corpus.index_of(source.passes.number, bad.key)
                raise RuntimeError(
                    f"the corpus has changed since the state was saved: sample {index!r} raises "
                    f"{bad.error!r}. Give it the data that it had. {START_AFRESH}"
                ) from bad.error
            items |= zip(own, map(self.labelled, made), strict=True)
        return items

    def labelled(self, item: Item) -> Item:
        return self.corpus.labelled(item[0], item[1]), *item[1:]


class BaseLane(Cursor):
    """A cursor that gives no samples, and only says where the samples that it is given lie."""

    has_ended = True

    def __init__(self, sources: Sources, position: LanePosition) -> None:
        super().__init__(sources.may_skip)
        self._sources, self._corpus, self._start = sources, sources.corpus, position
        # The samples of a source that has been removed wait, in case that source comes back.
        self._parked = [each for each in position.held if each.source not in self._corpus.names]
        self.broken: list[tuple[str, int, int]] = []  # Of the present task.

    def open(self) -> list[Item]:
        """Check the sources, and return any held samples that the position does not list."""
        return []

    def next(self) -> Item | None:
        return None

    def index_of(self, item: Item) -> object:
        return self._corpus.index_of(item[1], item[2])

    def read_ahead(self) -> None:
        """Do a part of the reading that the coming batches need."""

    def close(self) -> None:
        """Drop what has been read ahead."""

    def _places(self) -> dict[str, SourcePlace] | None:
        return self._start.sources

    def position(
        self, items: Sequence[Item], progress: tuple[int, ...], counts_used: bool
    ) -> LanePosition:
        """The last two arguments are those of the batcher that holds the items."""
        used, progress = (progress, ()) if counts_used else ((), progress)
        names, places, states = self._corpus.names, self._places(), []
        held = [Held(names[item[1]], *item[3]) for item in items]
        held[: len(used)] = [each._replace(used=n) for each, n in zip(held, used, strict=False)]
        for source in self._sources.each:
            if isinstance(source, RowSource) and source.has_own_state:
                name = source.passes.name
                ranges = (places or {}).get(name, SourcePlace()).ranges
                rows = [(each.pass_number, each.record) for each in held if each.source == name]
                rows += [(each.pass_number, each.files[0].start) for each in ranges if each.files]
                states += source.block_states(rows)
        return LanePosition(0, False, places, (*held, *self._parked), progress, tuple(states))

    def _report_broken(self, source: int, failures: list[BadSample]) -> EndOfTask:
        """The task then has no batch, so that none is lost if the loop gets an error instead."""
        for bad in failures:
            assert isinstance(bad.key, int)
            self.broken.append(
                (self._corpus.names[source], bad.key >> RECORD_BITS, len(self.skipped))
            )
            self.skipped.append(Skipped(self._corpus.index_of(source, bad.key), bad.error))
        return EndOfTask(Read((), ()))

    def _report_empty(self, source: int) -> EndOfTask:
        self.has_ended = True
        error = ValueError(
            f"the source {self._corpus.names[source]!r} has no samples that can be read. Remove "
            "it, or give it the weight 0."
        )
        return EndOfTask(Read((), (), error=error))


class Lane(BaseLane):
    """Takes each sample from the source that has had least so far, for its weight."""

    def __init__(self, sources: Sources, number: int, position: LanePosition) -> None:
        super().__init__(sources, position)
        names, plan = self._corpus.names, sources.lanes.plan
        places = [(position.sources or {}).get(name, SourcePlace()) for name in names]
        self._cursors = [s.cursor(number, p) for s, p in zip(sources.each, places, strict=True)]
        self._sizes, self._counts = [p.size for p in places], [p.samples for p in places]
        self._weights = [sources.lanes.stages[-1].weights[name] for name in names]
        # The lanes are ahead of a source's share by different parts of a sample, which cancel out.
        self._leads = [(derived(plan.seed, n) + number * GOLDEN) % WHOLE / WHOLE for n in names]
        self._due = sorted(self._turn(at) for at, weight in enumerate(self._weights) if weight)
        self._empty_passes = [0] * len(names)
        self.has_ended = self._is_at_end()

    def _turn(self, at: int) -> tuple[float, int]:
        size, count = self._sizes[at], self._counts[at]
        return (size + self._leads[at] * (size / count if count else 1)) / self._weights[at], at

    def _is_at_end(self) -> bool:
        return self._corpus.has_ended((each.is_through for each in self._cursors), self._weights)

    def open(self) -> list[Item]:
        for cursor in self._cursors:
            cursor.open()
        return []

    def read_ahead(self) -> None:
        for cursor in self._cursors:
            cursor.read_ahead()

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()

    def next(self) -> Item | None:
        while not self.has_ended:
            at = self._due[0][1]
            try:
                if (item := self._cursors[at].next()) is None:
                    self._after_range(at)
                elif item[0] is None and self.may_skip:
                    self.reject(index := self.index_of(item), is_none(index))
                else:
                    return self._counted(item) if self._corpus.names[0] else item
            except BadSample as bad:
                self.reject(self._corpus.index_of(at, bad.key), bad.error)
            except BrokenFiles as broken:
                raise self._report_broken(at, broken.failures) from None
        return None

    def _counted(self, item: Item) -> Item:
        at, size = item[1], 1
        if (measure := self._sources.measure) is not None:
            try:
                size = max(measure(item[0], lambda: self.index_of(item)), 1)
            except Exception as error:
                raise BadSample(item[2], error) from None
        self._sizes[at] += size
        self._counts[at] += 1
        self._empty_passes[at] = 0
        if len(self._due) > 1:
            heapq.heapreplace(self._due, self._turn(at))
        return self._sources.labelled(item) if self._corpus.labels[at] else item

    def _after_range(self, at: int) -> None:
        cursor, name, lanes = self._cursors[at], self._corpus.names[at], self._sources.lanes
        self.has_ended = self._is_at_end()
        if cursor.ranges or not name:
            return
        self._empty_passes[at] += 1
        is_hopeless = self._empty_passes[at] > _MOST_EMPTY_PASSES * lanes.plan.count
        if is_hopeless or not (self._counts[at] or self._sources.each[at].has_samples()):
            raise self._report_empty(at)
        if not self.has_ended:
            cursor.begin_pass()

    def _places(self) -> dict[str, SourcePlace]:
        found = zip(self._corpus.names, self._cursors, self._sizes, self._counts, strict=True)
        places = {name: SourcePlace(c.left(), c.next_pass, *sums) for name, c, *sums in found}
        return (self._start.sources or {}) | places


def measure_by(sizing: Sizing) -> Measure:
    return lambda sample, index: sizing.sizes_of(sample, index())[0]
