"""Our own order for `ranks=`, in place of torch's plain shuffling or plain sequence."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils import data

from ..ranks import Ranks
from ..rng.feistel import Feistel, Words
from ..rng.generators import derived
from ..state.position import Position, Resumption, SourcePosition, Task
from .ordering import IndexedSchedule, Step, batches_in, items_before, plain_batching


def _inner(sampler: object) -> object:
    batching = plain_batching(sampler)
    return sampler if batching is None else batching.sampler


def is_plain(sampler: object) -> bool:
    """Whether it gives each index once, in sequence or shuffled by the global generator."""
    inner = _inner(sampler)
    if type(inner) is data.RandomSampler:
        is_whole = not inner.replacement and len(inner) == len(inner.data_source)
        return is_whole and inner.generator is None
    return type(inner) is data.SequentialSampler


class PermutationSchedule(IndexedSchedule):
    """Works out any batch from its number, so a rank pays for its own batches alone."""

    _block_items = 8192  # NumPy's cost for each call is then small beside that for each index.

    @property
    def _is_shuffled(self) -> bool:
        return type(_inner(self._ordering.sampler)) is data.RandomSampler

    @property
    def order_name(self) -> str:  # type: ignore[override]
        return "shuffled" if self._is_shuffled else "sequential"

    def begin(self, position: Position) -> None:
        ordering, epoch = self._ordering, position.seeds.epoch
        self._taken = position.order.taken if position.phase == "during" else 0
        self._plan_batch_sizes(position._replace(order=SourcePosition(self._taken)))
        batching = plain_batching(ordering.sampler)
        self._size = 1 if batching is None else batching.batch_size
        self._length = self._set_order(position)
        # Batch k begins at index k * size + offset. The offset is 0 unless the size has changed.
        done = items_before(self._taken, self.batch_sizes or ((0, 1),))
        self._offset = done - self._taken * self._size
        drops_last = batching is not None and batching.drop_last
        self._end = self._taken + max(batches_in(self._length - done, self._size, drops_last), 0)
        self._batch_seed = ordering.seed_of(epoch)
        self._block: dict[int, list[int]] = {}  # The indices of the coming batches, by number.

    def _set_order(self, position: Position) -> int:
        """Prepare `_indices_at` for the position's epoch, and return that epoch's length."""
        length = len(_inner(self._ordering.sampler))  # type: ignore[arg-type]
        seed = derived(self._ordering.order_seed, position.seeds.epoch, "order")
        self._feistel = Feistel(length, seed) if self._is_shuffled else None
        return length

    def _indices_at(self, positions: Words) -> list[Any]:
        indices: list[int] = (self._feistel.at(positions) if self._feistel else positions).tolist()
        return indices

    def restore(self, resumption: Resumption) -> None:
        self.begin(resumption.position)

    def snapshot(self) -> SourcePosition:
        return SourcePosition(self._taken)

    def rewind(self, snapshot: SourcePosition) -> None:
        self._taken = snapshot.taken

    def skip(self, tasks: int) -> None:
        self._taken = min(self._taken + tasks, self._end)

    def left(self, most: int) -> int:
        """Return how many batches are left, but no more than `most`."""
        return min(self._end - self._taken, most)

    def rest(self) -> list[tuple[SourcePosition, Task]]:
        """Take every task that is left. Return each with the position before it."""
        numbers, self._taken = range(self._taken, self._end), self._end
        batches = self._indices_of(numbers)
        return [(self.snapshot()._replace(taken=n), Task(n, batches[n], None)) for n in numbers]

    def next_step(self, ranks: Ranks) -> Step:
        rank, world_size = ranks
        count = min(self._end - self._taken, world_size)
        if not count:
            return Step(0, None)
        number = self._taken + (rank if rank < count else 0)
        if number not in self._block:
            own = range(number, self._end, world_size)
            self._block = self._indices_of(own[: max(self._block_items // self._size, 1)])
        indices = self._block.pop(number)
        seed = None if self._batch_seed is None else derived(self._batch_seed, number)
        self._taken += count
        return Step(count, Task(number, indices if self.batch_sizes else indices[0], seed))

    def _indices_of(self, numbers: range) -> dict[int, list[int]]:
        size = self._size
        starts = np.array([number * size + self._offset for number in numbers], np.uint64)
        table = np.add.outer(starts, np.arange(min(size, self._length), dtype=np.uint64))
        positions: Words = table[table < self._length]  # The epoch's last batch may be short.
        indices = self._indices_at(positions)
        return {number: indices[i * size : (i + 1) * size] for i, number in enumerate(numbers)}
