"""Reads a corpus. Each task asks for the next batch of one lane.

A lane makes only whole batches. Once all of a rank's lanes have ended, the samples that they still
hold are joined and batched by one worker, so that the rank has at most one short batch.
"""

from __future__ import annotations

import contextlib
import math
from contextlib import AbstractContextManager

from ..collate.budget import Budget, Sizing
from ..collate.pieces import Pieces
from ..rng.generators import derived
from ..rng.seeding import SampleSeeds
from ..sources.encoding import Decoder, encoded
from ..sources.host import UNSEEDED
from ..sources.kinds import CorpusSource
from ..sources.lane import BaseLane, Lane, Measure, Sources, measure_by
from ..sources.lanes_version_2 import OldLane
from ..sources.samples import Batch, Counts, Item, Read
from ..sources.shard_files import size_of
from ..sources.status import PLACE, READING
from ..state.lane_position import FIRST_JOINED_TURN, Held, Joining, LanePosition, LaneReport, Rest
from ..state.position import Start, Task
from .batchers import Batcher
from .reader import Reader

# If a lane's last samples are larger than this, they are read again instead of being sent.
_MOST_SENT_BYTES = 1 << 28
_JOINED = -1  # In the place of a lane's number.


class LaneReader(Reader):
    """Opens its lanes at the first task, and again after an error that is no sample's own."""

    _source: CorpusSource
    _cheap_state_seconds = math.inf  # A lane's task cannot be run again to catch up with a state.
    _sources: Sources | None = None
    _report: LaneReport | None = None

    def restore(self, start: Start) -> None:
        self.close()
        super().restore(start)
        assert start.lanes is not None
        self._lanes, self._positions = start.lanes, dict(start.lanes.positions)

    def close(self) -> None:
        if self._sources is not None:
            self._sources.close()
        self._sources, self._report = None, None
        self._open: dict[int, BaseLane] = {}
        self._batchers: dict[int, Batcher] = {}
        self._items: dict[Held, Item] = {}  # The held samples of lanes that have had no task yet.

    def _opened_sources(self) -> Sources:
        """All lanes are opened together, so that they can share their scans."""
        if self._sources is None:
            lanes = self._lanes._replace(positions=self._positions)
            sources = self._sources = Sources(
                self._source, self._host, lanes, self._batching.max_skipped > 0, self._measure()
            )
            kind = Lane if lanes.plan.version_2 is None else OldLane
            live = {
                n: position for n, position in self._positions.items() if not position.has_ended
            }
            self._open = {n: kind(sources, n, position) for n, position in live.items()}
            self._items = sources.made_again([each for p in live.values() for each in p.held])
        return self._sources

    def _measure(self) -> Measure | None:
        by, packing = self._source.corpus.by, self._batching.packing
        if packing is not None and by == packing.pack.dim:
            return Pieces(packing).size
        return None if by is None else measure_by(Sizing(Budget(by, 1), self._batching.collator))

    def _batcher(self, number: int, position: LanePosition, keeps_rest: bool) -> Batcher:
        lane, plan = self._open[_JOINED if position.has_ended else number], self._lanes.plan
        batcher = self._batching.new_batcher(lane, derived(plan.seed, number) % 2**32)
        is_present = plan.version_2 is None
        batcher.keeps_rest = keeps_rest and is_present
        batcher.spreads = self._source.shuffles and is_present
        # A sample that has been cut goes on first.
        held = sorted((h for h in position.held if h in self._items), key=lambda h: not h.used)
        used = tuple(each.used for each in held if each.used)
        batcher.restore(lane.open() + [self._items.pop(h) for h in held], used or position.progress)
        return batcher

    def _join(self, sources: Sources, number: int, joining: Joining) -> None:
        # After a restart, the joined samples may be further along than the task says.
        position = max(joining.position, self._positions[number], key=lambda each: each.turns)
        names, sent = self._source.corpus.names, dict[tuple[object, ...], Item]()
        for rest in joining.rests:
            items: list[Item] = rest if isinstance(rest, list) else Decoder()(rest)
            sent |= {(names[item[1]], *item[3]): item for item in items}
        for source in sources.each:
            source.adopt(position.block_states)
        self._items |= {each: sent[each[:-1]] for each in position.held if each[:-1] in sent}
        self._items |= sources.made_again([each for each in position.held if each[:-1] not in sent])
        self._open[_JOINED] = BaseLane(sources, position)
        self._batchers[_JOINED] = self._batcher(number, position, keeps_rest=False)

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        if not self._source.seeds_reads:
            return UNSEEDED
        plan = self._lanes.plan
        seed = derived(plan.seed, task.number, *[plan.deals] * (plan.deals > 0))
        self._host.sample_seeds = SampleSeeds(derived(seed, "samples"))
        return self._host.seeding(seed)

    def read(self, task: Task) -> Read | None:
        self._host.status[PLACE], self._report, self._has_read = READING, None, True
        try:
            return self._read(task)
        except Exception:
            self.close()
            raise

    def _read(self, task: Task) -> Read | None:
        (turn, number), sources = (
            divmod(task.number, self._lanes.plan.count),
            self._opened_sources(),
        )
        key = _JOINED if turn >= FIRST_JOINED_TURN else number
        if key == _JOINED and key not in self._open:
            self._join(sources, number, task.indices)
        if key != _JOINED and key not in self._open:
            return None
        if key not in self._batchers:
            self._batchers[key] = self._batcher(key, self._positions[key], keeps_rest=True)
        lane, batcher = self._open[key], self._batchers[key]
        lane.broken = []
        read, batch = batcher.read()
        if read is not None and read.error is not None:
            return read
        if batch is not None:
            lane.read_ahead()
        has_ended, held = read is None or key == _JOINED, batcher.held
        position = lane.position(held, batcher.progress, batcher.counts_used)
        position = self._positions[number] = position._replace(turns=turn + 1, has_ended=has_ended)
        is_ending = read is None and key != _JOINED
        rest, reads = self._sendable(held) if is_ending else None, sources.reads()
        self._report = LaneReport(number, position, tuple(lane.broken), rest, reads)
        self._counts = self._counted(batch)
        if self._source.state_holder is not None:
            states = [each for p in self._positions.values() for each in p.block_states]
            for source in sources.each:
                source.keep_states(states)
        if is_ending:
            self._open.pop(key).close()
            del self._batchers[key]
        return read

    def _sendable(self, items: list[Item]) -> Rest | None:
        if not self._host.is_private:
            return items
        if items and sum(size_of(item[0]) for item in items) <= _MOST_SENT_BYTES:
            with contextlib.suppress(Exception):  # A sample need not be picklable.
                return encoded(items, "sample", 0)
        return None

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
