"""Reads a corpus. Each task asks for the next batch of one lane."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

from ..rng.generators import derived
from ..sources.host import UNSEEDED
from ..sources.kinds import CorpusSource
from ..sources.lane import Lane, open_ranges
from ..sources.ranges import Ranges
from ..sources.samples import Batch, Counts, Read
from ..sources.status import PLACE, READING
from ..state.lane_position import LaneReport
from ..state.position import Start, Task
from .batchers import Batcher
from .reader import Reader


class LaneReader(Reader):
    """Opens each of its lanes at that lane's first task."""

    _source: CorpusSource
    _cheap_state_seconds = math.inf  # A lane's task cannot be run again to catch up with a state.
    _ranges: Sequence[Ranges] = ()
    _report: LaneReport | None = None

    def restore(self, start: Start) -> None:
        self.close()
        super().restore(start)
        assert start.lanes is not None
        self._lanes, self._ranges = start.lanes, open_ranges(self._source, self._host, start.lanes)
        self._open: dict[int, tuple[Lane, Batcher]] = {}
        self._ended, self._report = set[int](), None

    def close(self) -> None:
        for ranges in self._ranges:
            ranges.close()

    def _opened_lane(self, number: int) -> tuple[Lane, Batcher]:
        lane = Lane(self._ranges, number, self._batching.max_skipped > 0)
        batcher = self._batching.new_batcher(lane, derived(self._lanes.plan.seed, number) % 2**32)
        batcher.restore(lane.held, self._lanes.positions[number].progress)
        lane.held = []
        return lane, batcher

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        if not self._source.seeds_reads:
            return UNSEEDED
        return self._host.seeding(derived(self._lanes.plan.seed, task.number))

    def read(self, task: Task) -> Read | None:
        turn, number = divmod(task.number, self._lanes.plan.count)
        self._host.status[PLACE], self._report, self._has_read = READING, None, True
        if number in self._ended:
            return None
        if number not in self._open:
            self._open[number] = self._opened_lane(number)
        lane, batcher = self._open[number]
        lane.failed_files = []
        read, batch = batcher.read()
        if read is None or read.error is None:
            position = lane.position(batcher.held)._replace(
                turns=turn + 1, has_ended=read is None, progress=batcher.progress
            )
            self._report = LaneReport(number, position, tuple(lane.failed_files))
            self._counts = self._counted(batch)
        if read is None:
            self._ended.add(number)
            del self._open[number]
        return read

    def source_counts(self, read: Read) -> Counts:
        return self._counts

    def _counted(self, batch: Batch | None) -> Counts:
        names = self._source.corpus.names
        if batch is None or not names[0]:
            return {}
        samples, elements = [0] * len(names), [0] * len(names)
        for item in batch.items[batch.continued :]:
            samples[item[1]] += 1
        for item, size in zip(batch.items, batch.sizes, strict=False):
            elements[item[1]] += size
        return dict(zip(names, zip(samples, elements, strict=True), strict=True))

    def lane_report(self) -> LaneReport | None:
        return self._report
