"""The batch sampler behind `budget=` for a map-style dataset."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..collate.budget import Budget, Sizing, shuffled
from ..collate.collator import collator_behind
from ..inspection import layers_of
from ..ranks import process_group
from ..resume.accessors import undisturbed
from ..tensor.arrays import Array
from ..wrappers import detached_sampler


class BudgetBatches(data.BatchSampler):
    """Sorts an epoch's samples by size, and cuts them into batches.

    Every rank plans the whole epoch, in a number of batches that all can share equally. That number
    depends on the sizes alone, and so is the same in each epoch.

    Lightning builds a batch sampler again from a BatchSampler's arguments, and then a loader from
    that. So it is the loader that gives this one its budget, through `bind`.
    """

    _is_dealt = False  # By `ranks=`, whose batches must not depend on the number of ranks.

    def __init__(
        self, sampler: Iterable[int], batch_size: None = None, drop_last: bool = False
    ) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = batch_size  # type: ignore[assignment]
        self._lengths: dict[int, int] = {}  # By the number of ranks.

    def bind(self, budget: Budget, sizing: Sizing, dataset: object, is_dealt: bool) -> None:
        self._is_dealt = is_dealt
        if budget.sizes is None:
            raise ValueError(
                "for a map-style dataset, Budget needs sizes=, with one size for each sample."
            )
        given = budget.sizes
        sizes = np.asarray(given if hasattr(given, "__array__") else list(given))
        count = len(dataset) if isinstance(dataset, Sized) else len(sizes)
        if sizes.shape != (count,) or (count and (sizes.dtype.kind not in "iu" or sizes.min() < 0)):
            raise ValueError(
                f"Budget's sizes= needs one whole number of 0 or more for each of the {count} "
                f"samples, but has sizes {sizes.shape} of {sizes.dtype}."
            )
        self._sizing, self._sizes = sizing, sizes.astype(np.int64)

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
            self._lengths[ranks] = len(self._planned(indices)[2])
        return self._lengths[ranks]

    def __iter__(self) -> Iterator[list[int]]:
        indices, bounds, mine = self._planned(self._indices(self.sampler))
        length = self._lengths.setdefault(self._ranks(), len(mine))
        if length != len(mine) and type(self.sampler) not in _PICKING:
            text = f"this epoch has {len(mine)} batches, not {length}: its samples differ."
            warnings.warn(text, stacklevel=2)
        for number in mine:
            yield indices[bounds[number] : bounds[number + 1]].tolist()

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

    def _planned(self, indices: Array) -> tuple[Array, Array, list[int]]:
        """The indices by size, the bounds of each batch, and this rank's batches in order."""
        sizing, sampler, ranks = self._sizing, self.sampler, self._ranks()
        padded = sizing.padded(self._sizes[indices])
        if padded.max(initial=0) > sizing.total:
            at = np.flatnonzero(padded > sizing.total)
            first = at[indices[at].argmin()]
            raise sizing.refusal(int(indices[first]), self._sizes[indices[first]], padded[first])
        order, bounds = sizing.batches(padded, ranks)
        count = len(bounds) - 1
        is_in_order = type(sampler) is data.SequentialSampler or not getattr(sampler, "shuffle", 1)
        numbers = list(range(count)) if is_in_order else shuffled(count, indices)
        if isinstance(sampler, data.DistributedSampler) and count:
            # Only when every sample is alone in its batch must some be repeated to make up a round.
            numbers += [numbers[i % count] for i in range(-count % ranks)]
            numbers = numbers[sampler.rank :: ranks]
        return indices[order], bounds, numbers


_PICKING = (data.RandomSampler, data.WeightedRandomSampler)


def batch_by_size(
    loader: data.DataLoader[Any], budget: Budget, batch_sampler: object, is_dealt: bool
) -> None:
    """Put the budget in the place of a new loader's `batch_size`."""
    ours = [layer for layer in layers_of(batch_sampler) if isinstance(layer, BudgetBatches)]
    is_foreign = batch_sampler is not None and not ours
    if loader.batch_size not in (1, None) or loader.drop_last or is_foreign:
        raise ValueError("budget= takes the place of batch_size, batch_sampler and drop_last.")
    if isinstance(loader.dataset, data.IterableDataset):
        if budget.sizes is not None:
            raise ValueError("a stream is measured as it is read. Drop Budget's sizes=.")
        vars(loader).update(batch_size=None, batch_sampler=None)
        return
    if not ours:
        ours = [BudgetBatches(loader.sampler)]
        vars(loader).update(batch_size=None, batch_sampler=ours[0])
    ours[0].bind(
        budget, Sizing(budget, collator_behind(loader.collate_fn)), loader.dataset, is_dealt
    )
