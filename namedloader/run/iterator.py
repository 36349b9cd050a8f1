"""The iterator, which hands batches to the loop.

An interrupt may strike anywhere in `next()`. Every step before the hand-over can be done again,
and the hand-over itself makes no call.
"""

from __future__ import annotations

from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any, NoReturn, TypeVar

import torch

from .._torch_private import (
    HookedIterator,
    HookedLoader,
    enable_subclasses,
    is_profiling,
    length_reported,
    never_traced,
    profiler_label,
    subclasses_enabled,
)
from ..plan.loader_plan import Plan
from ..state.position import Position, SourcePosition, Task
from ..workers.delivery import Delivery
from ..workers.diagnosis import Death, stuck
from .advice import float_images_in, remedies_of
from .epoch import opened_epoch
from .history import History, Progress
from .in_flight import Slot, TasksInFlight
from .lockstep import Leaving, Lockstep, Verdict
from .placement import Placement
from .rank_check import CHECKED_STEPS, RankCheck
from .repeat_checks import check_for_repeats
from .review import Review
from .stats import Stats, add_delivery
from .supervisor import Supervisor
from .tuning import Times, Tuner

T = TypeVar("T")

# Without a timeout, a wait of this length gets a warning.
_STALL_SECONDS = 60.0


class Planned(HookedLoader[T]):
    """A loader that can give the plan for its next iterator."""

    def _loader_plan_with_devices(self) -> Plan:
        raise NotImplementedError


