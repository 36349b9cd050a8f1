"""Reads the rows of a map-style dataset under `concurrent_reads=`.

The calls begin as soon as their keys are known, and their results are taken in order. Everything
that follows the read is therefore the same as without the option.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ..errors import DatasetFault
from ..foreign.open_files import require_no_unguarded_file
from ..foreign.transforms import TransformSeeder
from ..rng.accessors import generator_accessor
from ..rng.seeding import global_marks
from .calls import Call, Calls, Result
from .deferred import Deferred, has_transform, read_deferred
from .host import Abandoned, Host
from .rows import Places, RowReader, is_listed, note_index
from .samples import Read
from .status import PLACE, READING

Waiting = Callable[[], None] | None

# How often a reader that waits for a sample looks for new tasks, and for the end of the loop.
_POLL_SECONDS = 0.005


class ConcurrentRowReader(RowReader):
    """Reads the rows of this batch, and of the batches that it expects, at the same time.

    :param while_waiting: is called again and again while a row is late, and may call `expect`.
        Without it, an error waits for the batch's other calls, so that none is left running.
    """

    def __init__(
        self, dataset: Any, host: Host, goes_on: bool, calls: Calls, while_waiting: Waiting
    ) -> None:
        super().__init__(dataset, host, goes_on)
        self._calls, self._while_waiting, self._batches = calls, while_waiting, 0
        self._begun: dict[Hashable, list[Call]] = {}
        self._defers, self._seeder = (
            host.must_repeat and has_transform(dataset),
            TransformSeeder(dataset),
        )
        weakref.finalize(self, _cancel, self._begun.values())

    def close(self) -> None:
        _cancel(self._begun.values())

    def expect(self, ticket: Hashable, keys: Any, one_by_one: bool = False) -> None:
        if ticket not in self._begun:
            dataset, inner = self._way_to(keys, one_by_one)
            method = dataset.__getitems__ if inner is None else dataset.__getitem__
            if self._defers and inner is not None:
                method = functools.partial(read_deferred, dataset)
            arguments = [keys] if inner is None else inner
            self._begun[ticket] = self._calls.start(method, arguments, self._to_watch)
            self._to_watch -= len(arguments)

    def read(
        self,
        ticket: Hashable,
        keys: Any,
        indices: Any = None,
        places: Places = None,
        one_by_one: bool = False,
    ) -> Read:
        keys = keys if is_listed(keys) or getattr(self._base, "__getitems__", None) else list(keys)
        indices, self._batches = keys if indices is None else indices, self._batches + 1
        before = self._generator_states()
        self.expect(ticket, keys, one_by_one)
        calls = self._begun[ticket]
        try:
            self._look_around()
            if self._way_to(keys, one_by_one)[1] is None:
                read = self._whole(calls[0], keys, indices, places)
            else:
                read = self._samples(calls, indices, places)
        except Abandoned as error:
            return Read((), indices, error=error)
        finally:
            _cancel([self._begun.pop(ticket)])
        if self._batches == 1 and self._calls.count > 1:  # It may open its file at the first read.
            require_no_unguarded_file(self._dataset, "concurrent_reads=")
        if before != self._generator_states():
            raise DatasetFault(
                "the dataset draws random numbers, which concurrent_reads= makes it do in no fixed "
                "order, so seed= cannot repeat its batches. Draw them in the transform= of Records "
                "or Cached, as in Cached(dataset, limit=0, transform=augment), or in "
                "batch_transform=."
            )
        return self._finished(read) if self._defers and read.error is None else read

    def _generator_states(self) -> object:
        if not self._host.must_repeat:
            return None
        own = [generator_accessor(each).peek() for each in self._seeder.generators()]
        return global_marks(), own

    def _finished(self, read: Read) -> Read:
        """Run the transforms here, in order and under the batch's seed."""
        failures = read.failures = read.failures or {}
        for at, sample in enumerate(read.samples if type(read.samples) is list else ()):
            if type(sample) is Deferred:
                try:
                    read.samples[at] = sample.finish(sample.record)
                except Exception as error:
                    note_index(error, read.indices[at])
                    if not self._goes_on:
                        return Read((), read.indices, error=error)
                    read.samples[at], failures[at] = None, error
        return read

    def _look_around(self) -> None:
        if self._while_waiting is not None:
            self._while_waiting()

    def _result(self, call: Call) -> Result:
        while (result := call.wait(_POLL_SECONDS)) is None:
            self._look_around()
        if result.error is None or isinstance(result.error, Exception):
            return result
        raise result.error

    def _samples(self, calls: list[Call], indices: Any, places: Places) -> Read:
        status, timer = self._host.status, self._host.timer
        results, failures = list[Result](), dict[int, Exception]()
        for status[PLACE], call in zip(places or itertools.count(), calls, strict=False):
            at, result = len(results), self._result(call)
            results.append(result)
            if isinstance(result.error, Exception):
                note_index(result.error, indices[at])
                if not self._goes_on or isinstance(result.error, DatasetFault):
                    if self._while_waiting is None:  # The dataset's state may be asked for next.
                        deque(map(self._result, calls), maxlen=0)
                    return Read((), indices, error=result.error)
                failures[at] = result.error
        if any(call.witness for call in calls):
            self._require_unchanged(calls)
        stamps = [0.0, *itertools.accumulate(result.seconds for result in results)]
        timer.note_batch(stamps, indices)
        timer.call_seconds += stamps[-1]
        return Read([result.value for result in results], indices, failures=failures)

    def _require_unchanged(self, calls: list[Call]) -> None:
        if len(calls) == 1 and self._batches == 1:  # Only a later call can overwrite this sample.
            for later in list(self._begun.values())[1:2]:
                deque(map(self._result, later[:1]), maxlen=0)
        for call in calls:
            if call.witness is not None:
                call.witness.require_unchanged("the dataset")

    def _whole(self, call: Call, keys: Any, indices: Any, places: Places) -> Read:
        self._host.status[PLACE] = READING
        samples, error, seconds = self._result(call)
        if isinstance(error, Exception):
            return self._traced(error, keys, indices, places)
        self._host.timer.note(indices, seconds)
        self._host.timer.call_seconds += seconds
        return Read(samples, indices)

    def _get_items(self, keys: Sequence[object]) -> object:
        value, error, _ = self._result(self._calls.start(self._dataset.__getitems__, [keys])[0])
        if error is not None:
            raise error
        return value


def _cancel(batches: Iterable[list[Call]]) -> None:
    for call in itertools.chain.from_iterable(batches):
        call.cancel()


def row_reader(
    dataset: object,
    host: Host,
    calls: Calls | None,
    while_waiting: Waiting = None,
    *,
    goes_on: bool,
    by_column: bool = False,
) -> RowReader:
    if calls is None:
        return RowReader(dataset, host, goes_on, by_column)
    return ConcurrentRowReader(dataset, host, goes_on, calls, while_waiting)
