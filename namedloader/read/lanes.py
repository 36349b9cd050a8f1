"""Reads a corpus: each task is the next batch of one lane."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, overload

from ..data.corpus import Lane, OpenCorpus
from ..data.division import RECORD_BITS
from ..data.feed import Item, Unreadable
from ..data.sources import FileSource
from ..resume.generators import derived
from ..resume.lanes import LaneReport
from ..resume.position import Task
from .batchers import MOST_SKIPPED_AT_ONCE, BadSample, Batch, Batcher, ByBudget, ByCount, Draw
from .draws import GeneratorWatch
from .packers import packer_for
from .reader import Read, Reader, is_none
from .records import Skipped, Start
from .status import PLACE, READING


class Ids(Sequence[object]):
    """The ids of a batch's samples, each made only if an error or `index=` asks for it."""

    def __init__(self, opened: OpenCorpus, items: list[Item]) -> None:
        self._opened, self._items = opened, items

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, at: int) -> object: ...
    @overload
    def __getitem__(self, at: slice) -> Ids: ...
    def __getitem__(self, at: int | slice) -> object:
        if isinstance(at, slice):
            return Ids(self._opened, self._items[at])
        return _id_of(self._opened, self._items[at])


def _id_of(opened: OpenCorpus, item: Item) -> int:
    return opened.id_of(item[1], item[2])


class _OpenLane(NamedTuple):
    lane: Lane
    batcher: Batcher


class LaneReader(Reader):
    """Opens each of its lanes at that lane's first task."""

    _report: LaneReport | None = None

    def restore(self, start: Start) -> None:
        corpus, lanes = self._recipe.corpus, start.lanes
        assert corpus is not None and lanes is not None
        self._plan, self._positions = lanes.plan, lanes.positions
        self._weights = lanes.stages[-1].weights
        live = {n: position for n, position in lanes.positions.items() if not position.has_ended}
        self._opened = OpenCorpus(corpus, lanes.plan, self._recipe.shuffles_corpus, live)
        self._open: dict[int, _OpenLane] = {}
        self._ended: set[int] = set()
        self._report = None

    def _opened_lane(self, number: int) -> _OpenLane:
        recipe, position = self._recipe, self._positions[number]
        lane = Lane(self._opened, number, position, self._weights)
        id_of, batcher = functools.partial(_id_of, self._opened), Batcher()
        if recipe.packing is not None:
            batcher = packer_for(recipe.packing, recipe.batch_size or 1, recipe.drop_last, id_of)
        elif recipe.sizing is not None:
            batcher = ByBudget(recipe.sizing, derived(self._plan.seed, number) % 2**32, id_of)
        else:
            batcher = ByCount(recipe.batch_size or 1, recipe.drop_last)
        batcher.restore(lane.held, position.progress)
        lane.held = []
        return _OpenLane(lane, batcher)

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        return self._host.seeding(derived(self._plan.seed, task.number))

    def read(self, task: Task) -> Read | None:
        turn, number = divmod(task.number, self._plan.count)
        self._host.status[PLACE], self._report = READING, None
        if number in self._ended:
            return None
        if number not in self._open:
            self._open[number] = self._opened_lane(number)
        lane, batcher = self._open[number]
        skipped, files = list[Skipped](), list[tuple[str, int]]()
        batch = self._next_batch(lane, batcher, skipped, files)
        has_ended = batch is None and not skipped
        position = lane.position(batcher.held)._replace(
            turns=turn + 1, has_ended=has_ended, progress=batcher.progress
        )
        self._report = LaneReport(number, position, self._counts(batch), tuple(files))
        if has_ended:
            self._ended.add(number)
            del self._open[number]
            return None
        if batch is None:
            return Read((), (), skipped=skipped)
        return Read(batch.samples, Ids(self._opened, batch.items), skipped=skipped or None)

    def _next_batch(
        self, lane: Lane, batcher: Batcher, skipped: list[Skipped], files: list[tuple[str, int]]
    ) -> Batch | None:
        opened, may_skip = self._opened, self._recipe.may_skip
        draw = functools.partial(_refusing_none, lane.draw, opened) if may_skip else lane.draw
        while len(skipped) < MOST_SKIPPED_AT_ONCE:
            try:
                return batcher.next_batch(draw)
            except BadSample as bad:
                index, error = bad.index, bad.error
            except Unreadable as unreadable:
                source, spot = unreadable.source, unreadable.failure.spot
                index, error = opened.id_of(source, spot), opened.explained(unreadable)
                if isinstance(opened.sources[source], FileSource):
                    files.append((f"{source}:{spot >> RECORD_BITS}", len(skipped)))
            if not may_skip:
                raise error
            skipped.append(Skipped(index, error))
        return None

    def _counts(self, batch: Batch | None) -> dict[str, tuple[int, int]]:
        names = self._opened.corpus.names
        if batch is None or not names[0]:
            return {}
        samples, elements = [0] * len(names), [0] * len(names)
        for item in batch.items[batch.continued :]:
            samples[item[1]] += 1
        for item, size in zip(batch.items, batch.sizes, strict=False):
            elements[item[1]] += size
        return dict(zip(names, zip(samples, elements, strict=True), strict=True))

    def snapshot(self) -> None:
        return None

    def lane_report(self) -> LaneReport | None:
        return self._report

    def watch(self) -> GeneratorWatch:
        return GeneratorWatch(self._recipe)

    def dataset_indices(self, read: Read) -> Sequence[object]:
        return read.indices


def _refusing_none(draw: Draw, opened: OpenCorpus) -> Item | None:
    item = draw()
    if item is not None and item[0] is None:
        index = _id_of(opened, item)
        raise BadSample(index, is_none(index))
    return item
