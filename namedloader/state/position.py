"""How far a loader has come. A position never changes, so taking one costs nothing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ..rng.accessors import GLOBALS, SavedAttributes
from .digests import Digest
from .lane_position import Lanes
from .own_state import OwnState, StateFailure

# The fields of a SourcePosition that have changed, which is all that a worker sends of it.
Changes = dict[str, Any]
# Each batch size that an epoch has had, after the number of the first batch with that size.
BatchSizes = tuple[tuple[int, int], ...]

_NO_ATTRIBUTES: SavedAttributes = {}
_USUAL_CHANGES = {"taken", "digest"}


class Task(NamedTuple):
    """One batch to make."""

    number: int
    indices: Any  # Whatever the sampler gave. None asks for the next batch of a stream.
    seed: int | None
    is_filler: bool = False  # It repeats another rank's, to keep this one in step.
    is_void: bool = False  # Its samples kill the worker, so it counts as having lost them all.


class EpochStartState(NamedTuple):
    """The values that `iter(source)` began with, and those that its first batch began with."""

    at_iter: SavedAttributes
    at_first: SavedAttributes


class Split(NamedTuple):
    """How far the ranks have come within an epoch's last steps, whose batches are cut again."""

    number: int  # Of the next task.
    used: int  # How many samples have been delivered, from the start of the position's next batch.


class DrawnOrder(NamedTuple):
    """What decides the rest of an epoch that the loader orders itself, with no sampler."""

    seed: int
    # A Mix has had its present weights since this position of the epoch.
    first: int = 0
    # For each source that the Mix has had in this epoch: its name, its present weight, and how many
    # samples it had given before `first`.
    sources: tuple[tuple[str, float, int], ...] = ()


class SourcePosition(NamedTuple):
    """The place of a sampler, or of one copy of a dataset, in an epoch."""

    taken: int = 0  # Batches.
    digest: Digest | None = Digest()  # Of the batches after `state`, or None if another rank's.
    state: OwnState | None = None
    prior_state: OwnState | None = None  # The state before `state`. It is not stored.
    state_failure: StateFailure | None = None
    has_ended: bool | None = False  # None if the epoch was left without finding out.
    start: EpochStartState | None = None  # None until the first batch has been taken.
    carried: SavedAttributes = _NO_ATTRIBUTES  # What iterating changes, as the epoch began.
    at_end: SavedAttributes = _NO_ATTRIBUTES  # The same, as it was when the epoch ended.
    # The next three stand in for `state` until there is one.
    opening_state: OwnState | None = None  # From before the first batch.
    earlier: SourcePosition | None = None  # In the last epoch that had a state.
    epochs_since_state: int = 0
    # Of a map-style dataset: the tasks since `state` come first. Later positions share the list.
    unsaved: list[Task] | None = None
    split: Split | None = None
    drawn: DrawnOrder | None = None

    @property
    def covered(self) -> int:
        """How many batches need no replay."""
        return 0 if self.state is None else self.state.taken

    def unsaved_tasks(self) -> Sequence[Task]:
        return (self.unsaved or [])[: self.taken - self.covered]

    def with_state(self, state: OwnState | StateFailure) -> SourcePosition:
        if isinstance(state, StateFailure):
            return self._replace(state_failure=state)
        later = SourcePosition(
            self.taken, Digest(), state, self.state, None, self.has_ended, self.start, self.carried
        )
        # The next epoch may have to replay the first batch, which begins from the opening state.
        return later if self.state else later._replace(opening_state=self.opening_state)

    def changes_since(self, old: SourcePosition) -> Changes:
        if all(map(operator.is_, self[2:], old[2:])):  # As after most batches of a stream.
            return {"taken": self.taken, "digest": self.digest}
        changes = {key: a for key, a, b in zip(self._fields, self, old, strict=True) if a is not b}
        for key in ("prior_state", "unsaved"):  # The receiver keeps these itself.
            changes.pop(key, None)
        return changes

    def updated(self, changes: Changes, task: Task | None = None) -> SourcePosition:
        if "state" in changes:
            return self._replace(**changes, prior_state=self.state, unsaved=None)
        if task is None or task.indices is None or self.state is None:
            if changes.keys() == _USUAL_CHANGES:
                return tuple.__new__(
                    SourcePosition, (changes["taken"], changes["digest"], *self[2:])
                )
            return self._replace(**changes)
        # A copy for each batch would take quadratic time. The slice makes a second call harmless.
        unsaved, count = self.unsaved or [], self.taken - self.covered
        unsaved[count:] = [task]
        return self._replace(**changes, unsaved=unsaved)

    def carried_over(self) -> SourcePosition:
        """The position at the start of the next epoch over the same object."""
        if self.start is None:
            return self
        # Values from the epoch's start must not undo a state that has been replayed to the end.
        at_start = _NO_ATTRIBUTES if self.has_ended and self.state is not None else self.carried
        carried, since = self.at_end or at_start, self.epochs_since_state
        if self.state is None and self.earlier is not None and self.earlier.state is not None:
            since += self.has_ended is not False
            return SourcePosition(carried=carried, earlier=self.earlier, epochs_since_state=since)
        is_carry_unknown = self.has_ended is None and any(n not in GLOBALS for n in carried)
        if not (self.state or self.opening_state or is_carry_unknown):
            return SourcePosition(carried=carried)
        last = self._replace(earlier=None, epochs_since_state=0, prior_state=None)
        # Many sources use up a loaded state only as they yield, so one batch is left to replay.
        is_replayable = self.prior_state is not None or self.taken == 1
        if self.has_ended is False and self.covered == self.taken and is_replayable:
            last = last._replace(state=self.prior_state)
        return SourcePosition(carried=carried, earlier=last, epochs_since_state=1)


