"""One rank's share of an epoch: of each step's W batches, rank r takes the r-th.

A position is always between two steps, and counts the batches of all ranks. So it is the same on
every rank, and means the same for any number of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch.utils import data

from ..resume.digests import crc_of_items
from ..resume.position import BatchSizes, Position, Resumption, Task
from ..resume.replay import Chunk
from ..resume.stored import ALL_RANKS
from ..state.fingerprint import Fingerprint
from ..wrappers import layers_of
from .base import Order
from .budget import BudgetBatches
from .sampler import KNOWN_SAMPLERS, SamplerOrder, several


class Step(NamedTuple):
    """What one rank needs to know of a step."""

    batches: int  # Fewer than there are ranks only at the epoch's end.
    task: Task | None  # This rank's if it has one, and otherwise the first.


def plain_batching(sampler: object) -> data.BatchSampler | None:
    return sampler if type(sampler) is data.BatchSampler else None


class RankShare(Order):
    """Deals a map-style order's steps out, and evens the last one as `uneven=` says."""

    _kind: str  # What the fingerprint calls the order.

    def _next_step(self) -> Step:
        raise NotImplementedError

    def next_task(self) -> Task | None:
        (count, task), (rank, world_size) = self._next_step(), self._settings.ranks
        uneven = self._settings.options.uneven
        if count == world_size or (rank < count and uneven != "drop"):
            return task
        return task._replace(is_filler=True) if task is not None and uneven == "pad" else None

    def _steps_in(self, batches: int) -> int:
        rank, world_size = self._settings.ranks
        extra = {"pad": world_size - 1, "drop": 0, "keep": world_size - 1 - rank}
        return (batches + extra[self._settings.options.uneven]) // world_size

    def length(self, stock_length: Callable[[], int]) -> int:
        return self._steps_in(stock_length())

    def count_left(self, position: Position) -> int | None:
        batching, sizes = plain_batching(self._settings.sampler), position.batch_sizes
        left = super().count_left(position)
        if left is not None and batching is not None and sizes:
            items = len(batching.sampler) - items_before(position.order.taken, sizes)  # type: ignore[arg-type]
            left = batches_in(items, batching.batch_size, batching.drop_last)
        return None if left is None else self._steps_in(max(left, 0))

    def workers_for(self, task: Task) -> Sequence[int]:
        step = task.number // self._settings.ranks.world_size
        return super().workers_for(task._replace(number=step))

    def fingerprint(self) -> Fingerprint:
        always, within, key, _ = super().fingerprint()
        always["seed"] = self._settings.order_seed
        if plain_batching(self._settings.sampler) is not None:
            del always["batch_size"]
        # A dataset's own state differs between the ranks.
        key = key if self._settings.recipe.has_position else ALL_RANKS
        return Fingerprint(always, within | {"order": self._kind, "is_divided": True}, key)

    def _plan_batch_sizes(self, position: Position) -> None:
        """From here on the batches have the present size, whatever the earlier ones had."""
        batching, taken = plain_batching(self._settings.sampler), position.order.taken
        if batching is not None:
            earlier = tuple(each for each in position.batch_sizes if each[0] < taken)
            is_same = earlier and earlier[-1][1] == batching.batch_size
            self.batch_sizes = earlier if is_same else (*earlier, (taken, batching.batch_size))


def batches_in(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


def items_before(number: int, sizes: BatchSizes) -> int:
    """How many indices the batches before this one hold."""
    ends = [*(first for first, _ in sizes[1:]), number]
    return sum((end - first) * size for (first, size), end in zip(sizes, ends, strict=True))


class SamplerShare(RankShare, SamplerOrder):
    """Every rank runs the whole sampler, and keeps its own batches."""

    _kind = "sampler"
    may_differ_between_ranks = True

    def _set_up(self, position: Position) -> None:
        if self._settings.num_workers and not self._settings.uses_processes:
            _require_fit_for_threads(self._settings.sampler)
        self._plan_batch_sizes(position)
        super()._set_up(position)
        self.first_step_crc, self._epoch = None, position.seeds.epoch

    def restore(self, resumption: Resumption) -> None:
        super().restore(resumption._replace(is_own_rank=True))  # All ranks have one order.

    def _cut_batches(self, batching: data.BatchSampler) -> Callable[[Iterator[object], int], Chunk]:
        sizes = self.batch_sizes

        def cut(iterator: Iterator[object], number: int) -> Chunk:
            size = next((size for first, size in reversed(sizes) if first <= number), sizes[0][1])
            return several(size, batching.drop_last, iterator, number)

        return cut

    def _next_step(self) -> Step:
        rank, world_size = self._settings.ranks
        count, crc, kept = 0, self._epoch % 2**32, None
        for task in itertools.islice(iter(self._next_of_sampler, None), world_size):
            kept = task if count in (0, rank) else kept
            count += 1
            if self.first_step_crc is None:
                listed = task.indices if type(task.indices) is list else [task.indices]
                crc = crc_of_items(listed, crc, every=True)
        if self.first_step_crc is None:
            self.first_step_crc = crc
        return Step(count, kept)


def _require_fit_for_threads(sampler: object) -> None:
    """Torch's samplers and a budget draw all that they need before a thread has its first task."""
    for layer in layers_of(sampler):
        if type(layer) not in KNOWN_SAMPLERS and type(layer) is not BudgetBatches:
            raise ValueError(
                f"ranks= with worker_method='thread' takes only torch's own samplers, not "
                f"{type(layer).__name__}. It may draw from the global generators while the "
                "threads do, and so give each rank another order. Use processes."
            )


def require_undivided(sampler: object) -> None:
    if any(isinstance(layer, data.DistributedSampler) for layer in layers_of(sampler)):
        raise ValueError(
            "ranks= divides the data, and so does this loader's DistributedSampler. Drop the "
            "sampler, and pass shuffle= instead. If Lightning has added it, pass "
            "use_distributed_sampler=False to the Trainer."
        )
