"""One pass over a foreign sampler or stream, and bringing a new pass to a position.

A replay loads the source's own state if there is one, and otherwise sets its generators as they
were at the start. Then it takes, and drops, the batches that the state does not cover.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

from ..rng.accessors import Role, StateAccessors
from .digests import Digest
from .own_state import OwnState, own_state
from .position import EpochStartState, SourcePosition

T = TypeVar("T")


class Cutter(Generic[T]):
    """Cuts one iterator of a sampler or stream into batches of type T."""

    is_exhausted = False  # Whether the iterator has ended. It may then have reset its own state.

    def cut(self, number: int) -> list[T]:
        """Return a list with the batch of this number, or an empty list at the end."""
        raise NotImplementedError

    def holds_samples(self) -> bool:
        return False

    def completed(self, state: OwnState) -> OwnState | None:
        """Add what the cutter knows to the source's state. None if that state cannot serve yet."""
        return state

    def restore(self, state: OwnState) -> None:
        """Return to a completed state, once the source has loaded its part."""


@dataclasses.dataclass
class Replayable(Generic[T]):
    """A sampler or a stream, and how to take batches of type T from it."""

    iterable: Iterable[object]
    noun: str  # What messages call it.
    accessors: StateAccessors
    cutter: Callable[[Iterator[object]], Cutter[T]]
    digested: Callable[[Digest, T], Digest]
    seeding: Callable[[int], AbstractContextManager[object]]  # By the batch's number.
    # The global generators that the source's own load_state_dict has set.
    loaded_globals: set[str] = dataclasses.field(default_factory=set)

    @property
    def keeps_loaded_state(self) -> bool:
        """A Hugging Face stream starts from a loaded state in every later epoch, too."""
        datasets = sys.modules.get("datasets")
        return isinstance(self.iterable, getattr(datasets, "IterableDataset", ()))

    def load(self, state: OwnState) -> None:
        self.loaded_globals |= state.load_into("source", self.iterable)


class Pass(Generic[T]):
    """One iterator of a source, cut into batches."""

    def __init__(self, source: Replayable[T]) -> None:
        self._source = source
        self.iterator: Iterator[object] | None = None
        self.waiting: deque[T] = deque()
        self.has_ended = self._must_unload = False

    def open(self, state: OwnState | None = None) -> None:
        source, is_loaded = self._source, False
        if state is not None:
            # If this fails, the source may make in __iter__ what the state fills.
            with contextlib.suppress(Exception):
                source.load(state)
                is_loaded = True
        self.iterator = iter(source.iterable)
        self.cutter = source.cutter(self.iterator)
        if state is not None:
            if not is_loaded:
                source.load(state)
            source.loaded_globals |= state.load_into("iterator", self.iterator)
            self._must_unload = source.keeps_loaded_state

    def open_as(self, opening: OwnState | None) -> None:
        """Open it, and load the state that it had after `iter()` only if that is needed.

        Before its first item, a source's state is often still that of the epoch before. Loading
        it would then skip the epoch.
        """
        self.open()
        if opening is not None and opening.taken == 0:
            now = own_state(0, source=self._source.iterable, iterator=self.iterator)
            if not opening.equals(now):
                self.open(opening)

    def fill(self, number: int) -> bool:
        """Have a batch waiting, and return False if there is none."""
        if not (self.waiting or self.has_ended):
            self.waiting.extend(self.cutter.cut(number))
            self.has_ended = self.cutter.is_exhausted and not self.cutter.holds_samples()
            if self._must_unload:
                self._must_unload = False
                self._source.iterable.load_state_dict({})  # type: ignore[attr-defined]
        return bool(self.waiting)


def prepare(source: Replayable[T], position: SourcePosition) -> OwnState | None:
    """Make a source as it was before this epoch's `iter()`. Return what `open_as` should get."""
    if position.state is not None:
        return None
    earlier = position.earlier
    opening = None if source.keeps_loaded_state else position.opening_state
    if earlier is not None and not source.keeps_loaded_state:
        _replay_earlier_epochs(source, earlier, position.epochs_since_state)
        # A state that holds a global generator always differs, so comparing it tells nothing.
        opening = None if earlier.has_ended and source.loaded_globals else opening
    if earlier is None or earlier.has_ended is not None or position.start is not None:
        source.accessors.write(position.carried)
    is_from_before_iter = opening is not None and opening.taken < 0
    if (
        opening
        and is_from_before_iter
        and not opening.equals(own_state(-1, source=source.iterable))
    ):
        source.load(opening)
    return opening


def _replay_earlier_epochs(source: Replayable[T], earlier: SourcePosition, count: int) -> None:
    accessors = source.accessors
    epochs = accessors.read(accessors.named(Role.EPOCH))
    repeated = replay(source, earlier, lambda batch: None)
    # If the epoch was left with batches to go, the one that tells us so must not be used up.
    if earlier.has_ended is None and repeated.fill(earlier.taken) and earlier.state is not None:
        replay(source, earlier, lambda batch: None)
    for number in range(count if earlier.has_ended or count > 1 else 0):
        if number:
            repeated = Pass(source)
            repeated.open()
        while (number or earlier.has_ended) and repeated.fill(earlier.taken):
            repeated.waiting.clear()
    accessors.raise_epochs(epochs)


def replay(source: Replayable[T], position: SourcePosition, drop: Callable[[T], None]) -> Pass[T]:
    """Return a pass that stands at the position. `drop` sees each batch that was taken again."""
    accessors, state, repeated = source.accessors, position.state, Pass(source)
    at_iter, at_first = position.start or EpochStartState({}, {})
    # Version 1 stored every generator in sight, so those that the replay does not use go back.
    unproven = [
        n for n in accessors.named(Role.WATCHED) if n in at_iter and n not in position.carried
    ]
    theirs = accessors.read(unproven)
    opening = prepare(source, position)
    # A state knows the source's own generators and counters better than we do.
    roles = (Role.EPOCH,) if state else ()
    accessors.write({name: value for name, value in at_first.items() if name == "generator"})
    accessors.write(at_iter, *roles)
    with source.seeding(0):
        repeated.open(state) if state else repeated.open_as(opening)
        accessors.write(at_first, *roles)
        if not position.covered:  # The first batch shares its seed with iter().
            repeated.fill(0)
    if state:
        repeated.cutter.restore(state)
    for number in range(position.covered, position.taken):
        with source.seeding(number):
            if not repeated.fill(number):
                break
        drop(repeated.waiting.popleft())
    if position.has_ended:  # A source may reset itself as it ends.
        with source.seeding(position.taken):
            repeated.fill(position.taken)
    accessors.write({n: value for n, value in theirs.items() if accessors[n].get() == at_iter[n]})
    return repeated
