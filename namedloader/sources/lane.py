"""A lane of a corpus: a cursor that takes its samples from the sources, by their weights."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ..errors import START_AFRESH, add_note
from ..rng.generators import derived
from ..state.lane_position import LanePosition, Lanes, ShufflePosition, Stage
from .calls import Calls
from .corpus import Corpus, Files
from .division import GOLDEN, RECORD_BITS, WHOLE
from .host import Host
from .kinds import CorpusSource
from .mixed_rows import samples_in_order
from .ranges import FileRanges, Ranges, RowRanges
from .samples import Cursor, EndOfTask, Item, is_none
from .shuffle_window import ShuffledSource, Unreadable


def open_ranges(source: CorpusSource, host: Host, lanes: Lanes) -> list[Ranges]:
    """Open each source of a corpus, for the lanes that one worker reads in one epoch."""
    calls = Calls(source.concurrent_reads) if source.concurrent_reads else None
    return [
        (FileRanges if isinstance(each, Files) else RowRanges)(source, number, host, lanes, calls)
        for number, each in enumerate(source.corpus.sources)
    ]


class Lane(Cursor):
    """Chooses each sample's source in steps of the golden ratio, which keep the proportions.

    `held` has the samples that had been taken at the lane's position, and were in no batch yet.
    """

    def __init__(self, ranges: Sequence[Ranges], lane: int, may_skip: bool) -> None:
        super().__init__(may_skip)
        self._ranges, self._corpus, lanes = ranges, ranges[0].source.corpus, ranges[0].lanes
        position, weights, self._count = (
            lanes.positions[lane],
            lanes.stages[-1].weights,
            lanes.plan.count,
        )
        starts = position.sources or (ShufflePosition(),) * len(ranges)
        self._sources = [ShuffledSource(each, lane, starts[each.number]) for each in ranges]
        self._taken, self._phase = position.taken, derived(lanes.plan.seed, lane) % WHOLE
        # Each failed file of the present task, with its place among the skipped samples.
        self.failed_files: list[tuple[str, int]] = []
        tickets = list(zip(position.held_sources, position.held_ordinals, strict=True))
        found = [
            self._caught_up(at, start, {ordinal for source, ordinal in tickets if source == at})
            for at, start in enumerate(starts)
        ]
        self.held = [self._with_source(found[source][ordinal]) for source, ordinal in tickets]
        totals = list(itertools.accumulate(weights))
        self._bounds = [round(total / totals[-1] * WHOLE) for total in totals]
        self._weights = weights
        self.has_ended = self._is_at_end()

    def _is_at_end(self) -> bool:
        is_through = (source.pass_number > 0 for source in self._sources)
        return self._corpus.has_ended(is_through, self._weights)

    def index_of(self, item: Item) -> object:
        return self._ranges[item[1]].index_at(item[2])

    def next(self) -> Item | None:
        empty_passes = 0
        while not self.has_ended:
            at = bisect.bisect(self._bounds, (self._phase + self._taken * GOLDEN) % WHOLE)
            try:
                item = self._sources[at].next()
            except Unreadable as unreadable:
                empty_passes = 0
                self.reject(*self._explained(unreadable))
                continue
            if item is not None:
                self._taken, empty_passes = self._taken + 1, 0
                if item[0] is not None or not self.may_skip:
                    return self._with_source(item) if self._corpus.labels[at] else item
                self.reject(index := self.index_of(item), is_none(index))
                continue
            self.has_ended, empty_passes = self._is_at_end(), empty_passes + 1
            if empty_passes > self._count + 1:
                self.has_ended = True
                raise ValueError(
                    f"the source {self._corpus.names[at]!r} has no samples, so the Mix cannot "
                    "repeat it. Remove it, or give it the weight 0."
                )
        return None

    def _explained(self, unreadable: Unreadable) -> tuple[object, Exception]:
        """Return the bad sample's index and the source's own exception, and note a failed file."""
        (error, offset), ranges = unreadable.failure, self._ranges[unreadable.source]
        index = ranges.index_at(offset)
        if isinstance(ranges, FileRanges):
            self.failed_files.append(
                (f"{ranges.number}:{offset >> RECORD_BITS}", len(self.skipped))
            )
            advice = "Mend or remove that file, or pass max_skipped= to leave out the rest of it."
            add_note(error, f"Raised while reading {repr(index)[1:-1]}. {advice}")
        return index, error

    def position(self, held: Sequence[Item]) -> LanePosition:
        _, sources, _, ordinals = zip(*held, strict=True) if held else ((),) * 4
        oldest = dict(sorted(zip(sources, ordinals, strict=True), reverse=True))
        starts = tuple(source.position(oldest.get(at)) for at, source in enumerate(self._sources))
        return LanePosition(0, False, self._taken, starts, sources, ordinals)

    def _caught_up(self, at: int, position: ShufflePosition, held: set[int]) -> dict[int, Item]:
        cause = None
        try:
            if (items := self._sources[at].catch_up(position, held)) is not None:
                return items
            offset = max(position.end.offset - 1, position.start.offset)
            offset += position.end.pass_number * self._ranges[at].pass_stride
            fault = f"it has other samples near {self._ranges[at].index_at(offset)!r}"
        except Unreadable as unreadable:
            index, cause = self._explained(unreadable)
            fault = f"sample {index!r} raises {cause!r}"
        raise RuntimeError(
            f"the corpus has changed since the state was saved: {fault}. Give it the data that it "
            f"had. {START_AFRESH}"
        ) from cause

    def _with_source(self, item: Item) -> Item:
        return self._corpus.labelled(item[0], item[1]), *item[1:]


class CorpusDataset(IterableDataset[Any]):
    """Outside a `NamedDataLoader`, a corpus divides itself among the workers, unshuffled."""

    _corpus: Corpus

    def __iter__(self) -> Iterator[Any]:
        info, corpus = get_worker_info(), self._corpus
        number, count = (0, 1) if info is None else (info.id, info.num_workers)
        if corpus.has_only_rows:
            yield from samples_in_order(corpus, number, count)
            return
        source = CorpusSource(self, corpus=corpus, shuffles=False, seeds_reads=False)
        stage, plan = Stage(1, corpus.weights, 0), corpus.plan(count, None, False)
        ranges = open_ranges(source, Host(), Lanes(plan, (stage,), {number: LanePosition()}))
        lane = Lane(ranges, number, may_skip=False)
        try:
            for item in iter(lane.next, None):
                yield item[0]
        except EndOfTask as end:
            assert end.read.error is not None
            raise end.read.error from end.read.error.__cause__


def corpus_of(dataset: object) -> Corpus | None:
    """A subclass with its own `__iter__` is an ordinary stream, and has no corpus."""
    is_ours = getattr(type(dataset), "__iter__", None) is CorpusDataset.__iter__
    return dataset._corpus if is_ours and isinstance(dataset, CorpusDataset) else None
