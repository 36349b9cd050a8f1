"""The order of a user's stream: the workers take turns, and each gives its own next batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..resume.accessors import GLOBALS, Role, StateAccessors
from ..resume.position import Position, Resumption, SourcePosition, Task
from ..state.fingerprint import Fingerprint
from .base import Order


class StreamOrder(Order):
    """Task k asks worker k mod n. Numbers that fall to an exhausted worker are passed over."""

    def begin(self, position: Position) -> None:
        self._taken = position.order.taken if position.phase == "during" else 0
        self._exhausted: set[int] = set()

    def restore(self, resumption: Resumption) -> None:
        position = resumption.position
        self.begin(position)
        self.accessors.write(position.readings or {}, Role.GIVEN)
        self._saved_rng.adopt(position.readings or {})

    def next_task(self) -> Task | None:
        count = self._settings.num_workers or 1
        if len(self._exhausted) == count:
            return None
        while self._taken % count in self._exhausted:
            self._taken += 1
        self._taken += 1
        return Task(self._taken - 1, None, None)

    def snapshot(self) -> SourcePosition:
        return SourcePosition(self._taken)

    def rewind(self, snapshot: SourcePosition) -> None:
        self._taken = snapshot.taken

    def fingerprint(self) -> Fingerprint:
        settings, (always, within, key, _) = self._settings, super().fingerprint()
        sizing = settings.recipe.sizing
        return Fingerprint(
            {"kind": "stream"} | always,
            within
            | {
                "stream_workers": settings.copies,
                "stream_ranks": settings.ranks.world_size,
                "sort_window": None if sizing is None else sizing.window,
                "pack": settings.recipe.packing and settings.recipe.packing.signature,
            },
            key,
        )

    def length(self, stock_length: Callable[[], int]) -> int:
        if self._settings.recipe.sizing or self._settings.recipe.packing:
            raise TypeError("a stream that is batched by budget= or pack= has no length.")
        return stock_length()

    def workers_for(self, task: Task) -> Sequence[int]:
        return [worker for worker in super().workers_for(task) if worker not in self._exhausted]

    def retire(self, worker: int) -> bool:
        self._exhausted.add(worker)
        return True

    def seed_for_new_workers(self, position: Position) -> int:
        """A stream must repeat itself, so its workers keep their seeds."""
        if position.phase == "during" or any(reader.carried for reader in position.readers):
            return position.seeds.base_seed or 0
        return super().seed_for_new_workers(position)

    def _found_accessors(self) -> StateAccessors:
        if self._settings.options.seed is not None:
            return StateAccessors()
        # With processes, this one only draws their base seed.
        names = ["torch"] if self._settings.uses_processes else GLOBALS
        return StateAccessors({name: GLOBALS[name] for name in names})
