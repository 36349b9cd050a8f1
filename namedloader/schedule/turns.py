"""Schedules for sequential sources, whose tasks only say whose turn it is to give a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..rng.accessors import GLOBALS, Role, StateAccessors
from ..state.fingerprint import Fingerprint
from ..state.position import Position, Resumption, SourcePosition, Task
from .ordering import Schedule


class TurnSchedule(Schedule):
    """Task k is a turn of lane k mod L. The turns of other ranks and ended lanes are left out."""

    _count: int  # How many lanes there are on all ranks.
    _firsts: dict[int, int]  # For each of this rank's lanes that goes on, its first task.

    def begin(self, position: Position) -> None:
        self._taken = 0

    def restore(self, resumption: Resumption) -> None:
        position = resumption.position
        self.begin(position)
        self.accessors.write(position.readings or {}, Role.GIVEN)
        self._saved_rng.adopt(position.readings or {})

    def next_task(self) -> Task | None:
        taken, count, firsts = self._taken, self._count, self._firsts
        if firsts.get(taken % count, taken + 1) > taken:
            if not firsts:
                return None
            taken = min(max(first, taken + (n - taken) % count) for n, first in firsts.items())
        self._taken = taken + 1
        return Task(taken, None, None)

    def end_lane(self, lane: int) -> None:
        self._firsts.pop(lane, None)

    def snapshot(self) -> SourcePosition:
        return SourcePosition(self._taken)

    def rewind(self, snapshot: SourcePosition) -> None:
        self._taken = snapshot.taken

    def fingerprint(self) -> Fingerprint:
        fingerprint, sizing, packing = (
            super().fingerprint(),
            self._batching.sizing,
            self._batching.packing,
        )
        batcher = {"sort_window": sizing and sizing.window, "pack": packing and packing.signature}
        return fingerprint._replace(within_epoch=fingerprint.within_epoch | batcher)


class StreamSchedule(TurnSchedule):
    """Each worker's copy of a user's stream is one lane."""

    def begin(self, position: Position) -> None:
        self._taken = position.order.taken if position.phase == "during" else 0
        self._count = self._ordering.copies
        self._firsts = dict.fromkeys(range(self._count), 0)

    def fingerprint(self) -> Fingerprint:
        ordering, (always, within, key, _) = self._ordering, super().fingerprint()
        readers = {"stream_workers": ordering.copies, "stream_ranks": ordering.ranks.world_size}
        return Fingerprint({"kind": "stream"} | always, readers | within, key)

    def length(self, stock_length: Callable[[], int]) -> int:
        if self._batching.sizing or self._batching.packing:
            raise TypeError("a stream that is batched by budget= or pack= has no length.")
        return stock_length()

    def workers_for(self, task: Task, count: int) -> Sequence[int]:
        return [worker for worker in super().workers_for(task, count) if worker in self._firsts]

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
