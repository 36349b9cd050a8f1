"""Takes batches from a sampler or a stream, in such a way that it can return to any of them.

To return, it loads the source's own state if there is one, and otherwise sets the generators as
they were at the start. Then it takes, and drops, the batches that the state does not cover.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import WrapperDescriptorType
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import is_interruption
from .accessors import Dials, Readings, Role

T = TypeVar("T")

# A source whose state is slow to take is asked less often, so that it costs a twentieth at most.
_CHEAP_STATE_SECONDS = 0.002
_STATE_COST_FACTOR = 20


class Chance(NamedTuple):
    """The dials before `iter()`, and before the first batch."""

    at_iter: Readings
    at_first: Readings


class Bookmark(NamedTuple):
    taken: int = 0  # Batches, in this epoch.
    state: bytes | None = None  # The source's own, pickled.
    state_taken: int = 0  # How many batches that covers.
    laps: int = 0  # How many epochs have begun since, if it is from an earlier one.
    laps_ended: bool = False  # Whether those ran to their end.
    chance: Chance | None = None
    has_ended: bool = False

    def carried_over(self) -> Bookmark:
        """For the next epoch over the same object."""
        if self.state is None:
            return Bookmark()
        return Bookmark(state=self.state, laps=self.laps + 1, laps_ended=self.has_ended)

    def news_since(self, earlier: Bookmark) -> Bookmark:
        """Without the bulky parts that `updated` can take from `earlier`."""
        state = None if self.state is earlier.state else self.state
        return self._replace(state=state, chance=None if earlier.chance else self.chance)

    def updated(self, news: Bookmark) -> Bookmark:
        return news._replace(state=news.state or self.state, chance=news.chance or self.chance)


class Cut(NamedTuple):
    batches: list[Any]
    has_ended: bool


def is_stateful(value: object) -> bool:
    """By torchdata's convention."""
    return all(callable(getattr(type(value), n, None)) for n in ("state_dict", "load_state_dict"))


def own_state(**holders: object) -> bytes | None:
    """None if nobody has any, or it cannot be had, which must not stop a loader that works."""
    try:
        states = {key: it.state_dict() for key, it in holders.items() if is_stateful(it)}  # type: ignore[attr-defined]
        return pickle.dumps(states) if states else None
    except Exception as error:
        if is_interruption(error):
            raise
        return None


def load_own_state(state: bytes | None, key: str, holder: Any) -> None:
    states = pickle.loads(state) if state else {}
    if key in states:
        holder.load_state_dict(states[key])


def _keeps_loaded_state(source: object) -> bool:
    """A Hugging Face stream starts from a loaded state in every later epoch, too."""
    datasets = sys.modules.get("datasets")
    return isinstance(source, getattr(datasets, "IterableDataset", ()))


def _unrestarting(iterator: Iterator[T]) -> Iterator[T]:
    """Safe to loop over. An `__iter__` written in Python may start again, as Lightning's does."""
    is_built_in = isinstance(getattr(type(iterator), "__iter__", None), WrapperDescriptorType)
    return iterator if is_built_in else map(next, itertools.repeat(iterator))


