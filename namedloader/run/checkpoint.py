"""A loader's `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..errors import add_note
from ..plan.loader_plan import Plan
from ..rng.accessors import Role
from ..schedule.ordering import Schedule
from ..state import stored
from ..state.position import Position, Resumption
from .epoch import next_position
from .history import History

# Which position a caller wants saved. A framework may count batches otherwise than the loader does.
# With the middle two reasons, the framework's epoch goes on even if the loader's epoch has ended.
SaveReason = Literal["now", "within the epoch", "before the last batch", "after the epoch"]


def saved_state(plan: Plan, history: History, reason: SaveReason = "now") -> stored.State:
    schedule = plan.schedule(history.saved_rng, history.warn_once)
    resumption = history.resumption()
    if (loaded := history.loaded_state()) is not None:
        return stored.without_extras(loaded) or loaded
    if resumption is None or not history.is_waiting_to_resume():
        position = _position(schedule, plan, history, reason)
        is_behind = plan.source.is_read_ahead and reason == "before the last batch"
        is_live = not (plan.workers.uses_processes or is_behind)
        if resumption is None and history.current() is not None and is_live:
            present = plan.source.present_position()
            position = position if present is None else position._replace(readers=(present,))
        _require_own_states(position, history)
        resumption = Resumption(position, history.last_epoch)
    return stored.state_of(resumption, schedule.fingerprint(), plan.ordering.share)


def _position(schedule: Schedule, plan: Plan, history: History, reason: SaveReason) -> Position:
    progress = history.current()
    is_within = reason in ("within the epoch", "before the last batch")
    if progress is not None and progress.position.phase == "after" and is_within:
        return progress.position._replace(
            phase="during", readings=schedule.readings(progress.issued)
        )
    if progress is not None and progress.position.phase != "after":
        is_behind = reason == "before the last batch"
        position = progress.previous if is_behind else progress.position
        if position.readings is not None:
            return position
        if reason != "after the epoch":
            return position._replace(readings=schedule.readings(position.order))
    position = next_position(progress, schedule, plan, history)
    readings = schedule.readings(position.order)
    if reason == "after the epoch" and progress is not None:
        epochs = schedule.accessors.read(schedule.accessors.named(Role.EPOCH))
        readings |= {name: int(epoch) + 1 for name, epoch in epochs.items()}
    return position._replace(readings=readings)


def _require_own_states(position: Position, history: History) -> None:
    for source in (position.order, *position.readers):
        failure = source.state_failure
        if failure is not None and failure.has_raised:
            error = failure.error.rebuilt()
            add_note(error, "The sampler's or dataset's own state_dict() raised this.")
            raise error
        # A sampler or a stream is replayed instead, which a map-style dataset cannot be.
        if failure is not None and source.start is None and source.taken > 0:
            history.warn_once(
                "unpicklable state",
                f"the dataset's own state is not saved ({failure.error.message}). Make its "
                "state_dict() return data that can be pickled.",
            )


def load_state(
    given: Mapping[str, Any] | Sequence[Mapping[str, Any]], plan: Plan, history: History
) -> None:
    state = stored.joined(given, plan.ordering.ranks.rank) if isinstance(given, Sequence) else given
    schedule = plan.schedule(history.saved_rng, history.warn_once)
    resumption = stored.resumption_of(state, schedule.fingerprint(), plan.ordering.ranks)
    history.load(resumption, stored.without_extras(state))