class EpochSeeds(NamedTuple):
    """What is settled when an epoch begins."""

    epoch: int = 0
    base_seed: int | None = None  # Of the workers. None if it has yet to be drawn.
    pipe_seed: int | None = None  # For a DataPipe: the same in all workers of all ranks.
    was_set: bool = False  # Whether `loader.set_epoch` chose the epoch.


class Position(NamedTuple):
    """The place of a whole loader."""

    seeds: EpochSeeds = EpochSeeds()
    # "before" lasts until the epoch's first batch has been handed over.
    phase: Literal["before", "during", "after"] = "before"
    order: SourcePosition = SourcePosition()  # At the first task that has not been handed over.
    ahead: tuple[int, ...] = ()  # Tasks already delivered out of order; skipped on resume.
    readers: tuple[SourcePosition, ...] = ()  # One for each copy of the dataset.
    batches: int = 0
    skipped: int = 0
    batch_sizes: BatchSizes = ()  # Under `ranks=`, where a resume may change the size.
    readings: SavedAttributes | None = None  # What decides the schedule's order, where known.
    lanes: Lanes | None = None  # Of a corpus, once its epoch has been planned.
    bad_indices: frozenset[int] = frozenset()  # Those skipped, if an epoch may meet them again.
    has_traded: bool = False  # Whether a rank whose data had ended has taken another's batch.

    def next_epoch(self, keeps_readers: bool, keeps_seed: bool) -> Position:
        return Position(
            EpochSeeds(self.seeds.epoch + 1, self.seeds.base_seed if keeps_seed else None),
            order=self.order.carried_over(),
            readers=tuple(reader.carried_over() for reader in self.readers if keeps_readers),
        )


class Resumption(NamedTuple):
    """A position that has been loaded."""

    position: Position
    last_epoch: int  # That of the latest iter(). A peek makes it later than the position's.
    is_own_rank: bool = True
    last_checksum: int | None = None  # In version 1, of the last indices that were handed over.


Reason = Literal[
    "epoch",  # The dataset is where the position says.
    "resume",
    "restart",  # The workers before these were stopped in mid-epoch.
]


class Start(NamedTuple):
    """Tells a worker that an epoch begins, or goes on."""

    run: int  # Deliveries carry it, so that those of an abandoned epoch can be told apart.
    reason: Reason
    position: SourcePosition  # Of this worker's copy of the dataset.
    seed: int | None  # With `seed=`: this worker's own, for this epoch.
    pipe_seed: int | None  # For a DataPipe: the same in all workers of all ranks.
    epoch: int | None  # For the dataset's set_epoch, if this copy may not have heard of it.
    wants_report: bool  # Whether to answer with the position before the first batch.
    epoch_number: int = 0
    abandons_earlier: bool = False  # Whether the tasks before it need no answer.
    lanes: Lanes | None = None  # Of a corpus: those that this worker reads.
