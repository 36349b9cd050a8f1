"""The batch sampler behind `budget=` for a map-style dataset."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..collate.budget import Budget, Sizing, dims_of, spelled
from ..collate.collator import NamedCollate
from ..collate.grouping import Groups, crc_of
from ..foreign.saved_attributes import undisturbed
from ..foreign.wrappers import detached_sampler, layers_of
from ..ranks import Ranks, process_group
from ..tensor.arrays import Array

# With jitter, an epoch has as many batches as the worst of a few fixed draws needs.
_FIXED_SEEDS = range(3)
_MOST_DRAWS = 32
_ALIKE_IN_EACH_EPOCH = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.DistributedSampler,
)


class BudgetBatches(data.BatchSampler):
    """Sorts an epoch's samples by size, and cuts them into batches.

    Every rank plans the whole epoch, in a number of batches that all can share equally. That number
    depends on the sizes alone, and so is the same in each epoch.

    Lightning builds a batch sampler again from a BatchSampler's arguments, and then a loader from
    that. So it is the loader that gives this one its budget, through `bind`.
    """

    sizing: Sizing | None = None  # This is None until `bind` has been called.
    _is_dealt = False  # By `ranks=`, whose batches must not depend on the number of ranks.
    # Whether samples beyond the budget are added to the first batches, for the reader to skip.
    may_skip = False
    _worst_draw: tuple[int, int, int] | None = None  # A digest of the samples, a count and a seed.

    def __init__(
        self, sampler: Iterable[int], batch_size: None = None, drop_last: bool = False
    ) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = batch_size  # type: ignore[assignment]
        self._lengths: dict[int, int] = {}  # By the number of ranks.

    def bind(
        self, budget: Budget, collator: NamedCollate | None, dataset: object, is_dealt: bool
    ) -> None:
        self._is_dealt, self._sizes = is_dealt, _checked_sizes(budget, dataset)
        self.sizing = self._sizing = Sizing(budget, collator, self._sizes)

    def __len__(self) -> int:
        sampler = self.sampler
        if getattr(sampler, "replacement", False) or type(sampler) is data.WeightedRandomSampler:
            raise TypeError("with budget= and a sampler that picks at random, there is no length.")
        if isinstance(sampler, Iterator):
            raise TypeError("with budget= and a sampler that is an iterator, there is no length.")
        ranks = self._ranks()
        if ranks not in self._lengths:
            # Counting must not change what the sampler, or anything else, draws later.
            with undisturbed(sampler):
                indices = self._indices(detached_sampler(sampler), in_any_order=True)
            self._lengths[ranks] = len(self._planned(indices, only_counts=True)[1])
        return self._lengths[ranks]

    def __iter__(self) -> Iterator[list[int]]:
        indices, bounds = self.epoch()
        for start, end in itertools.pairwise(bounds.tolist()):
            yield indices[start:end].tolist()
        self.note_end()

    def epoch(self) -> Groups:
        """Plan the next epoch. Return this rank's batches of indices, in their order."""
        groups, mine, beyond = self._planned(self._indices(self.sampler))
        self._lengths[self._ranks()] = len(mine)
        indices, bounds = groups.selected(mine)
        extra = [beyond.pop(number, []) for number in mine] if beyond else []
        if any(extra):
            counts = np.array(list(map(len, extra)))
            indices = np.insert(indices, bounds[1:].repeat(counts), [*itertools.chain(*extra)])
            bounds[1:] += counts.cumsum()
        return Groups(indices, bounds)

    def note_end(self) -> None:
        if type(self.sampler) not in _ALIKE_IN_EACH_EPOCH:
            self._lengths.clear()  # The next epoch may have other samples.

    def _ranks(self) -> int:
        # Without a DistributedSampler, a framework may yet deal the batches out.
        if isinstance(self.sampler, data.DistributedSampler):
            return self.sampler.num_replicas
        return 1 if self._is_dealt else process_group().world_size

    def _indices(self, sampler: Any, in_any_order: bool = False) -> Array:
        """Those of all ranks."""
        if type(sampler) is data.DistributedSampler:
            count = len(sampler.dataset)  # type: ignore[arg-type]
            if in_any_order or not sampler.shuffle:
                return np.arange(count)
            generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
            return torch.randperm(count, generator=generator, device="cpu").numpy()
        if isinstance(sampler, data.DistributedSampler):
            shares = [copy.copy(sampler) for _ in range(sampler.num_replicas)]
            for rank, share in enumerate(shares):
                share.rank = rank
            return np.array([index for share in shares for index in share], np.int64)
        is_whole = type(sampler) is data.RandomSampler and len(sampler) == len(self._sizes)
        if type(sampler) is data.SequentialSampler or (is_whole and in_any_order):
            return np.arange(len(sampler))
        return np.fromiter(sampler, np.int64)

    def _planned(
        self, indices: Array, only_counts: bool = False
    ) -> tuple[Groups, list[int], dict[int, list[int]]]:
        """The batches of indices, the numbers of this rank's in order, and by number the indices
        that are to be skipped."""
        sizing, sampler, ranks = self._sizing, self.sampler, self._ranks()
        padded = self._padded(indices)
        is_beyond = sizing.are_beyond(padded)
        beyond: list[int] = indices[is_beyond].tolist()
        if beyond:
            if not self.may_skip or is_beyond.all():
                raise sizing.refusal(min(beyond), self._sizes[min(beyond)].reshape(-1))
            indices, padded = indices[~is_beyond], padded[~is_beyond]
        is_in_order = type(sampler) is data.SequentialSampler or not getattr(sampler, "shuffle", 1)
        if sizing.jitter and not is_in_order:
            groups, count = self._jittered(indices, padded, only_counts)
        else:
            groups = sizing.batches(padded)
            count = groups.batches
        order, bounds = groups = groups.split_to(count + -count % ranks)
        count = groups.batches
        numbers = list(range(count)) if is_in_order else sizing.shuffled(padded, groups, indices)
        skipped = {number: beyond[at::count] for at, number in enumerate(numbers[: len(beyond)])}
        if isinstance(sampler, data.DistributedSampler) and count:
            # Only when every sample is alone in its batch must some be repeated to make up a round.
            numbers += [numbers[i % count] for i in range(-count % ranks)]
            numbers = [numbers[at] for at in Ranks(sampler.rank, ranks).of(len(numbers))]
        return Groups(indices[order], bounds), numbers, skipped

    def _padded(self, indices: Array) -> Array:
        return self._sizing.padded(self._sizes[indices])

    def _jittered(self, indices: Array, padded: Array, only_counts: bool) -> tuple[Groups, int]:
        """A draw, and the number of batches that it must be split to, which it does not exceed."""
        sizing, ascending = self._sizing, np.argsort(indices)
        # The order in which the samples came counts only through the seed.
        padded, digest = padded[ascending], crc_of(indices[ascending])
        if self._worst_draw is None or self._worst_draw[0] != digest:
            worst = max((sizing.batches(padded, seed).batches, seed) for seed in _FIXED_SEEDS)
            self._worst_draw = digest, *worst
        _, count, sure_seed = self._worst_draw
        seeds = (crc_of(indices, draw) for draw in range(0 if only_counts else _MOST_DRAWS))
        draws = (sizing.batches(padded, seed) for seed in itertools.chain(seeds, [sure_seed]))
        order, bounds = next(draw for draw in draws if draw.batches <= count)
        return Groups(ascending[order], bounds), count


