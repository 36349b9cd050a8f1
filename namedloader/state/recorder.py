"""Takes batches from a foreign sampler or stream, and notes what it takes to return to each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from ..errors import START_AFRESH
from ..foreign.inspection import is_stateful
from ..foreign.saved_attributes import accessors_of
from ..rng.accessors import Role, SavedAttributes
from .digests import Digest
from .own_state import OwnState, StateSchedule, own_state
from .position import EpochStartState, SourcePosition
from .replay import Pass, Replayable, prepare, replay

T = TypeVar("T")

# A replay is right only if the source repeats itself, so a state is preferred up to this cost.
_CHEAP_STATE_SECONDS = 0.002


class Recorder(Generic[T]):
    """One epoch of a source.

    :param is_private: whether this is a worker process, whose global generators are the source's.
    """

    def __init__(
        self,
        source: Replayable[T],
        position: SourcePosition,
        *,
        is_private: bool = False,
    ) -> None:
        self.position = position
        self._source, self._pass = source, Pass(source)
        accessors = source.accessors
        self._globals = accessors.named(Role.GLOBAL) if is_private else []
        watched = accessors.named(Role.WATCHED, Role.EPOCH)
        self._watched = [name for name in watched if name not in position.carried]
        self._at_iter: SavedAttributes = {}
        self._opening: OwnState | None = None  # What `open` must make the source equal to.
        self._missing: list[str] = []
        self._schedule: StateSchedule | None = None

    # ---- going forward ----

    def note_carried(self) -> None:
        """Note the values with which the source begins the epoch. Call it before `open`."""
        carried = self._source.accessors.read([*self.position.carried, *self._globals])
        self.position = self.position._replace(carried=carried)

    def note_opening_state(self) -> None:
        """Ask for the source's own state before its first batch."""
        source, iterator = self._source, self._pass.iterator
        if not source.keeps_loaded_state and self._opening is None:
            taken = -1 if iterator is None else 0
            state = own_state(taken, source=source.iterable, iterator=iterator)
            if isinstance(state, OwnState):
                self.position = self.position._replace(opening_state=state)
            elif state is not None:
                self.position = self.position.with_state(state)

    def open(self) -> None:
        """Call iter(source), and record the random state needed to replay it."""
        if self._pass.iterator is None:
            self._at_iter = self._noting(lambda: self._pass.open_as(self._opening))
            self._opening = None
            self._plan_states()

    def _plan_states(self) -> None:
        if is_stateful(self._source.iterable) or is_stateful(self._pass.iterator):
            self._schedule = StateSchedule(_CHEAP_STATE_SECONDS)

    def _noting(self, step: Callable[[], object]) -> SavedAttributes:
        """Run the step. Return what it takes to repeat it, and nothing that it did not use."""
        accessors = self._source.accessors
        always = accessors.read(accessors.named(Role.GIVEN, Role.EPOCH))
        before = accessors.peek(accessors)
        step()
        changed = accessors.changed_since(before)
        self._carry({n: v for n, v in changed.items() if accessors[n].role is not Role.GLOBAL})
        return always | changed

    def _carry(self, changed: SavedAttributes) -> None:
        if not changed.keys() <= self.position.carried.keys():
            self.position = self.position._replace(carried=changed | self.position.carried)
            self._watched = [name for name in self._watched if name not in changed]

    def take(self) -> T:
        """Raises StopIteration at the end."""
        source, current = self._source, self._pass
        if self.position.start is None:
            self.open()
            start = EpochStartState(self._at_iter, self._noting(lambda: current.fill(0)))
            self.position = self.position._replace(start=start)
            if self._missing:  # A counter that __iter__ sets up is there by now.
                found = {name.rpartition(".")[2] for name in accessors_of(source.iterable)}
                lacking = [name for name in self._missing if name.rpartition(".")[2] not in found]
                self._require_none_missing(lacking)
        elif self._watched:
            before = source.accessors.peek(self._watched)
            current.fill(self.position.taken)
            self._carry(source.accessors.changed_since(before))
        position = self.position
        if not current.fill(position.taken):
            self.note_end()
            raise StopIteration
        batch = current.waiting.popleft()
        digest = source.digested(position.digest or Digest(), batch)
        self.position = tuple.__new__(SourcePosition, (position.taken + 1, digest, *position[2:]))
        return batch

    def note_end(self) -> None:
        at_end = self._source.accessors.read([*self.position.carried, *self._globals])
        self.position = self.position._replace(has_ended=True, at_end=at_end)

    def note_state(self) -> None:
        """Ask for the source's own state after a batch, if it has one and one is due."""
        if self._schedule is None:
            return
        current, taken = self._pass, self.position.taken
        # A source that has ended may have reset its state already.
        is_new = taken > self.position.covered
        if is_new and not (current.waiting or current.cutter.is_exhausted):
            iterable = self._source.iterable
            state = self._schedule.state_if_due(taken, source=iterable, iterator=current.iterator)
            state = current.cutter.completed(state) if isinstance(state, OwnState) else state
            if state is not None:
                self.position = self.position.with_state(state)

    # ---- going back ----

    def restore(self, inspect: Callable[[Digest, T], None]) -> Digest:
        """Bring the source to the position, and return the digest of what was taken again.

        :param inspect: sees each batch that is taken again, with the digest up to it.
        """
        source, position, digest = self._source, self.position, Digest()
        digest = digest._replace(is_sparse=(position.digest or digest).is_sparse)
        if position.start is None:
            self._opening = prepare(source, position)
            if position.earlier is None or position.earlier.state is None:
                missing = {n: v for n, v in position.carried.items() if n not in source.accessors}
                self._missing = list(missing)
                # A source with an epoch may well make its generator in __iter__, from that.
                if not source.accessors.named(Role.EPOCH):
                    self._require_none_missing(
                        [name for name in missing if type(missing[name]) is str]
                    )
            if self._opening is not None and self._opening.taken < 0:
                self._opening = None
            return digest

        def drop(batch: T) -> None:
            nonlocal digest
            digest = source.digested(digest, batch)
            inspect(digest, batch)

        self._pass = replay(source, position, drop)
        self.position = position._replace(digest=digest)
        self._plan_states()
        return digest

    def continue_as(self, position: SourcePosition) -> None:
        """Count on from the position, without moving the source."""
        self.position = position

    @property
    def has_ended(self) -> bool:
        return self._pass.has_ended and not self._pass.waiting

    def _require_none_missing(self, names: list[str]) -> None:
        if names:
            noun = self._source.noun
            raise RuntimeError(
                f"the state has a value for {names[0].removeprefix('.sampler')!r}, which this "
                f"{noun} lacks, so it might repeat an earlier epoch's order. Give the {noun} that "
                f"attribute when it is made. {START_AFRESH}"
            )
