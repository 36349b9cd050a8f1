"""The tasks in flight.

A task stays open from when the schedule gives it until its delivery has been handed to the user. So
whatever becomes of the workers, the open tasks and the position are enough to go on.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from ..device.transfer import Transfer
from ..plan.loader_plan import Plan
from ..schedule.ordering import Schedule
from ..state.position import Position, SourcePosition, Task
from ..workers.delivery import Delivery

# While one batch is late, the workers that are free go on, up to this many times the usual tasks.
_MOST_STRETCH = 4
_AVERAGED = 16
# A task that has killed this many workers is not tried again as it is.
_MOST_DEATHS = 2


@dataclass(slots=True, eq=False)
class Slot:
    """An open task."""

    task: Task
    worker: int
    before: SourcePosition  # The schedule's position before this task.
    delivery: Delivery | None = None
    transfer: Transfer | None = None
    deaths: int = 0  # Of workers that were making this task.


class TasksInFlight:
    """Takes tasks from the schedule, gives each a worker, and says which delivery is due."""

    def __init__(self, schedule: Schedule, plan: Plan, position: Position) -> None:
        self._schedule, self._plan = schedule, plan
        self.open: dict[int, Slot] = {}
        self.issued = position.order  # The schedule's position after its last task.
        self._already_delivered = set(position.ahead)
        self._deaths: dict[int, Delivery] = {}
        self._is_opening = self.is_exhausted = False
        self.size = plan.tasks_in_flight()  # How many tasks should be open.
        # Under `concurrent_reads=` the size follows from the calls that the latest batches needed.
        self._calls = deque[int](maxlen=_AVERAGED) if plan.source.overlaps_batches else None
        self._plan_dealing()

    def _plan_dealing(self) -> None:
        plan = self._plan
        # Where no batch depends on who makes it, a task goes to whichever worker is free.
        is_seeded = plan.ordering.seed is not None
        is_interchangeable = is_seeded or not plan.workers.uses_processes
        self._balances = is_interchangeable and not plan.source.has_position
        self._stretches = self._balances and is_seeded and plan.workers.count > 1

    # ---- tasks out ----

    def open_next(self) -> Slot | None:
        """Open the next task, if there is one."""
        while not self.is_exhausted:
            if self._is_opening:
                self._schedule.rewind(self.issued)
            self._is_opening = True
            task, before, after = self._schedule.next_task(), self.issued, self._schedule.snapshot()
            slot = None
            if task is not None and task.number not in self._already_delivered:
                if before.start is not after.start:
                    before = before._replace(start=after.start, carried=after.carried)
                worker = self._worker_for(task) if self._plan.workers.count > 1 else 0
                slot = Slot(task, worker, before)
                if (calls := self._calls) is not None:
                    calls.append(self._plan.source.calls_for(task))
                    self.size = self._plan.tasks_in_flight(sum(calls) / len(calls))
            # No call from here on, so that an interrupt finds all of this done or none of it.
            if slot is not None:
                self.open[slot.task.number] = slot
            self.issued, self.is_exhausted, self._is_opening = after, task is None, False
            if slot is not None:
                return slot
        return None

    def open_answered(self, batch: object, is_filler: bool) -> Slot:
        """Open a task for a batch that another rank has made, or that has been set aside."""
        delivery = Delivery(0, -1, 0, is_filler=is_filler, batch=batch)
        slot = Slot(Task(-1, None, None, is_filler=True), 0, self.issued, delivery)
        self.open[slot.task.number] = slot
        return slot

    def _worker_for(self, task: Task) -> int:
        workers = self._schedule.workers_for(task, self._plan.workers.count)
        slots = self.open.values()
        if self._balances:
            return min(workers, key=[s.worker for s in slots if s.delivery is None].count)
        if self._plan.workers.in_order:
            return workers[0]
        leaving = next((slot for slot in slots if slot.delivery is not None), None)
        return min(workers, key=[s.worker for s in slots if s is not leaving].count)

    def reassign(self, plan: Plan) -> None:
        """Deal the open tasks to the workers of this plan."""
        self._plan = plan
        self._plan_dealing()
        calls = self._calls
        self.size = self._plan.tasks_in_flight(sum(calls) / len(calls) if calls else 1)
        for slot in self.open.values():
            slot.worker = self._schedule.workers_for(slot.task, plan.workers.count or 1)[0]

    def is_short_of_work(self) -> bool:
        """Whether workers are idle that could go on past a late batch."""
        size = self.size
        if not self._stretches or len(self.open) >= _MOST_STRETCH * size:
            return False
        return sum(slot.delivery is None for slot in self.open.values()) < size

    # ---- deliveries back ----

    def accept(self, delivery: Delivery) -> None:
        if delivery.outcome == "death":
            self._deaths[delivery.worker] = delivery
        elif slot := self.open.get(delivery.number):
            slot.delivery = delivery

    def has_lost_a_worker(self) -> bool:
        return bool(self._deaths)

    def drop_deliveries(self) -> None:
        """Forget all that has not been handed over, so that new workers can make it again."""
        self._deaths = {}
        for slot in self.open.values():
            slot.delivery = slot.transfer = None

    def due(self, after: Slot | None = None) -> Slot | None:
        """The slot to hand over next, or the one that follows `after`, if its delivery is here."""
        for slot in self.open.values():
            if slot is not after:
                if slot.delivery is not None:
                    return slot
                if self._plan.workers.in_order:
                    break
        # A death does not wait its turn: another worker may be stuck on a lock that the dead one
        # held.
        for slot in self.open.values() if self._deaths and after is None else ():
            if slot.worker in self._deaths and slot.delivery is None:
                return Slot(slot.task, slot.worker, slot.before, self._deaths[slot.worker])
        return None

    def after_death(self, task: Task, place: int | None) -> str:
        """Decide what new workers do about the task of a dead one. Return that as a sentence.

        :param place: which of the task's samples was being read, if that is known.
        """
        slot, source = self.open[task.number], self._plan.source
        slot.deaths += 1
        if slot.deaths < _MOST_DEATHS:
            return "If the loop goes on, new workers make that batch again."
        if not source.is_indexed:
            lane_of = self._schedule.lane_of
            self._schedule.end_lane(lane := lane_of(task, slot.worker))
            self.open = {n: s for n, s in self.open.items() if lane_of(s.task, s.worker) != lane}
            return (
                "It is the second time, so from here on that worker's stream or lane is left out."
            )
        if task.is_void:  # The worker dies without reading anything.
            del self.open[task.number]
        elif place is None or not self._plan.batching.is_batched or len(task.indices) == 1:
            slot.task = task._replace(is_void=True)
        else:
            slot.task = task._replace(
                indices=[each for at, each in enumerate(task.indices) if at != place]
            )
            slot.deaths = 0
            return f"It is the second time, so from here on that {source.item_name} is left out."
        return "It is the second time, so from here on that batch is left out."

    def note_end(self, slot: Slot, delivery: Delivery) -> None:
        self._schedule.end_lane(self._schedule.lane_of(slot.task, slot.worker), delivery.lane)

    def position_after(self, position: Position, slot: Slot, delivery: Delivery) -> Position:
        seeds, _, _, ahead, readers, batches, skipped, sizes, _, lanes, bad, traded = position
        order, task = self.issued, slot.task
        for other in self.open.values():
            if other is not slot:
                order = other.before
                break
        if ahead or not self._plan.workers.in_order:
            early = () if self._plan.workers.in_order else (task.number,)
            ahead = tuple(n for n in (*ahead, *early) if n >= order.taken)
        if delivery.changes is not None:
            at = slot.worker
            readers = (
                *readers[:at],
                readers[at].updated(delivery.changes, task),
                *readers[at + 1 :],
            )
        batches += delivery.outcome == "batch"
        if delivery.skipped:
            skipped += len(delivery.skipped)
            if self._plan.source.repeated_samples:
                bad |= {int(index) for index, _ in delivery.skipped}  # type: ignore[call-overload]
        if lanes is not None and delivery.lane is not None:
            lanes = lanes.after(delivery.lane)
        fields = seeds, "during", order, ahead, readers, batches, skipped, sizes, None, lanes
        return tuple.__new__(Position, (*fields, bad, traded))
