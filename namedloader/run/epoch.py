"""Decides which epoch an `iter()` begins, from which position, and with which seeds."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch.utils.data import IterDataPipe

from .._torch_private import drawn_seed, seed_shared_by_ranks
from ..errors import START_AFRESH
from ..foreign.wrappers import set_epoch_of
from ..plan.loader_plan import Plan
from ..rng.accessors import SavedAttributes
from ..rng.generators import derived
from ..schedule.ordering import Schedule
from ..state.position import EpochSeeds, Position, Resumption, SourcePosition
from .history import History, Progress
from .lane_replay import with_lanes


class Epoch(NamedTuple):
    """An epoch that is ready for its first task."""

    schedule: Schedule
    position: Position
    # What a state holds until the first batch is out. Resuming from it draws the seeds again.
    unopened: Position
    is_resumed: bool  # Whether the dataset must be brought to the position.
    last_epoch: int


def opened_epoch(plan: Plan, history: History, has_warm_workers: bool) -> Epoch:
    schedule = plan.schedule(history.saved_rng, history.refuse)
    resumption, last = history.resumption(), history.current()
    interrupted = last.position if last is not None and last.is_interrupted else None
    if history.peeked is not None:
        resumption = _before_peek(history.peeked, schedule, plan, history)
    elif resumption is not None:
        is_retry = not history.is_waiting_to_resume() and resumption.position.phase == "before"
        if interrupted is not None and is_retry:
            # The interrupted try has used the dataset, and noted the state that it had before.
            position = resumption.position._replace(readers=interrupted.readers)
            resumption = resumption._replace(position=position)
        resumption = _for_chosen_epoch(adapted(resumption, plan), schedule, plan, history)
    if resumption is not None:
        position, last_epoch, is_resumed = resumption.position, resumption.last_epoch, True
        if position.seeds.was_set:  # A new process's sampler and dataset have not heard of it.
            for source in (plan.ordering.sampler, plan.source.dataset):
                set_epoch_of(source, position.seeds.epoch)
        schedule.restore(resumption)
    else:
        position, last_epoch, is_resumed = next_position(last, schedule, plan, history), 0, False
        if interrupted is not None and _can_go_back(position.readers, plan.workers.copies):
            # The dataset may have given samples that the loop never got, so it is taken back.
            is_resumed, has_warm_workers = True, False
            position = position._replace(readers=tuple(map(_after_interrupt, interrupted.readers)))
        elif plan.workers.uses_processes and not has_warm_workers:
            position = position._replace(readers=())
        if not has_warm_workers:
            position = position._replace(seeds=position.seeds._replace(base_seed=None))
        schedule.begin(position)
        position = position._replace(readings=schedule.readings(position.order))
    readers = position.readers or (SourcePosition(),) * plan.workers.copies
    position = position._replace(
        order=schedule.snapshot(), readers=readers, batch_sizes=schedule.batch_sizes
    )
    if position.phase == "before" and plan.ordering.first_task:
        first, step = (
            plan.ordering.first_task,
            plan.ordering.ranks.world_size if plan.ordering.divides else 1,
        )
        position = position._replace(ahead=tuple(range(first + -first % step)))
    if resumption is not None and position.seeds.base_seed is not None:
        seeds = position.seeds._replace(base_seed=schedule.seed_for_new_workers(position))
    else:
        seeds = position.seeds
    if position.phase == "before":
        with history.saved_rng.in_use():
            seeds = _drawn(seeds, schedule, plan)
    schedule.draw_order(position, seeds)
    lanes = schedule.lanes(position, seeds, functools.partial(with_lanes, plan, history.warn_once))
    opened = position._replace(seeds=seeds, readings=None, lanes=lanes)
    if position.phase == "during":
        position = position._replace(lanes=lanes)
    return Epoch(schedule, opened, position, is_resumed, max(last_epoch, seeds.epoch))


def _before_peek(peeked: Position, schedule: Schedule, plan: Plan, history: History) -> Resumption:
    """Return the position that the peek began from, in whichever epoch is now wanted."""
    seeds = next_position(history.current(), schedule, plan, history).seeds
    seeds = peeked.seeds._replace(epoch=seeds.epoch, was_set=seeds.was_set)
    epochs = schedule.sampler_epochs(peeked.order)  # The program may have set another since.
    readings = {
        name: value for name, value in (peeked.readings or {}).items() if name not in epochs
    }
    readers = peeked.readers if len(peeked.readers) == plan.workers.copies else ()
    return Resumption(peeked._replace(seeds=seeds, readings=readings, readers=readers), seeds.epoch)


def _can_go_back(readers: tuple[SourcePosition, ...], copies: int) -> bool:
    return len(readers) == copies and any(r.state or r.opening_state or r.earlier for r in readers)


def _after_interrupt(reader: SourcePosition) -> SourcePosition:
    """Where the next epoch begins, for a dataset that has read beyond `reader`."""
    position = reader.carried_over()
    if reader.start is None or reader.has_ended:
        return position
    earlier = position.earlier
    if reader.state and earlier and not (earlier.state or earlier.opening_state):
        # There is no earlier state to replay from, so this one is loaded if the dataset differs.
        position = position._replace(opening_state=reader.state._replace(taken=-1))
    # The carried values are those of the epoch's start, and would undo the stream's own state.
    return position._replace(carried={})


def following(position: Position, plan: Plan) -> Position:
    is_persistent = plan.workers.is_persistent and plan.workers.count > 0
    return position.next_epoch(is_persistent or not plan.workers.uses_processes, is_persistent)


def next_position(
    last: Progress | None, schedule: Schedule, plan: Plan, history: History
) -> Position:
    """The start of the epoch that `iter()` would begin now, if no state is loaded."""
    position = Position()
    if last is not None:
        position = following(last.position._replace(order=last.issued), plan)
    given = _changed(schedule.sampler_epochs(position.order), history.sampler_epochs)
    requested = history.requested_epoch
    epoch = next(n for n in (given, requested, history.last_epoch + 1) if n is not None)
    seeds = position.seeds._replace(epoch=epoch, was_set=epoch == requested)
    return position._replace(seeds=seeds)


def _changed(epochs: SavedAttributes, before: SavedAttributes) -> int | None:
    """A new sampler's epoch is 0, so that is no change."""
    changed = [int(n) for name, n in epochs.items() if n != before.get(name, 0) and int(n) >= 0]
    return changed[0] if changed else None


