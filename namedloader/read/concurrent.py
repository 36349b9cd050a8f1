"""Reads a map-style dataset under `concurrent_reads=`.

Calls begin as soon as their task is known, and their results are taken in order. So all that
follows the read is as it is without the option.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import add_note
from ..resume.accessors import GLOBALS
from ..resume.position import Task
from ..wrappers import inner_indices
from .calls import Call, Calls, Method, Result
from .reader import Abandoned, Host, Read
from .recipe import Recipe, is_listed
from .records import Start
from .rows import RowReader
from .status import PLACE, READING, shown

# How often a reader that waits for a sample looks for new tasks, and for the end of the loop.
_POLL_SECONDS = 0.005
# Reading the global generators costs as much as a small batch, so after this many batches only
# one in this many is watched.
_WATCHED_BATCHES = 32


class _Batch(NamedTuple):
    """The calls for one task."""

    calls: list[Call]
    indices: Any
    is_one_call: bool  # Of __getitems__.


class ConcurrentReader(RowReader):
    """Has the samples of this task, and of those behind it, read at the same time."""

    def __init__(self, recipe: Recipe, host: Host) -> None:
        super().__init__(recipe, host)
        self._calls = Calls(recipe.concurrent_reads)
        self._begun: dict[int, _Batch] = {}  # By the task's number.
        self._number = self._batches = 0

    def restore(self, start: Start) -> None:
        self.close()
        super().restore(start)

    def close(self) -> None:
        while self._begun:
            _cancel(self._begun.popitem()[1])

    def read(self, task: Task) -> Read:
        self._number, self._batches = task.number, self._batches + 1
        is_due = self._batches < _WATCHED_BATCHES or self._batches % _WATCHED_BATCHES == 0
        before = GLOBALS.peek(GLOBALS) if is_due and task.seed is not None else None
        read = super().read(task)
        if before is not None and before != GLOBALS.peek(GLOBALS):
            self._host.context.warn(
                "concurrent draws",
                "the dataset draws from the global random generators, which concurrent_reads= "
                "makes it do in no fixed order, so seed= cannot repeat its batches. Draw in "
                "batch_transform= or collate_fn, or from a generator seeded with the index.",
            )
        return read

    def _rows(self, indices: Any) -> Read:
        if self._number not in self._begun:
            self._begun[self._number] = self._begin(indices)
        batch = self._begun[self._number]
        try:
            self._begin_coming()
            return self._whole(batch) if batch.is_one_call else self._samples(batch)
        except Abandoned as error:
            return Read((), indices, error=error)
        finally:
            _cancel(self._begun.pop(self._number))

    def _begin_coming(self) -> None:
        for task in self._host.coming():
            if self._recipe.overlaps_batches and self._is_plain(task.indices):
                self._begun[task.number] = self._begin(task.indices)

    def _is_plain(self, indices: Any) -> bool:
        """Other indices may be used up or refused, which must happen in their batch's turn."""
        recipe = self._recipe
        if not recipe.is_batched:
            return True
        sizing = recipe.sizing
        return is_listed(indices) and (sizing is None or sizing.beyond.isdisjoint(indices))

    def _begin(self, indices: Any) -> _Batch:
        dataset, start = self._recipe.dataset, self._calls.start
        if not self._recipe.is_batched:
            return _Batch(start(dataset.__getitem__, [indices]), [indices], False)
        if getattr(self._base, "__getitems__", None):
            return _Batch(start(dataset.__getitems__, [indices]), indices, True)
        listed = list(indices)
        keys = inner_indices(self._subsets, listed) if listed else None
        source, keys = (dataset, listed) if keys is None else (self._base, keys)
        return _Batch(start(source.__getitem__, keys), listed, False)

    def _result(self, call: Call) -> Result:
        while (result := call.wait(_POLL_SECONDS)) is None:
            self._begin_coming()
        if result.error is None or isinstance(result.error, Exception):
            return result
        raise result.error

    def _samples(self, batch: _Batch) -> Read:
        status, indices = self._host.status, batch.indices
        results: list[Result] = []
        failures: dict[int, Exception] = {}
        for status[PLACE], call in enumerate(batch.calls):
            at, result = len(results), self._result(call)
            results.append(result)
            if isinstance(result.error, Exception):
                add_note(result.error, f"The dataset raised this for index {shown(indices[at])}.")
                if not self._recipe.may_skip:
                    if not self._recipe.overlaps_batches:  # Its state may be asked for next.
                        deque(map(self._result, batch.calls), maxlen=0)
                    return Read((), indices, error=result.error)
                failures[at] = result.error
        stamps = [0.0, *itertools.accumulate(result.seconds for result in results)]
        read = self._finished([result.value for result in results], indices, stamps, failures)
        read.seconds = stamps[-1]
        return read

    def _whole(self, batch: _Batch) -> Read:
        self._host.status[PLACE] = READING
        samples, error, seconds = self._result(batch.calls[0])
        if isinstance(error, Exception):
            ask = functools.partial(self._value, self._recipe.dataset.__getitems__)
            return self._traced(error, ask, batch.indices)
        read = self._given_together(samples, batch.indices, seconds)
        read.seconds = seconds
        return read

    def _value(self, method: Method, indices: Sequence[object]) -> object:
        value, error, _ = self._result(self._calls.start(method, [indices])[0])
        if error is not None:
            raise error
        return value


def _cancel(batch: _Batch) -> None:
    for call in batch.calls:
        call.cancel()
