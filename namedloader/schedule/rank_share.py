"""One rank's share of an indexed epoch: of each step's W batches, rank r takes the r-th.

A position is always between two steps, and counts the batches of all ranks. It is therefore the
same on every rank, and means the same for any number of ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..rng.accessors import StateAccessors
from ..rng.generators import derived
from ..state.fingerprint import Fingerprint
from ..state.position import EpochSeeds, Position, Resumption, SourcePosition, Split, Task
from ..state.stored import ALL_RANKS
from .last_steps import Batches
from .listed import ListedSteps
from .ordering import Schedule, Step, plain_batching
from .permutation import PermutationSchedule
from .sampler import SamplerSteps


class RankShare(Schedule):
    """Wraps the schedule of the whole epoch, and evens out its last steps as `uneven=` says."""

    # The whole epoch's last batches once they are being split, each with the position before it.
    _last: list[tuple[SourcePosition, Task]] | None = None
    _split: Split | None = None

    @functools.cached_property
    def _whole(self) -> PermutationSchedule | SamplerSteps | ListedSteps:
        kind = self._ordering.whole_kind
        assert kind is not None and issubclass(
            kind, (PermutationSchedule, SamplerSteps, ListedSteps)
        )
        return kind(self._ordering, self._source, self._batching, self._saved_rng, self._refuse)

    def begin(self, position: Position) -> None:
        self._whole.begin(position)
        self.batch_sizes, self._epoch = self._whole.batch_sizes, position.seeds.epoch

    def restore(self, resumption: Resumption) -> None:
        position = resumption.position
        whole = position._replace(order=position.order._replace(split=None))
        self._whole.restore(resumption._replace(position=whole))
        self.batch_sizes, self._epoch = self._whole.batch_sizes, position.seeds.epoch
        self._split = position.order.split if position.phase == "during" else None

    def open(self) -> None:
        self._whole.open()

    def refitted(self, position: Position) -> Position:
        return self._whole.refitted(position)

    def draw_order(self, position: Position, seeds: EpochSeeds) -> None:
        self._whole.draw_order(position, seeds)

    def next_task(self) -> Task | None:
        ordering, (rank, world_size) = self._ordering, self._ordering.share
        if not self._split and ordering.splitter and self._whole.left(2 * world_size) % world_size:
            self._split = Split(self._whole.snapshot().taken, 0)
        split = self._split
        count, task = self._split_step(split) if split else self._whole.next_step(ordering.share)
        if count == world_size or (rank < count and ordering.last_step != "drop"):
            return task
        return task._replace(is_filler=True) if task and ordering.last_step == "pad" else None

    def _split_step(self, split: Split) -> Step:
        if self._last is None:
            self._last = self._whole.rest()
        (rank, world_size), splitter = self._ordering.share, self._ordering.splitter
        batches = _without_first([list(task.indices) for _, task in self._last], split.used)
        step = splitter(batches, world_size) if batches and splitter else batches[:world_size]
        self._split = Split(split.number + len(step), split.used + sum(map(len, step)))
        if not step:
            return Step(0, None)
        at, seed = rank if rank < len(step) else 0, self._ordering.seed_of(self._epoch)
        seed = None if seed is None else derived(seed, split.number + at)
        return Step(len(step), Task(split.number + at, step[at], seed))

    def skip(self, tasks: int) -> None:
        quick = max(tasks - 2, 0)  # The last two steps may be split.
        self._whole.skip(quick * self._ordering.share.world_size)
        super().skip(tasks - quick)

    def snapshot(self) -> SourcePosition:
        """Within split steps, this is the position before the first batch that has samples left."""
        if self._split is None or self._last is None:
            whole = self._whole.snapshot()
            return whole if self._split is None else whole._replace(split=self._split)
        number, used = self._split
        for before, task in self._last:
            if used < len(task.indices):
                return before._replace(split=Split(number, used))
            used -= len(task.indices)
        return self._whole.snapshot()

    def rewind(self, snapshot: SourcePosition) -> None:
        self._last, self._split = None, snapshot.split
        self._whole.rewind(snapshot._replace(split=None))

    def order_digest(self) -> int | None:
        return self._whole.order_digest()

    def _steps_in(self, batches: int) -> int:
        rank, world_size = self._ordering.share
        extra = {"pad": world_size - 1, "drop": 0, "keep": world_size - 1 - rank}
        return (batches + extra[self._ordering.last_step]) // world_size

    def length(self, stock_length: Callable[[], int]) -> int:
        return self._steps_in(self._whole.length(stock_length))

    def count_left(self, position: Position) -> int | None:
        left = self._whole.count_left(position)
        return None if left is None else self._steps_in(max(left, 0))

    def is_spent(self, position: Position) -> bool:
        left = self._whole.count_left(position)
        return left is not None and left <= 0

    def workers_for(self, task: Task, count: int) -> Sequence[int]:
        step = task.number // self._ordering.share.world_size
        return super().workers_for(task._replace(number=step), count)

    def fingerprint(self) -> Fingerprint:
        always, within, key, _ = self._whole.fingerprint()
        always["seed"] = self._ordering.order_seed
        if plain_batching(self._ordering.sampler) is not None:
            del always["batch_size"]
        # A dataset's own state differs between the ranks, and so does data that is a rank's own.
        is_own = self._source.has_position or self._ordering.keeper != self._ordering.share
        # Release 0.3.0 read a Mix in lanes, and each rank's state has some of those lanes.
        may_have_lanes = (
            always["kind"] == "corpus" and self._ordering.keeper == self._ordering.share
        )
        return Fingerprint(always, within, key if is_own else ALL_RANKS, may_have_lanes)

    def _found_accessors(self) -> StateAccessors:
        return self._whole.accessors


def _without_first(batches: Batches, count: int) -> Batches:
    left = []
    for batch in batches:
        left += [batch[count:]] if len(batch) > count else []
        count = max(count - len(batch), 0)
    return left