def _checked_sizes(budget: Budget, dataset: object) -> Array:
    given = budget.sizes
    if given is None:
        raise ValueError(
            "for a map-style dataset, Budget needs sizes=, with one size for each sample."
        )
    listed = given if hasattr(given, "__array__") else list(given)
    try:
        sizes = np.asarray(listed)
    except ValueError:  # The rows differ in length.
        sizes = np.asarray(listed, object)
    count = len(dataset) if isinstance(dataset, Sized) else len(sizes)
    width = len(dims_of(budget))
    is_flat = sizes.shape == (count,) and (width == 1 or not count)
    if not (is_flat or sizes.shape == (count, width)) or (count and sizes.dtype.kind not in "iuf"):
        wanted = "one number" if width == 1 else f"a row of {width} numbers"
        raise ValueError(
            f"Budget's sizes= needs {wanted} for each of the {count} samples, but has sizes "
            f"{sizes.shape} of {sizes.dtype}."
        )
    is_float = count and sizes.dtype.kind == "f"
    sizes = sizes.astype(np.float64 if is_float else np.int64).reshape(count, width)
    wrong = np.flatnonzero(~((sizes >= 0) & (sizes < 2**62)).all(axis=1))
    if len(wrong):
        raise ValueError(
            f"Budget's sizes= gives {spelled(sizes[wrong[0]])} for sample {wrong[0]}. A size is "
            "a finite number of 0 or more."
        )
    return sizes


def budget_batches_in(batch_sampler: object) -> BudgetBatches | None:
    """A framework may have wrapped it."""
    return next((s for s in layers_of(batch_sampler) if isinstance(s, BudgetBatches)), None)