def adapted(resumption: Resumption, plan: Plan) -> Resumption:
    """Fit the positions of the dataset's copies to this loader's copies, or refuse the state."""
    position, has_as_many = (
        resumption.position,
        len(resumption.position.readers) == plan.workers.copies,
    )
    if has_as_many and resumption.is_own_rank:
        return resumption
    # Another rank's stream tells how many batches this rank's own stream must be read again.
    readers = tuple(
        SourcePosition(r.taken, None, start=r.start, carried=r.carried)
        if r.start
        else SourcePosition()
        for r in position.readers
        if has_as_many
    )
    is_stepped = plan.ordering.divides and plan.source.divides_itself and position.phase == "during"
    if is_stepped and (position.has_traded or any(r.has_ended for r in position.readers)):
        raise ValueError(
            "the state is another rank's, and some rank's stream had ended, so it does not say how "
            f"far this rank had come. Save and load a state on each rank. {START_AFRESH}"
        )
    has_own_states = any(reader.state or reader.earlier for reader in position.readers)
    if has_own_states and not any(reader.start for reader in readers):
        fault = (
            "are another rank's. Save and load a state on each rank"
            if has_as_many
            else "were saved with another num_workers. Give the loader the number that it had"
        )
        raise ValueError(f"the dataset's own states in this state {fault}. {START_AFRESH}")
    if resumption.is_own_rank or plan.ordering.is_dealt:
        return resumption._replace(position=position._replace(readers=readers), is_own_rank=True)
    order = position.order._replace(digest=None)  # This rank's sampler gives other indices.
    return Resumption(position._replace(order=order, readers=readers), resumption.last_epoch)


def _for_chosen_epoch(
    resumption: Resumption, schedule: Schedule, plan: Plan, history: History
) -> Resumption | None:
    """Move on to a later epoch that `set_epoch` has asked for. None if it asks for an earlier."""
    position, epoch = resumption.position, history.requested_epoch
    saved, readings = position.seeds.epoch, position.readings or {}
    if epoch is None:
        # A loop sets its sampler's epoch by habit, so that alone never drops the rest of one.
        epochs = schedule.sampler_epochs(position.order)
        later = [int(n) for name, n in epochs.items() if int(n) > int(readings.get(name, n))]
        if not later or (position.phase == "during" and schedule.count_left(position) != 0):
            return resumption
        epoch = later[0]
    elif epoch == saved:
        seeds = position.seeds._replace(was_set=True)
        return resumption._replace(position=position._replace(seeds=seeds))
    elif epoch < saved:
        history.warn_once(
            "earlier epoch",
            f"set_epoch({epoch}) goes back before epoch {saved} of the loaded state, so the state "
            f"is not used. To go on from it, begin with set_epoch({saved}).",
        )
        return None
    if position.phase == "during":
        if left := schedule.count_left(position):
            history.warn_once(
                "later epoch",
                f"set_epoch({epoch}) leaves out the last {left} batches of epoch {saved}, where "
                f"the loaded state is. To get them, begin with set_epoch({saved}).",
            )
        readings = {n: value for n, value in readings.items() if n not in position.order.carried}
        order_left, *readers = (
            each._replace(has_ended=each.has_ended or None)
            for each in (position.order, *position.readers)
        )
        position = following(position._replace(order=order_left, readers=tuple(readers)), plan)
    seeds = position.seeds._replace(epoch=epoch, was_set=epoch == history.requested_epoch)
    position = position._replace(seeds=seeds, readings=readings)
    return resumption._replace(position=position, last_epoch=epoch)


def _drawn(seeds: EpochSeeds, schedule: Schedule, plan: Plan) -> EpochSeeds:
    """Draw what stock draws, in its order, since the global generator is the user's too."""
    if (seed := plan.ordering.seed) is not None:
        base_seed = derived(seed, seeds.epoch, plan.ordering.ranks.rank, "workers") >> 1
        return seeds._replace(base_seed=base_seed, pipe_seed=derived(seed, seeds.epoch, "pipe"))
    if seeds.base_seed is not None:  # The workers are persistent, and have had an epoch.
        schedule.open()
        return seeds._replace(pipe_seed=_drawn_pipe_seed(plan, seeds.epoch))
    pipe_seed = _drawn_pipe_seed(plan, seeds.epoch)
    if plan.workers.count:
        iter(plan.ordering.sampler)
    else:
        schedule.open()
    base_seed = drawn_seed(plan.ordering.generator)
    if plan.workers.count:
        schedule.open()
        _drawn_pipe_seed(plan, seeds.epoch)
    return seeds._replace(base_seed=base_seed, pipe_seed=pipe_seed)


def _drawn_pipe_seed(plan: Plan, epoch: int) -> int | None:
    if not isinstance(plan.source.dataset, IterDataPipe):
        return None
    if plan.ordering.divides:  # Agreeing on a seed would make a peek wait for the other ranks.
        return derived(0, epoch, "pipe")
    return seed_shared_by_ranks(plan.ordering.generator, plan.pipe_group)
