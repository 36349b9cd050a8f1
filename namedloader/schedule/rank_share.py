"""One rank's share of an indexed epoch: of each step's W batches, rank r takes the r-th.

A position is always between two steps, and counts the batches of all ranks. It is therefore the
same on every rank, and means the same for any number of ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..rng.accessors import StateAccessors
from ..state.fingerprint import Fingerprint
from ..state.position import Position, Resumption, SourcePosition, Task
from ..state.stored import ALL_RANKS
from .ordering import IndexedSchedule, Schedule, plain_batching
from .permutation import PermutationSchedule, is_plain
from .sampler import SamplerSchedule


class RankShare(Schedule):
    """Wraps the schedule of the whole epoch, and evens out its last step as `uneven=` says."""

    @functools.cached_property
    def _whole(self) -> IndexedSchedule:
        kind = PermutationSchedule if is_plain(self._ordering.sampler) else SamplerSchedule
        return kind(self._ordering, self._source, self._batching, self._saved_rng, self._warn)

    def begin(self, position: Position) -> None:
        self._whole.begin(position)
        self.batch_sizes, self.disagreement = self._whole.batch_sizes, self._whole.disagreement

    def restore(self, resumption: Resumption) -> None:
        self._whole.restore(resumption._replace(is_own_rank=True))  # All ranks have one order.
        self.batch_sizes, self.disagreement = self._whole.batch_sizes, self._whole.disagreement

    def open(self) -> None:
        self._whole.open()

    def next_task(self) -> Task | None:
        (rank, world_size), uneven = self._ordering.ranks, self._ordering.uneven
        count, task = self._whole.next_step(self._ordering.ranks)
        self.first_step_crc = self._whole.first_step_crc
        if count == world_size or (rank < count and uneven != "drop"):
            return task
        return task._replace(is_filler=True) if task is not None and uneven == "pad" else None

    def skip(self, tasks: int) -> None:
        self._whole.skip(tasks * self._ordering.ranks.world_size)

    def snapshot(self) -> SourcePosition:
        return self._whole.snapshot()

    def rewind(self, snapshot: SourcePosition) -> None:
        self._whole.rewind(snapshot)

    def _steps_in(self, batches: int) -> int:
        rank, world_size = self._ordering.ranks
        extra = {"pad": world_size - 1, "drop": 0, "keep": world_size - 1 - rank}
        return (batches + extra[self._ordering.uneven]) // world_size

    def length(self, stock_length: Callable[[], int]) -> int:
        return self._steps_in(stock_length())

    def count_left(self, position: Position) -> int | None:
        left = self._whole.count_left(position)
        return None if left is None else self._steps_in(max(left, 0))

    def workers_for(self, task: Task, count: int) -> Sequence[int]:
        step = task.number // self._ordering.ranks.world_size
        return super().workers_for(task._replace(number=step), count)

    def fingerprint(self) -> Fingerprint:
        always, within, key, _ = self._whole.fingerprint()
        always["seed"] = self._ordering.order_seed
        if plain_batching(self._ordering.sampler) is not None:
            del always["batch_size"]
        # A dataset's own state differs between the ranks.
        return Fingerprint(always, within, key if self._source.has_position else ALL_RANKS)

    def _found_accessors(self) -> StateAccessors:
        return self._whole.accessors
