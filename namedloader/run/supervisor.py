"""Starts, feeds, restarts and stops the workers.

Talking to workers is the one thing that cannot be done twice. If an interrupt cuts it short, they
are replaced, and the new ones make the open tasks again in fresh shared memory.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from time import perf_counter

from ..plan.loader_plan import Plan
from ..rng.generators import SavedGlobalRng, derived
from ..state.position import Position, Reason, SourcePosition, Start
from ..workers.delivery import Delivery
from ..workers.inline import Inline
from ..workers.interface import STOP_SECONDS, Activity, Workers
from ..workers.pin_thread import Pinned
from ..workers.processes import Processes
from ..workers.threads import Threads
from .in_flight import Slot, TasksInFlight

# A lock refuses a wait that is too long, such as that of timeout=inf.
_LONGEST_WAIT_SECONDS = 3600.0

_runs = itertools.count(1)


class Supervisor:
    """Owns the pool of workers, which may last for many epochs, and keeps them supplied with
    tasks."""

    _plan: Plan
    _in_flight: TasksInFlight

    def __init__(self, saved_rng: SavedGlobalRng) -> None:
        self._saved_rng, self.has_workers = saved_rng, False
        self._pool: Workers | None = None
        self._stop_pool: Callable[[], object] = tuple
        self._needs_restart = False
        self._pid, self._run = os.getpid(), 0
        self._awaited_reports: set[int] = set()
        self._reports: list[Delivery] = []

    def needs_restart(self) -> bool:
        # In a forked child, the workers are still the parent's.
        return self._needs_restart or (self._in_flight.size > 0 and self._pid != os.getpid())

    def request_restart(self) -> None:
        self._needs_restart = True

    def finish_epoch(self) -> bool:
        """Wait for the open tasks of an epoch that was left early, so that their memory can serve
        the next. Return whether the workers can serve it too."""
        if self._pool is None or self.needs_restart() or not self.has_workers:
            return False
        if self._plan.source.overlaps_batches:  # The next Start makes them drop their reads.
            return not self._in_flight.has_lost_a_worker()
        in_flight, deadline = self._in_flight, perf_counter() + STOP_SECONDS
        while any(slot.delivery is None for slot in in_flight.open.values()):
            if in_flight.has_lost_a_worker() or perf_counter() > deadline:
                break
            self.collect(deadline - perf_counter())
        return not in_flight.has_lost_a_worker()

    def begin(
        self,
        plan: Plan,
        in_flight: TasksInFlight,
        position: Position,
        reason: Reason,
        is_warm: bool,
    ) -> None:
        """Bring the workers to the position, and hand them the open tasks."""
        self._needs_restart = True
        self._plan, self._in_flight, self._run = plan, in_flight, next(_runs)
        self.has_workers = plan.workers.count > 0
        in_flight.drop_deliveries()
        if self._pool is None or not is_warm:
            self._stop_pool()
            self._pool, self._pid = self._new_pool(position), os.getpid()
            self._stop_pool = weakref.finalize(self, _stop, self._pool, self._pid)
        starts = self._starts(position, reason, is_warm)
        self._awaited_reports = {worker for worker, s in enumerate(starts) if s.wants_report}
        self._pool.begin(starts)
        for slot in in_flight.open.values():
            self._pool.submit(slot.worker, slot.task)
        self._needs_restart = False

    def _new_pool(self, position: Position) -> Workers:
        plan, seeds = self._plan, position.seeds
        if not plan.workers.count:
            return Inline(plan.recipe, self._saved_rng)
        pool: Workers
        if plan.workers.uses_processes:
            pool = Processes(
                plan.recipe,
                plan.workers,
                plan.tasks_in_flight(),
                seeds.base_seed or 0,
                seeds.pipe_seed,
            )
        else:
            pool = Threads(plan.recipe, plan.workers.count)
        return pool if plan.workers.pins_for is None else Pinned(pool, plan.workers.pins_for)

    def _starts(self, position: Position, reason: Reason, is_warm: bool) -> list[Start]:
        plan, seeds, source = self._plan, position.seeds, self._plan.source
        is_opening = position.phase == "before" and reason != "restart"
        # A new process's dataset is the one that was built, unless it keeps a state of its own.
        can_differ = is_warm or not plan.workers.count or source.state_holder is not None
        has_threads = plan.workers.count > 0 and not plan.workers.uses_processes
        wants_report = is_opening and source.has_position and can_differ and not has_threads
        is_unheard = (is_warm and plan.workers.uses_processes) or (
            reason != "epoch" and position.phase == "before"
        )
        epoch_seed, starts = plan.ordering.seed_of(seeds.epoch), []
        for worker in range(count := max(plan.workers.count, 1)):
            has_copy = worker < len(position.readers)
            start = Start(
                run=self._run,
                reason=reason,
                position=position.readers[worker] if has_copy else SourcePosition(),
                seed=None if epoch_seed is None else derived(epoch_seed, "worker", worker),
                pipe_seed=seeds.pipe_seed,
                epoch=seeds.epoch if seeds.was_set and is_unheard and has_copy else None,
                wants_report=wants_report,
                epoch_number=seeds.epoch,
                abandons_earlier=source.overlaps_batches,
                lanes=position.lanes and position.lanes.of_worker(worker, count),
            )
            starts.append(start)
        return starts

    def reports(self, seconds: float) -> list[Delivery]:
        """Wait for the workers that were asked where their datasets begin."""
        deadline = perf_counter() + seconds
        while self._awaited_reports and not self._in_flight.has_lost_a_worker():
            self.collect(deadline - perf_counter())
            if perf_counter() > deadline:
                break
        reports, self._reports, self._awaited_reports = self._reports, [], set()
        return reports

    def fill(self, extra: int = 0) -> None:
        """Open tasks until the usual number and `extra` more are in flight, or none is left."""
        in_flight = self._in_flight
        while len(in_flight.open) < in_flight.size + extra and self._submit_next():
            pass

    def stretch(self) -> None:
        """Give idle workers the tasks beyond a late batch."""
        while self._in_flight.is_short_of_work() and self._submit_next():
            pass

    def _submit_next(self) -> bool:
        assert self._pool is not None
        opened = self._in_flight.open
        count = len(opened)
        try:
            self._needs_restart = True
            slot = self._in_flight.open_next()
        except Exception:
            self._needs_restart = len(opened) > count  # A sampler's error leaves workers sound.
            raise
        if slot is not None:
            self._pool.submit(slot.worker, slot.task)
        self._needs_restart = False
        return slot is not None

    def made_now(self) -> Slot | None:
        """Make the next batch in this thread. Return None once the schedule has no more tasks."""
        if self._in_flight.open or self._submit_next():
            self.collect(0)
        return self._in_flight.due()

    def collect(self, seconds: float) -> bool:
        """Wait, and give what has come to the open tasks. Return whether anything has."""
        assert self._pool is not None
        if self.has_workers:
            self._pool.wait(min(max(seconds, 0), _LONGEST_WAIT_SECONDS))
        self._needs_restart = True
        deliveries = self._pool.collect()
        for delivery in deliveries:
            is_current = delivery.run == self._run
            if (is_current and delivery.number >= 0) or delivery.outcome == "death":
                self._in_flight.accept(delivery)
            elif is_current and delivery.worker in self._awaited_reports:
                self._awaited_reports.remove(delivery.worker)
                self._reports.append(delivery)
        self._needs_restart = False
        return bool(deliveries)

    def activity(self, worker: int) -> Activity:
        assert self._pool is not None
        return self._pool.activity(worker)

    def processes(self) -> list[BaseProcess]:
        return [] if self._pool is None else self._pool.processes()

    def close(self) -> None:
        self._pool = None
        self._stop_pool()


def _stop(pool: Workers, owner: int) -> None:
    if os.getpid() == owner:  # In a forked child they are still the parent's.
        pool.close()
