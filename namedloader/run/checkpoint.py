"""A loader's `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..errors import START_AFRESH, add_note
from ..plan.loader_plan import Plan
from ..rng.accessors import Role
from ..schedule.ordering import Schedule
from ..state import stored
from ..state.position import Position, Resumption
from .epoch import adapted, next_position
from .history import History

# Which position a caller wants saved. A framework may count batches otherwise than the loader does.
# With the middle two reasons, the framework's epoch goes on even if the loader's epoch has ended.
SaveReason = Literal["now", "within the epoch", "before the last batch", "after the epoch"]


def saved_state(plan: Plan, history: History, reason: SaveReason = "now") -> stored.State:
    history.forgive_inner_peek()
    resumption = history.resumption()
    latest = resumption or history.current()
    plan = plan.for_lanes(latest is not None and latest.position.lanes is not None)
    schedule = plan.schedule(history.saved_rng, history.refuse)
    if resumption is None or not history.is_waiting_to_resume():
        position = _position(schedule, plan, history, reason)
        is_behind = plan.source.is_read_ahead and reason == "before the last batch"
        is_live = not (plan.workers.uses_processes or is_behind)
        if resumption is None and history.current() is not None and is_live:
            present = plan.source.present_position()
            position = position if present is None else position._replace(readers=(present,))
        _require_own_states(position)
        resumption = Resumption(position, history.last_epoch)
    return stored.state_of(resumption, schedule.fingerprint(), plan.ordering.keeper)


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


def _require_own_states(position: Position) -> None:
    for source in (position.order, *position.readers):
        failure = source.state_failure
        if failure is not None and failure.has_raised:
            error = failure.error.rebuilt()
            add_note(error, "The sampler's or dataset's own state_dict() raised this.")
            raise error
        # A sampler or a stream is replayed instead, which a map-style dataset cannot be.
        if failure is not None and source.start is None and source.taken > 0:
            raise ValueError(
                f"the dataset's own state cannot be saved ({failure.error.message}). Make its "
                "state_dict() return data that can be pickled."
            )


def load_state(
    given: Mapping[str, Any] | Sequence[Mapping[str, Any]], plan: Plan, history: History
) -> None:
    keeper = plan.ordering.keeper
    state = stored.joined(given, keeper.rank) if isinstance(given, Sequence) else given
    plan = plan.for_lanes(plan.in_lanes is not None and stored.holds_lanes(state))
    schedule = plan.schedule(history.saved_rng, history.refuse)
    fingerprint = schedule.fingerprint()
    resumption = adapted(stored.resumption_of(state, fingerprint, keeper), plan)
    # Under uneven="keep" the ranks need not be in step, so each goes on from its own state.
    is_own = plan.ordering.uneven == "keep" and len(given) == keeper.world_size
    is_shared = plan.ordering.is_dealt and plan.source.is_indexed and keeper == plan.ordering.ranks
    if isinstance(given, Sequence) and is_shared and not is_own:
        positions = [stored.resumption_of(each, fingerprint, keeper).position for each in given]
        _require_one_step(positions, schedule)
    history.load(resumption._replace(position=schedule.refitted(resumption.position)))


def _require_one_step(positions: list[Position], schedule: Schedule) -> None:
    def step_of(position: Position) -> tuple[int, int, object]:
        epoch, order = position.seeds.epoch, position.order
        if position.phase == "before":
            return epoch, 0, None
        return (
            (epoch + 1, 0, None)
            if schedule.is_spent(position)
            else (epoch, order.taken, order.split)
        )

    steps = list(map(step_of, positions))
    if (
        other := next((rank for rank, step in enumerate(steps) if step != steps[0]), None)
    ) is not None:
        places = [
            f"step {p.batches} of epoch {p.seeds.epoch}" for p in (positions[0], positions[other])
        ]
        raise ValueError(
            f"the states are from different steps: rank 0's is from {places[0]}, and rank "
            f"{other}'s from {places[1]}. Pass the states that all ranks took at one step. "
            f"{START_AFRESH}"
        )