class LoaderIterator(HookedIterator[Planned[Any]]):
    """Waits for the batch that is due, and records the position as it hands that batch over."""

    def __init__(self, loader: Planned[Any], plan: Plan, history: History) -> None:
        self._plan, self._history, self._tuner = plan, history, history.tuner
        self._has_lanes = False
        self._supervisor = Supervisor(history.saved_rng)
        has_device = plan.workers.target is not None or plan.workers.pins_for is not None
        self._placement = Placement(plan.workers, self._supervisor) if has_device else None
        self._is_closed = True
        try:
            self.start_epoch(loader)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        sampler, first_task = self._plan.ordering.sampler, self._plan.ordering.first_task
        return self._schedule.length(lambda: len(sampler) - first_task)  # type: ignore[arg-type]

    def __reduce__(self) -> str:
        raise NotImplementedError("an iterator cannot be pickled. Save loader.state_dict().")

    def start_epoch(self, loader: Planned[Any]) -> None:
        history, supervisor = self._history, self._supervisor
        self._began, self._reported_length = perf_counter(), length_reported(loader)
        if self._tuner is not None:
            self._times = Times()
            self._adopt_choice(self._tuner)
        is_warm = supervisor.finish_epoch() and not (history.resumption() or history.peeked)
        self._is_closed = True  # Until the epoch has begun.
        had_lanes, self._has_lanes = self._has_lanes, history.resumes_lanes()
        # Persistent workers may be older than the process group, or than a loaded state.
        if self._plan.ordering.has_stale_ranks() or had_lanes != self._has_lanes:
            plan = loader._loader_plan_with_devices().with_workers(self._plan.workers.count)
            before, self._plan = self._plan, plan.for_lanes(self._has_lanes)
            is_warm = is_warm and _is_alike(before, self._plan)
        plan = self._plan
        schedule, position, unopened, is_resumed, last_epoch = opened_epoch(plan, history, is_warm)
        self._schedule, self._in_flight = schedule, TasksInFlight(schedule, plan, position)
        stats = Stats(workers=plan.workers.count, is_tuned=self._tuner is not None)
        stats.concurrent_reads = plan.source.concurrent_reads
        self._review = Review(plan, history, stats, position.skipped)
        is_warm = is_warm and not is_resumed
        supervisor.begin(
            plan, self._in_flight, position, "resume" if is_resumed else "epoch", is_warm
        )
        supervisor.fill()
        readers = list(position.readers)
        for report in supervisor.reports(plan.workers.timeout or _STALL_SECONDS):
            readers[report.worker] = readers[report.worker].updated(report.changes or {})
            self._review.show_warnings(report)
        self._position = position._replace(readers=tuple(readers))
        unopened = unopened._replace(readers=tuple(readers))
        opening = self._opening(unopened) if is_resumed or plan.ordering.rewinds_peeks else None
        issued, peek_batches = self._in_flight.issued, plan.ordering.peek_batches
        self._progress = Progress(unopened, unopened, issued, stats, peek_batches, opening)
        self._may_be_spent = position.phase == "during" and history.requested_epoch is None
        self._meet_ranks(position)
        last = history.current()
        self._epoch_before = None if last is None or is_resumed else last.position
        stats.remedies = remedies_of(plan, last is not None and last.position.phase == "after")
        history.add(
            self._progress,
            self._in_flight,
            last_epoch,
            schedule.sampler_epochs(self._in_flight.issued),
        )
        self._is_closed = False
        stats.wait_seconds = stats.total_seconds = perf_counter() - self._began

    def _opening(self, unopened: Position) -> Position:
        """Workers have reported their datasets' own states. Without workers, the dataset is
        asked."""
        present = None if self._plan.workers.count else self._plan.source.present_position()
        return unopened if present is None else unopened._replace(readers=(present,))

    def _meet_ranks(self, position: Position) -> None:
        plan, ordering = self._plan, self._plan.ordering
        self._lockstep: Lockstep | None = None
        self._rank_check: RankCheck | None = None
        if ordering.divides and ordering.ranks.world_size > 1 and ordering.group is not None:
            self._rank_check = RankCheck(ordering.group, plan, self._schedule, position)
            if ordering.agrees_each_step:
                self._lockstep = Lockstep(ordering.group, plan, self._history, position.seeds.epoch)
        elif ordering.agrees_each_step and ordering.ranks.world_size > 1:
            self._history.warn_once(
                "no group",
                "there is no process group over which the ranks of this stream could agree to end "
                "together. Call init_process_group first, give ranks= the group, or pass "
                "uneven='keep'.",
            )

    def for_loop(self) -> Iterator[Any]:
        return self if self._lockstep is None else Leaving(self, self._lockstep)

    def close(self) -> None:
        self._is_closed = True
        self._supervisor.close()

    def processes(self) -> list[BaseProcess]:
        return self._supervisor.processes()

    @never_traced
    def __next__(self) -> Any:
        asked, had_subclasses = perf_counter(), subclasses_enabled()
        in_flight, progress = self._in_flight, self._progress
        while True:
            progress.is_interrupted = True
            try:
                slot, delivery, position = self._labelled() if is_profiling() else self._prepared()
            except BaseException as error:
                progress.is_interrupted, progress.has_raised = (
                    not isinstance(error, Exception),
                    True,
                )
                # Python 3.14 can be interrupted after a guard's __enter__, before its block.
                if had_subclasses:
                    enable_subclasses()
                raise
            now = perf_counter()
            # The hand-over.
            self._position, progress.issued, progress.used_at = position, in_flight.issued, now
            del in_flight.open[slot.task.number]
            if delivery.outcome == "spare" and self._lockstep is not None:
                self._lockstep.spare += [delivery.batch]
            progress.is_interrupted = False
            stats = progress.stats
            stats.wait_seconds += now - asked
            stats.total_seconds, asked = now - self._began, now
            if delivery.outcome == "batch":
                stats.batches += 1
                progress.previous, progress.position = progress.position, position
                progress.fillers = delivery.is_filler, progress.fillers[0]
                return delivery.batch
            if delivery.error is not None:
                progress.has_raised = True
                try:
                    raise delivery.error
                finally:  # A cycle through this frame would keep the workers running.
                    del slot, delivery

    def _labelled(self) -> tuple[Slot, Delivery, Position]:
        with torch.profiler.record_function(profiler_label(self._plan.workers.count > 0)):
            return self._prepared()

    def _prepared(self) -> tuple[Slot, Delivery, Position]:
        """Return the next delivery, ready to be handed over, and the position after it."""
        if self._is_closed:
            raise StopIteration
        in_flight, supervisor = self._in_flight, self._supervisor
        if self._tuner is not None:
            self._tune(self._tuner)
        elif supervisor.needs_restart():
            self._restart()
        slot = in_flight.due() or self._awaited()
        steps = self._progress.stats.batches
        if self._rank_check and self._plan.ordering.peek_batches <= steps < CHECKED_STEPS:
            self._rank_check.check()
        slot = slot or self._taken_or_end()
        delivery, position = slot.delivery, self._position
        assert delivery is not None
        if isinstance(delivery.error, Death):
            self._raise_death(delivery.error, slot.task)
        if delivery.outcome == "end":
            in_flight.note_end(slot, delivery)
        if in_flight.size:
            supervisor.fill(extra=1)
        if delivery.warnings or delivery.findings or delivery.skipped or delivery.error:
            self._review.judge(delivery, position)
        if delivery.outcome == "batch" and (lockstep := self._lockstep) is not None:
            if self._agree(lockstep, delivery) == "set aside":
                delivery.outcome = "spare"
            if lockstep.has_traded:
                position = position._replace(has_traded=True)
        if delivery.outcome == "batch":
            if steps == 0:
                stats = self._progress.stats
                stats.remedies = stats.remedies._replace(
                    float_images=float_images_in(delivery.batch)
                )
            if self._placement is not None:
                self._placement.place(slot, delivery, in_flight)
            if self._reported_length is not None and not slot.task.is_filler:
                self._review.check_length(self._reported_length, position.batches + 1)
        add_delivery(self._progress.stats, delivery)
        after = in_flight.position_after(position, slot, delivery)
        if position.phase == "before":
            check_for_repeats(self._plan.ordering, after, self._epoch_before, self._history)
        return slot, delivery, after

    def _raise_death(self, death: Death, task: Task) -> NoReturn:
        """The task stays open, so the next call has new workers make it."""
        self._supervisor.request_restart()
        source, activity = self._plan.source, death.activity
        is_known = (
            activity.task == task.number and activity.place >= 0 and not source.concurrent_reads
        )
        sequel = self._in_flight.after_death(task, activity.place if is_known else None)
        raise RuntimeError(f"{death.explained(task, source)} {sequel}")

    def _tune(self, tuner: Tuner) -> None:
        in_flight, position = self._in_flight, self._position
        stats, before = self._progress.stats, self._times
        if stats.total_seconds - before.step - before.wait >= tuner.pause:
            self._times = Times.of(stats)
            if tuner.count == self._plan.workers.count:
                tuner.observe(before, self._times, self._plan, position.lanes)
        if not in_flight.is_exhausted:  # Otherwise the change can wait for the next epoch.
            self._adopt_choice(tuner)
        plan = self._plan
        if self._supervisor.needs_restart():
            stats.workers = plan.workers.count
            self._position = position._replace(readers=(SourcePosition(),) * plan.workers.copies)
            in_flight.reassign(plan)
            self._restart()
        if not plan.workers.count:
            tuner.before_reading()

    def _adopt_choice(self, tuner: Tuner) -> None:
        if tuner.count != self._plan.workers.count:
            self._supervisor.request_restart()
            self._plan = self._plan.with_workers(tuner.count)

    def _taken_or_end(self) -> Slot:
        if self._lockstep is None:
            self._finish()
        is_filler = self._agree(self._lockstep, None) == "fill"
        return self._in_flight.open_answered(self._lockstep.batch(is_filler), is_filler)

    def _agree(self, lockstep: Lockstep, delivery: Delivery | None) -> Verdict:
        verdict = lockstep.verdict(self._progress.stats.batches, delivery)
        if verdict == "left":  # The epoch is not over, so a state must still hold the rest of it.
            self._stop()
        if verdict == "end":
            self._finish()
        return verdict

    def _restart(self) -> None:
        position = self._position
        if position.phase == "during":
            seeds = position.seeds._replace(base_seed=self._schedule.seed_for_new_workers(position))
            self._position = position._replace(seeds=seeds)
        self._supervisor.begin(
            self._plan, self._in_flight, self._position, "restart", is_warm=False
        )

    def _awaited(self) -> Slot | None:
        """Wait for the batch that is due. Return None once the schedule has no more tasks."""
        in_flight, supervisor, plan = self._in_flight, self._supervisor, self._plan
        if self._placement is not None:
            self._placement.before_reading()
        if not in_flight.size:  # There is nothing to wait for.
            return supervisor.made_now()
        patience = plan.workers.timeout or _STALL_SECONDS
        deadline = perf_counter() + patience
        while True:
            supervisor.fill()
            if not in_flight.open:
                return None
            has_news = supervisor.collect(deadline - perf_counter())
            if (slot := in_flight.due()) is not None:
                return slot
            supervisor.stretch()
            # As in stock, the timeout is for any worker's answer.
            if has_news and plan.workers.timeout:
                deadline = perf_counter() + patience
            elif perf_counter() >= deadline:
                self._report_stall()
                deadline = perf_counter() + patience

    def _finish(self) -> NoReturn:
        progress, issued = self._progress, self._in_flight.issued
        self._position = self._position._replace(phase="after", order=issued, ahead=())
        progress.position, progress.issued = self._position, issued
        progress.used_at = perf_counter()
        if self._may_be_spent and not progress.stats.batches:
            self._review.warn_of_empty_rest(self._position.seeds.epoch)
        self._stop()

    def _stop(self) -> NoReturn:
        self._is_closed = True
        if not (self._plan.workers.is_persistent and self._plan.workers.count):
            self.close()
        raise StopIteration

    def _report_stall(self) -> None:
        slots, timeout = self._in_flight.open, self._plan.workers.timeout
        slot = next(slot for slot in slots.values() if slot.delivery is None)
        activity = self._supervisor.activity(slot.worker)
        text = stuck(activity, slots.get(activity.task, slot).task, self._plan.source)
        if timeout:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {text}")
        opening = f"the DataLoader has had no batch for {_STALL_SECONDS:g} seconds, and no timeout="
        self._history.warn_once("stall", f"{opening} is set. {text}")


def _is_alike(plan: Plan, other: Plan) -> bool:
    """Whether workers that were started under one plan can serve the other."""
    is_same_kind = plan.ordering.kind is other.ordering.kind
    return is_same_kind and not plan.ordering.has_stale_ranks()
