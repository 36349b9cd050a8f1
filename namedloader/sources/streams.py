"""Reads a user's `IterableDataset`, which decides its own order and divides itself."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from time import perf_counter

from ..errors import add_note
from .host import Host
from .samples import Batch, Cursor, EndOfTask, Item, Read, is_none
from .status import PLACE


class StreamCursor(Cursor):
    """A sample's index is its position among the samples that this copy of the stream has given."""

    def __init__(self, iterator: Iterator[object], host: Host, may_skip: bool) -> None:
        super().__init__(may_skip)
        self._iterator, self._host = iterator, host
        self.count = 0  # How many samples the stream has been asked for, good or bad.

    def index_of(self, item: Item) -> object:
        return item[3]

    def indices_of(self, items: list[Item]) -> list[object]:
        return [item[3] for item in items]

    def next(self) -> Item | None:
        while not self.has_ended:
            index = self._host.status[PLACE] = self.count
            self.count = index + 1
            try:
                sample = next(self._iterator)
            except StopIteration:
                self.has_ended = True
            except Exception as error:
                self._require_skippable(error, Read((), range(index, index)))
                self.reject(index, error)
            else:
                if sample is not None:
                    return sample, 0, index, index
                self.reject(index, is_none(index))
        return None

    def take(self, items: list[Item], count: int) -> None:
        batch = self.next_batch([], count)
        items += zip(batch.samples, itertools.repeat(0), batch.indices, batch.indices)

    def next_batch(self, items: list[Item], count: int) -> Batch:
        """A bad sample counts as one of the `count`, so it leaves its batch short.

        A stored position counts batches, so this must not change.
        """
        status, timer, iterator = self._host.status, self._host.timer, self._iterator
        samples: list[object] = []
        failures: dict[int, Exception] = {}
        first, stamps, is_timed = self.count, [perf_counter()], timer.timed_batches > 0
        for status[PLACE] in range(first, first if self.has_ended else first + count):
            try:
                samples.append(next(iterator))
            except StopIteration:
                self.has_ended = True
                break
            except Exception as error:
                before = Read(samples, range(first, first + len(samples)), failures=failures)
                self.count = first + len(samples) + 1
                self._require_skippable(error, before)
                failures[len(samples)] = error
                samples.append(None)
            if is_timed:
                stamps.append(perf_counter())
        self.count = first + len(samples)
        indices = range(first, self.count)
        if samples:
            timer.note_batch(stamps, indices)
        if not self.may_skip:
            return Batch((), samples, indices)
        (read := Read(samples, indices, failures=failures)).skip_nones()
        self.skipped += read.skipped or ()
        return Batch((), read.samples, read.indices)

    def _require_skippable(self, error: Exception, before: Read) -> None:
        add_note(error, f"The stream raised this for its sample {self.count - 1}.")
        # A generator that has raised is over, and skipping would hide the rest of it.
        if not self.may_skip or inspect.isgenerator(self._iterator):
            raise EndOfTask(Read((), (), error=error, before_error=before)) from None
