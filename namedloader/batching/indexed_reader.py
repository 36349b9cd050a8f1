"""Reads the batches of a map-style dataset, whose indices come with each task."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from ..sources.calls import Calls
from ..sources.concurrent_rows import row_reader
from ..sources.host import UNSEEDED, Coming, Host
from ..sources.kinds import Source
from ..sources.rows import BatchReader, RowReader, is_listed
from ..sources.samples import Read, Skipped
from ..state.position import Start, Task
from .reader import Batching, Reader
from .size_watch import check_sizes

_MOST_SUBSTITUTES = 100


class IndexedReader(Reader):
    """Hands each task's indices to the row reader, and leaves out the bad samples."""

    _cheap_state_seconds = 0.0002  # About what a small batch costs.
    _rows: BatchReader | None = None
    _last_good: Sequence[object] = ()  # An index that can serve as filler, if keys are not numbers.

    def __init__(self, source: Source, batching: Batching, host: Host) -> None:
        super().__init__(source, batching, host)
        self._calls = Calls(source.concurrent_reads) if source.concurrent_reads else None

    def restore(self, start: Start) -> None:
        self.close()
        source, batching, host = self._source, self._batching, self._host
        # A reference to this reader would be a cycle, which keeps the dataset until a collection.
        begin = functools.partial(_begin_coming, host.coming, batching, weakref.ref(self))
        while_waiting = begin if source.overlaps_batches else None
        self._rows = self._opened(
            functools.partial(row_reader, host=host, calls=self._calls, while_waiting=while_waiting)
        )
        super().restore(start)

    def _opened(self, reader_of: Callable[..., RowReader]) -> BatchReader:
        goes_on, by_column = self._batching.max_skipped > 0, self._batching.collator is not None
        return reader_of(self._source.dataset, goes_on=goes_on, by_column=by_column)

    def close(self) -> None:
        if self._rows is not None:
            self._rows.close()

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        if task.seed is None:
            return UNSEEDED
        indices = self._source.keys_of(task) if self._batching.is_batched else [task.indices]
        return self._host.seeding(task.seed, indices)

    def read(self, task: Task) -> Read:
        self._has_read = True
        sizing, indices = self._batching.sizing, task.indices
        if sizing is None or not sizing.beyond or sizing.beyond.isdisjoint(indices):
            return self._read(task.number, indices)
        assert sizing.sizes is not None
        refusals = {i: sizing.refusal(i, sizing.sizes[i]) for i in indices if i in sizing.beyond}
        if not self._batching.max_skipped:
            return Read((), indices, error=refusals[min(refusals)])
        within = [index for index in indices if index not in refusals]
        read = self._read(task.number, within) if within else Read((), ())
        beyond = [Skipped(index, refusals[index]) for index in indices if index in refusals]
        read.skipped = beyond + (read.skipped or [])
        return read

    def _read(self, number: int, indices: object) -> Read:
        rows, batching = self._rows, self._batching
        assert rows is not None
        if batching.is_batched:
            read = rows.read(number, indices)
        else:
            read = rows.read(number, [indices], one_by_one=True)
        if (
            batching.max_skipped
            and type(read.samples) is list
            and self.dataset_indices(read) is not None
        ):
            read.skip_nones()
            self._last_good = read.indices[:1] if len(read.indices) else self._last_good
        return read

    def substitutes(self, task: Task) -> Iterator[Task]:
        """Each task repeats one sample from anywhere in the dataset, the same in every worker."""
        batching = self._batching
        for index in [*self._spread_indices(), *self._last_good]:
            yield task._replace(
                indices=[index] * (batching.batch_size or 1) if batching.is_batched else index
            )

    def _spread_indices(self) -> Sequence[int]:
        dataset = self._source.dataset
        return spread(len(dataset) if hasattr(dataset, "__len__") else 0)

    def dataset_indices(self, read: Read) -> Sequence[object] | None:
        samples, indices = read.samples, read.indices
        is_sized = hasattr(samples, "__len__") and hasattr(indices, "__len__")
        # __getitems__ may return another number of samples than it was asked for.
        return indices if is_sized and len(samples) == len(indices) else None

    def check_batch(self, read: Read, batch: object) -> None:
        sizing = self._batching.sizing
        if sizing is not None and sizing.counts_elements and self.dataset_indices(read) is not None:
            check_sizes(sizing, batch, read.samples, read.indices, self._host.context)


def spread(length: int) -> range:
    """Return a few indices from all over a dataset."""
    return range(0, length, 1 + length // _MOST_SUBSTITUTES)


def _begin_coming(coming: Coming, batching: Batching, reader: weakref.ref[IndexedReader]) -> None:
    """Begin the reads of the tasks that wait.

    Indices that are an iterator, or that the budget refuses, are left for their batch's turn.
    """
    if (waiting := reader()) is None or (rows := waiting._rows) is None:
        return
    beyond = set() if batching.sizing is None else batching.sizing.beyond
    for task in coming():
        if not batching.is_batched:
            rows.expect(task.number, [task.indices], one_by_one=True)
        elif is_listed(task.indices) and (not beyond or beyond.isdisjoint(task.indices)):
            rows.expect(task.number, task.indices)
