"""Schedules for sequential sources, whose tasks only say whose turn it is to give a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..rng.accessors import GLOBALS, Role, StateAccessors
from ..state.fingerprint import Fingerprint
from ..state.lane_position import FIRST_JOINED_TURN, Joining, LaneReport, Lanes, Rest
from ..state.position import Position, Resumption, SourcePosition, Task
from .ordering import Schedule

_JOINED = -1  # In the place of a lane's number.


class Turns:
    """Task k is a turn of lane k mod `count`. Other ranks' lanes and ended ones are left out.

    :param firsts: for each of this rank's lanes that goes on, its first task.
    """

    def __init__(self, count: int, firsts: dict[int, int]) -> None:
        self.count, self.firsts = count, firsts

    def task_from(self, number: int) -> Task | None:
        count, firsts = self.count, self.firsts
        if firsts.get(number % count, number + 1) > number:
            if not firsts:
                return None
            number = min(max(first, number + (n - number) % count) for n, first in firsts.items())
        return Task(number, None, None)

    def end(self, lane: int, report: LaneReport | None) -> None:
        self.firsts.pop(lane, None)


class LaneTurns(Turns):
    """Once a rank's lanes have ended, the samples that they hold get turns of their own."""

    def __init__(self, lanes: Lanes) -> None:
        count, own = lanes.plan.count, lanes.positions
        super().__init__(count, {n: p.turns * count + n for n, p in own.items() if not p.has_ended})
        self._ended = {number: position for number, position in own.items() if position.has_ended}
        self._rests: dict[int, Rest] = {}
        self._joining: Joining | None = None
        self._join_if_due()

    def lane_of(self, task: Task) -> int:
        turn, lane = divmod(task.number, self.count)
        return _JOINED if turn >= FIRST_JOINED_TURN else lane

    def task_from(self, number: int) -> Task | None:
        if (task := super().task_from(number)) is None or (joining := self._joining) is None:
            return task
        is_first = task.number in self.firsts.values()
        return Task(task.number, joining if is_first else joining._replace(rests=()), None)

    def end(self, lane: int, report: LaneReport | None) -> None:
        if lane == _JOINED:
            self.firsts = {}
        elif self._joining is None:
            if report is not None:
                self._ended[lane] = report.position
                self._rests |= {lane: report.rest} if report.rest else {}
            self.firsts.pop(lane, None)
            self._join_if_due()

    def _join_if_due(self) -> None:
        if self.firsts:
            return
        numbers = sorted(self._ended)
        ended = [self._ended[number] for number in numbers]
        if held := tuple(each for position in ended for each in position.held):
            turns = max(FIRST_JOINED_TURN, *(position.turns for position in ended))
            states = tuple(each for position in ended for each in position.block_states)
            position = ended[0]._replace(turns=turns, held=held, progress=(), block_states=states)
            joining = Joining(position, list(self._rests.values()))
            self._joining, self.firsts = joining, {numbers[0]: turns * self.count + numbers[0]}


class TurnSchedule(Schedule):
    """Its position is the number of the next task."""

    _turns: Turns

    def begin(self, position: Position) -> None:
        self._taken = 0

    def restore(self, resumption: Resumption) -> None:
        position = resumption.position
        self.begin(position)
        self.accessors.write(position.readings or {}, Role.GIVEN)
        self._saved_rng.adopt(position.readings or {})

    def next_task(self) -> Task | None:
        task = self._turns.task_from(self._taken)
        self._taken = self._taken if task is None else task.number + 1
        return task

    def end_lane(self, lane: int, report: LaneReport | None = None) -> None:
        self._turns.end(lane, report)

    def snapshot(self) -> SourcePosition:
        return SourcePosition(self._taken)

    def rewind(self, snapshot: SourcePosition) -> None:
        self._taken = snapshot.taken

    def fingerprint(self) -> Fingerprint:
        fingerprint = super().fingerprint()
        sizing, packing = self._batching.sizing, self._batching.packing
        batcher = {"sort_window": sizing and sizing.window, "pack": packing and packing.signature}
        return fingerprint._replace(within_epoch=fingerprint.within_epoch | batcher)


class StreamSchedule(TurnSchedule):
    """Each worker's copy of a user's stream is one lane."""

    def begin(self, position: Position) -> None:
        self._taken = position.order.taken if position.phase == "during" else 0
        copies = self._ordering.copies
        self._turns = Turns(copies, dict.fromkeys(range(copies), 0))

    def fingerprint(self) -> Fingerprint:
        ordering, (always, within, key, _) = self._ordering, super().fingerprint()
        readers = {"stream_workers": ordering.copies, "stream_ranks": ordering.ranks.world_size}
        return Fingerprint({"kind": "stream"} | always, readers | within, key)

    def length(self, stock_length: Callable[[], int]) -> int:
        if self._batching.sizing or self._batching.packing:
            raise TypeError("a stream that is batched by budget= or pack= has no length.")
        return stock_length()

    def workers_for(self, task: Task, count: int) -> Sequence[int]:
        live = self._turns.firsts
        return [worker for worker in super().workers_for(task, count) if worker in live]

    def seed_for_new_workers(self, position: Position) -> int:
        """A stream must repeat itself, so its workers keep their seeds."""
        if position.phase == "during" or any(reader.carried for reader in position.readers):
            return position.seeds.base_seed or 0
        return super().seed_for_new_workers(position)

    def _found_accessors(self) -> StateAccessors:
        if self._ordering.seed is not None:
            return StateAccessors()
        # With worker processes, the main process only draws their base seed.
        names = ["torch"] if self._ordering.runs_ahead else GLOBALS
        return StateAccessors({name: GLOBALS[name] for name in names})
