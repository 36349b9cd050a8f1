"""A rank's steps through a sampler whose whole epoch is one array of indices.

That is so for torch's `WeightedRandomSampler` and for a budget. A rank then skips the other ranks'
batches in bulk. The order and the positions are those that `SamplerSteps` would give.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch.utils import data

from ..batching.budget_sampler import BudgetBatches
from ..collate.grouping import Groups
from ..ranks import Ranks
from ..rng.generators import derived
from ..state.digests import Digest
from ..state.position import BatchSizes, Position, SourcePosition, Task
from ..state.replay import Cutter
from .ordering import Step
from .sampler import SamplerSchedule

_NO_BATCHES = Groups(np.zeros(0, np.int64), np.zeros(1, np.int64))


def is_listed(sampler: object) -> bool:
    if type(sampler) is data.BatchSampler:
        return type(sampler.sampler) is data.WeightedRandomSampler
    # Any other sampler might have a state of its own, which must be asked for after each batch.
    return type(sampler) is BudgetBatches and type(sampler.sampler) in (
        data.RandomSampler,
        data.SequentialSampler,
        data.WeightedRandomSampler,
    )


def _weighted(sampler: data.WeightedRandomSampler, sizes: BatchSizes, drop_last: bool) -> Groups:
    """Draw what the sampler would draw, and cut it as a BatchSampler would."""
    count = sampler.num_samples
    drawn = torch.multinomial(
        sampler.weights, count, sampler.replacement, generator=sampler.generator
    )
    bounds = np.zeros(1, np.int64)
    for first, size in sizes:
        if first < len(bounds):  # Otherwise the epoch had ended before the size changed.
            later = np.arange(bounds[first] + size, count + 1, size)
            bounds = np.concatenate([bounds[: first + 1], later])
    has_rest = bounds[-1] < count and not drop_last
    return Groups(drawn.cpu().numpy(), np.append(bounds, count) if has_rest else bounds)


class _Listing(Cutter[object]):
    """Lists the epoch when its first batch is asked for, which is when a sampler would draw."""

    def __init__(self, make: Callable[[], Groups]) -> None:
        self._make = make
        self.groups: Groups | None = None

    def cut(self, number: int) -> list[object]:
        if self.groups is None:
            self.groups = _NO_BATCHES  # A sampler that has raised gives nothing more.
            self.groups = self._make()
        indices, bounds = self.groups
        self.is_exhausted = number >= self.groups.batches
        return [] if self.is_exhausted else [indices[bounds[number] : bounds[number + 1]].tolist()]


class ListedSteps(SamplerSchedule):
    """The first batch is taken as from any sampler. From there on, a position is worked out."""

    def _set_up(self, position: Position) -> None:
        super()._set_up(position)
        sampler = self._ordering.sampler
        make: Callable[[], Groups]
        if isinstance(sampler, BudgetBatches):
            make = sampler.epoch
        else:
            assert isinstance(sampler, data.BatchSampler)
            assert isinstance(sampler.sampler, data.WeightedRandomSampler)
            sizes = self.batch_sizes or ((0, sampler.batch_size),)
            make = functools.partial(_weighted, sampler.sampler, sizes, sampler.drop_last)
        listing = self._listing = _Listing(make)
        self._sampler.cutter = lambda iterator: listing

    def _groups(self) -> Groups:
        if (before := self.snapshot()).start is None:
            self._listing.groups = None
            super().next_task()
            after = self.snapshot()
            self._recorder.continue_as(before._replace(start=after.start, carried=after.carried))
        return self._listing.groups or _NO_BATCHES

    def left(self, most: int) -> int:
        """Return how many batches are left, but no more than `most`."""
        return max(min(self._groups().batches - self.snapshot().taken, most), 0)

    def skip(self, tasks: int) -> None:
        count, (indices, bounds), position = self.left(tasks), self._groups(), self.snapshot()
        if count:
            taken, digest = position.taken + count, position.digest or Digest()
            passed = indices[bounds[position.taken] : bounds[taken]]
            digest = Digest(zlib.crc32(passed.data, digest.crc or 0), digest.items + len(passed))
            self._recorder.continue_as(position._replace(taken=taken, digest=digest))
        if not self.left(1):
            self._recorder.note_end()
            if isinstance(self._ordering.sampler, BudgetBatches):
                self._ordering.sampler.note_end()

    def _task(self, number: int) -> Task:
        seed = None if self._batch_seed is None else derived(self._batch_seed, number)
        return Task(number, self._listing.cut(number)[0], seed)

    def next_step(self, ranks: Ranks) -> Step:
        count, first = self.left(ranks.world_size), self.snapshot().taken
        self.skip(count)
        return Step(count, self._task(first + ranks.rank * (ranks.rank < count)) if count else None)

    def rest(self) -> list[tuple[SourcePosition, Task]]:
        """Take every task that is left. Return each with the position before it."""
        found = []
        while self.left(1):
            found.append((self.snapshot(), self._task(self.snapshot().taken)))
            self.skip(1)
        return found

    def rewind(self, snapshot: SourcePosition) -> None:
        if snapshot.start is None:
            super().rewind(snapshot)
        else:
            self._recorder.continue_as(snapshot)

    def order_digest(self) -> int | None:
        groups = self._listing.groups
        return None if groups is None else zlib.crc32(groups.order[:1024].data)
