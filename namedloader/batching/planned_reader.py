"""Reads the batches of a dataset that is packed with `sizes=`, whose rows come with each task."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ..collate.context import CollateError
from ..collate.packed import PackCollate, PackedSamples
from ..collate.pieces import Pieces, piece_of, too_long
from ..collate.row_layout import Row
from ..sources.kinds import PlannedSource
from ..sources.rows import BatchReader, RowReader
from ..sources.samples import Read, Skipped, is_none
from ..state.position import Task
from .indexed_reader import IndexedReader, spread


@dataclasses.dataclass(slots=True)
class _Part:
    """What a batch has of one sample, and how much of that lies in each row, by the row's place."""

    index: int
    start: int
    stop: int
    rows: list[tuple[int, int]]


def _parts(rows: Sequence[Row]) -> list[_Part]:
    parts: list[_Part] = []
    for place, row in enumerate(rows):
        for index, start, stop in row:
            if not (start and parts and (parts[-1].index, parts[-1].stop) == (index, start)):
                parts.append(_Part(index, start, stop, []))
            parts[-1].stop = stop
            parts[-1].rows.append((place, stop - start))
    return parts


class _PlannedRows:
    """Reads each sample of some rows once, and cuts from it what those rows hold."""

    def __init__(self, reader: RowReader, collator: PackCollate, may_skip: bool) -> None:
        self._reader, self._may_skip = reader, may_skip
        self._pieces, self._pack = Pieces(collator), collator.pack
        self._sizes = np.asarray(collator.pack.sizes)

    def close(self) -> None:
        self._reader.close()

    def expect(self, ticket: Hashable, rows: Sequence[Row], one_by_one: bool = False) -> None:
        self._reader.expect(ticket, [part.index for part in _parts(rows)])

    def read(self, ticket: Hashable, rows: Sequence[Row], one_by_one: bool = False) -> Read:
        parts = _parts(rows)
        keys, places = [part.index for part in parts], [part.rows[0][0] for part in parts]
        read = self._reader.read_each(ticket, keys, keys, places)
        if read.error is not None:
            return read
        samples, indices, skipped = PackedSamples(), list[object](), list[Skipped]()
        samples.sizes, samples.filled = [], [0] * len(rows)
        for at, (part, sample) in enumerate(zip(parts, read.samples, strict=True)):
            try:
                if sample is None:
                    raise (read.failures or {}).pop(at, None) or is_none(part.index)
                samples.append(self._cut(sample, part))
            except Exception as error:
                if not self._may_skip:
                    return Read((), keys, error=error)
                skipped.append(Skipped(part.index, error))
                continue
            indices.append(part.index)
            samples.sizes.append(part.stop - part.start)
            for place, size in part.rows:
                samples.filled[place] += size
        return Read(samples, indices, skipped or None)

    def _cut(self, sample: object, part: _Part) -> object:
        pack, index, planned = self._pack, part.index, int(self._sizes[part.index])
        if pack._refuses(planned):
            raise too_long(pack, index, planned)
        if part.stop - part.start == planned:
            size = self._pieces.size(sample, lambda: index)
        else:
            size, axes = self._pieces.measure(sample, index)
            sample = piece_of(sample, axes, slice(part.start, part.stop))
        if size != planned:
            error = CollateError(
                f"sample {index} has size {size} along {pack.dim!r}, but Pack's sizes= gives "
                f"{planned}. Measure the samples as the dataset returns them, or drop sizes=."
            )
            error.index = index
            raise error
        return sample


class PlannedReader(IndexedReader):
    _source: PlannedSource

    def _opened(self, reader_of: Callable[..., RowReader]) -> BatchReader:
        assert self._batching.packing is not None
        reader = reader_of(self._source.dataset, goes_on=True)
        return _PlannedRows(reader, self._batching.packing, self._batching.max_skipped > 0)

    def substitutes(self, task: Task) -> Iterator[Task]:
        """Each task has one sample's beginning in every row."""
        pack = self._source.pack
        sizes = np.asarray(pack.sizes)
        for index in spread(len(sizes)):
            row = ((index, 0, min(int(sizes[index]), pack.length)),)
            yield task._replace(indices=[row] * len(task.indices))