class Cursor(Generic[T]):
    """One epoch of `source`.

    :param cut: takes one or more batches from the source's iterator.
    :param around: the context in which the batch with a given number is taken.
    :param is_private: whether this process's global generators are ours to leave changed.
    """

    def __init__(
        self,
        source: Iterable[Any],
        cut: Callable[[Iterator[Any]], Cut],
        dials: Dials,
        bookmark: Bookmark,
        *,
        around: Callable[[int], AbstractContextManager[object]] = contextlib.nullcontext,
        is_private: bool = False,
    ) -> None:
        self.bookmark = bookmark
        self.last: T | None = None  # The batch before the bookmark, if this cursor has seen it.
        self.globals_after_replay: Readings = {}
        self._source, self._cut, self._dials = source, cut, dials
        self._around, self._is_private = around, is_private
        self._iterator: Iterator[Any] | None = None
        self._at_iter: Readings = {}
        self._waiting: deque[T] = deque()
        self._has_ended = self._has_loaded = False
        self._next_state_time = math.inf

    def open(self) -> None:
        """`take` does this if need be."""
        with self._dials.noting(self._at_iter):
            self._iterate()

    def _iterate(self) -> Iterator[Any]:
        iterator = self._iterator = iter(self._source)
        if is_stateful(self._source) or is_stateful(iterator):
            self._next_state_time = 0
        return iterator

    def take(self) -> T:
        """Raises StopIteration at the end."""
        taken, state, state_taken, laps, laps_ended, chance, _ = self.bookmark
        if chance is not None:
            self._refill()
        else:
            if self._iterator is None:
                self.open()
            chance = Chance(self._at_iter, {})
            with self._dials.noting(chance.at_first):
                self._refill()
        if not self._waiting:
            self.bookmark = self.bookmark._replace(has_ended=True)
            raise StopIteration
        batch = self.last = self._waiting.popleft()
        # A source that has ended may have reset its state already.
        may_ask = self._next_state_time < math.inf and not (self._waiting or self._has_ended)
        if may_ask and (fresh := self._state()) is not None:
            state, state_taken, laps = fresh, taken + 1, 0
        self.bookmark = Bookmark(taken + 1, state, state_taken, laps, laps_ended, chance)
        return batch

    def _refill(self) -> None:
        if not (self._waiting or self._has_ended):
            iterator = self._iterate() if self._iterator is None else self._iterator
            batches, self._has_ended = self._cut(_unrestarting(iterator))
            self._waiting.extend(batches)
            if self._has_loaded:
                self._has_loaded = False
                self._source.load_state_dict({})  # type: ignore[attr-defined]

    def _state(self) -> bytes | None:
        began = time.perf_counter()
        if began < self._next_state_time:
            return None
        state = own_state(source=self._source, iterator=self._iterator)
        cost = time.perf_counter() - began
        if cost > _CHEAP_STATE_SECONDS:
            self._next_state_time = began + _STATE_COST_FACTOR * cost
        return state

    def restore(self, *, is_sampler: bool) -> None:
        """Bring a source that has not been touched to the bookmark."""
        mark = self.bookmark
        if mark.laps:
            self._repeat_laps(is_sampler)
        if mark.chance is None:
            return
        state = None if mark.laps else mark.state
        # A state knows the source's own generators and counters better than we do.
        roles = (Role.EPOCH,) if state else ()
        theirs = {} if self._is_private else self._dials.read(Role.GLOBAL)
        try:
            self._dials.write({k: v for k, v in mark.chance.at_first.items() if k == "generator"})
            self._dials.write(mark.chance.at_iter, *roles)
            load_own_state(state, "source", self._source)
            self._has_loaded = state is not None and _keeps_loaded_state(self._source)
            with self._around(mark.state_taken):
                load_own_state(state, "iterator", self._iterate())
                self._dials.write(mark.chance.at_first, *roles)
                self._drop(mark.state_taken, first=True)
            for number in range(mark.state_taken + 1, mark.taken):
                with self._around(number):
                    self._drop(number, first=False)
            if not state:
                self.globals_after_replay = self._dials.read(Role.GLOBAL)
        finally:
            self._dials.write(theirs)

    def _drop(self, number: int, first: bool) -> None:
        is_behind = number < self.bookmark.taken
        # The first batch is cut even if it is not dropped, while the dials are as they were.
        if is_behind or (first and number == 0):
            self._refill()
        if is_behind:
            self.last = self._waiting.popleft() if self._waiting else None

    def _repeat_laps(self, is_sampler: bool) -> None:
        """Load the state of an earlier epoch, and let the source see that epoch end."""
        mark = self.bookmark
        if _keeps_loaded_state(self._source):
            return
        epochs = self._dials.read(Role.EPOCH)
        theirs = self._dials.read(Role.GLOBAL)
        load_own_state(mark.state, "source", self._source)
        for lap in range(mark.laps):
            iterator = iter(self._source)
            load_own_state(None if lap else mark.state, "iterator", iterator)
            if mark.laps_ended:
                deque(_unrestarting(iterator), maxlen=0)
            elif is_sampler:  # Many use up a loaded state only as they yield their first index.
                next(iterator, None)
        self._dials.write(theirs)
        self._dials.raise_epochs(epochs)
