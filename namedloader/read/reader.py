"""Indices to samples, keeping track of which sample is being read, is slow, or is bad."""

from __future__ import annotations

import dataclasses
import heapq
import inspect
import operator
import reprlib
from collections.abc import Iterator, MutableSequence, Sequence
from time import perf_counter
from typing import Any

from ..collate.context import CollateContext, CollateError
from ..errors import add_note, is_interruption
from ..resume.cursor import Cut
from ..run.stats import MOST_SLOW
from .records import Recipe, Skipped, Slow
from .tables import behind_subsets, gatherer, inner_indices

# What a worker is doing, where the main process can see it: a task's number, and one of the
# stages below or else a sample's position, in its batch or in its stream.
Board = MutableSequence[int]
TASK, PLACE = 0, 1
STARTING, IDLE, READING, COLLATING, SENDING = range(-1, -6, -1)

_SHORT = reprlib.Repr()
_SHORT.maxlist = 64
_SHORT.maxstring = _SHORT.maxother = 300


def shown(indices: object) -> str:
    return _SHORT.repr(indices)


@dataclasses.dataclass(slots=True)
class Read:
    """The samples of one batch, or of one item where there is no batching."""

    samples: Any  # A sequence, unless the dataset's __getitems__ returns something else.
    indices: Sequence[object]
    slowest: Slow | None = None
    skipped: list[Skipped] | None = None
    error: Exception | None = None

    def skip(self, position: int, error: Exception) -> None:
        self.samples, self.indices = list(self.samples), list(self.indices)
        del self.samples[position]
        self.skipped = [*(self.skipped or ()), Skipped(self.indices.pop(position), error)]


class Reader:
    def __init__(self, recipe: Recipe, board: Board) -> None:
        self._recipe, self._board = recipe, board
        self._slow_times = [0.0] * MOST_SLOW  # A heap.

    def _slowest(self, stamps: list[float], indices: Sequence[object]) -> Slow | None:
        """The slowest sample between these times, if it is among the slowest so far."""
        if stamps[-1] - stamps[0] <= self._slow_times[0]:
            return None
        times = list(map(operator.sub, stamps[1:], stamps))
        seconds = max(times)
        if heapq.heappushpop(self._slow_times, seconds) == seconds:
            return None
        return Slow(indices[times.index(seconds)], seconds)

    def _finished(
        self,
        samples: list[object],
        indices: Sequence[object],
        stamps: list[float],
        failures: dict[int, Exception],
    ) -> Read:
        read = Read(samples, indices, self._slowest(stamps, indices))
        if self._recipe.may_skip:
            _skip_nones(read, failures)
        return read


def _skip_nones(read: Read, failures: dict[int, Exception]) -> None:
    """A None stands for each of the failures, or is the dataset's own."""
    nones = [position for position, sample in enumerate(read.samples) if sample is None]
    for gone, position in enumerate(nones):
        error = failures.get(position)
        if error is None:
            index = read.indices[position - gone]
            error = CollateError(f"sample {shown(index)} is None.")
            error.index = index
        read.skip(position - gone, error)


class MapReader(Reader):
    def __init__(self, recipe: Recipe, board: Board) -> None:
        super().__init__(recipe, board)
        self._subsets, self._base = behind_subsets(recipe.dataset)
        self._gather = gatherer(self._base) if recipe.collator is not None else None

    def read(self, indices: Any, context: CollateContext) -> Read:
        dataset = self._recipe.dataset
        if not self._recipe.is_batched:
            return self._each(dataset, [indices], [indices])
        self._board[PLACE] = READING
        listed = indices if type(indices) is list else None
        keys = inner_indices(self._subsets, listed) if listed and self._subsets else listed
        if keys and self._gather and (table := self._gather(keys, context)) is not None:
            return Read(table, indices)
        if keys and not getattr(self._base, "__getitems__", None):
            return self._each(self._base, keys, indices)
        if getattr(dataset, "__getitems__", None):
            return self._together(indices)
        listed = list(indices)
        return self._each(dataset, listed, listed)

    def _each(self, dataset: Any, keys: Sequence[object], indices: Sequence[object]) -> Read:
        board = self._board
        samples: list[object] = []
        failures: dict[int, Exception] = {}
        stamps = [perf_counter()]
        for board[PLACE], key in enumerate(keys):
            try:
                samples.append(dataset[key])
            except Exception as error:
                add_note(
                    error, f"The dataset raised this for index {shown(indices[len(samples)])}."
                )
                if not self._recipe.may_skip:
                    return Read((), indices, error=error)
                failures[len(samples)] = error
                samples.append(None)
            stamps.append(perf_counter())
        return self._finished(samples, indices, stamps, failures)

    def _together(self, indices: Any) -> Read:
        began = perf_counter()
        try:
            samples = self._recipe.dataset.__getitems__(indices)
        except Exception as error:
            if not is_interruption(error):
                singly = self._each(_Singly(self._recipe.dataset), list(indices), list(indices))
                if singly.skipped or type(singly.error) is type(error):
                    return singly
            add_note(error, f"The sampler had asked for {shown(indices)}.")
            return Read((), indices, error=error)
        read = Read(samples, indices, self._slowest([began, perf_counter()], [indices]))
        if self._recipe.may_skip and type(samples) is list and len(samples) == len(indices):
            _skip_nones(read, {})
        return read


class _Singly:
    """Finds the bad sample of a batch that was asked for at once."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: object) -> object:
        samples = self._dataset.__getitems__([index])
        if not isinstance(samples, (list, tuple)) or len(samples) != 1:
            raise TypeError("to leave out one sample, __getitems__ must return a list of samples.")
        return samples[0]


class StreamReader(Reader):
    """A sample's index is its position in what this worker has read of its stream."""

    _count = 0

    def cut(self, iterator: Iterator[object]) -> Cut:
        recipe, board = self._recipe, self._board
        wanted = recipe.sizing.window if recipe.sizing else recipe.batch_size or 1
        samples: list[object] = []
        failures: dict[int, Exception] = {}
        first, stamps = self._count, [perf_counter()]
        for board[PLACE] in range(first, first + wanted):
            try:
                samples.append(next(iterator))
            except StopIteration:
                break
            except Exception as error:
                self._count = board[PLACE] + 1
                add_note(error, f"The stream raised this for its sample {board[PLACE]}.")
                # A generator that has raised is over, and skipping would hide the rest of it.
                if not recipe.may_skip or inspect.isgenerator(iterator):
                    return Cut([Read((), (), error=error)], False)
                failures[len(samples)] = error
                samples.append(None)
            stamps.append(perf_counter())
        self._count, has_ended = first + len(samples), len(samples) < wanted
        if not samples or (has_ended and recipe.drop_last):
            return Cut([], True)
        read = self._finished(samples, range(first, self._count), stamps, failures)
        return Cut(self._by_size(read) if recipe.sizing else [read], has_ended)

    def _by_size(self, window: Read) -> list[Read]:
        assert self._recipe.sizing is not None
        groups, refusals = self._recipe.sizing.grouped(window.samples, window.indices)
        reads = [
            Read([window.samples[i] for i in group], [window.indices[i] for i in group])
            for group in groups
        ]
        reads = [*(Read((), (), error=error) for error in refusals), *reads] or [Read((), ())]
        reads[0].slowest, reads[0].skipped = window.slowest, window.skipped
        return reads
