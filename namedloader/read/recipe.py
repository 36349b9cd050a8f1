"""All that a worker needs to make batches."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeGuard

from torch.utils.data import DataLoader, IterableDataset

from ..collate.budget import Budget, Sizing
from ..collate.collator import NamedCollate, collator_behind
from ..collate.pack import Pack
from ..collate.packed import PackCollate
from ..collate.transformed import BatchTransform, collation_of
from ..data.corpus import Corpus, corpus_of
from ..inspection import is_stateful
from ..order.budget import budget_batches_in
from ..wrappers import behind_subsets
from .packing import is_shuffled, packing_for

# Each may be a thread, and keeps two tasks in flight.
_MOST_CONCURRENT_READS = 4096


class Recipe(NamedTuple):
    """The dataset, and how its samples become batches."""

    dataset: Any  # Whatever DataLoader takes: anything that can be indexed, or an IterableDataset.
    collate_fn: Callable[[Any], object]
    worker_init_fn: Callable[[int], None] | None
    collator: NamedCollate | None  # What is behind `collate_fn`, if that is all ours.
    is_stream: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    budget: Budget | None
    sizing: Sizing | None  # Also where a framework has kept only the budget's batch sampler.
    may_skip: bool
    fills: bool  # Whether a batch that loses every sample becomes filler.
    index_key: str | None  # Of the field with each row's index.
    is_read_ahead: bool = False  # A framework takes each batch from this process one step early.
    batch_transform: BatchTransform | None = None
    kept_key: str | None = None  # Of the index field, if the main process marks filler in it.
    concurrent_reads: int = 0
    is_seeded: bool = False
    corpus: Corpus | None = None  # If the dataset is read in lanes.
    shuffles_corpus: bool = False
    packing: PackCollate | None = None  # It is the `collator` too.

    @classmethod
    def of(
        cls,
        loader: DataLoader[Any],
        budget: Budget | None,
        may_skip: bool,
        fills: bool,
        index: str | None,
    ) -> Recipe:
        is_stream = isinstance(loader.dataset, IterableDataset)
        collator = collator_behind(loader.collate_fn)
        sizing = Sizing(budget, collator) if is_stream and budget is not None else None
        if (batches := budget_batches_in(loader.batch_sampler)) is not None:
            sizing = batches.sizing
        return cls(
            dataset=loader.dataset,
            collate_fn=collation_of(loader.collate_fn),
            worker_init_fn=loader.worker_init_fn,
            collator=collator,
            is_stream=is_stream,
            is_batched=loader.batch_sampler is not None or sizing is not None,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            budget=budget,
            sizing=sizing,
            may_skip=may_skip,
            fills=fills and not is_stream,
            index_key=index,
            is_read_ahead=not loader.num_workers and "_is_read_ahead" in vars(loader),
        )

    def with_lanes(self, loader: DataLoader[Any], pack: Pack | None) -> Recipe:
        """Add what reading a corpus needs, and packing."""
        corpus, shuffles = corpus_of(self.dataset), "_shuffles_stream" in vars(loader)
        if pack is None:
            return self._replace(corpus=corpus, shuffles_corpus=shuffles)
        packing = packing_for(loader, self.collator, pack)
        if not self.is_stream:
            corpus, shuffles = Corpus(("",), (self.dataset,)), is_shuffled(loader)
        return self._replace(
            corpus=corpus,
            shuffles_corpus=shuffles,
            packing=packing,
            collator=packing,
            is_stream=True,
            fills=False,
        )

    @property
    def functions(self) -> list[tuple[str, object]]:
        """The user's code that makes a batch besides the dataset, by the name of its option."""
        own = None if self.collator is not None else self.collate_fn
        return [("collate_fn", own), ("batch_transform", self.batch_transform)]

    @property
    def dataset_to_seed(self) -> object:
        """None if its reads overlap, and so would draw from its transforms in no fixed order. A
        corpus seeds its own, for each block that it reads."""
        return None if self.concurrent_reads or self.corpus is not None else self.dataset

    @property
    def divides_itself(self) -> bool:
        """Whether the dataset, and not the loader, decides what each rank gets."""
        return self.is_stream and self.corpus is None

    @property
    def overlaps_batches(self) -> bool:
        """A dataset's own state must not include the reads of a later batch."""
        return self.concurrent_reads > 0 and not is_stateful(self.dataset)

    def calls_for(self, indices: object) -> int:
        """How many calls of the dataset read a batch."""
        is_one_call = bool(getattr(behind_subsets(self.dataset)[1], "__getitems__", None))
        return len(indices) if self.is_batched and not is_one_call and is_listed(indices) else 1

    @property
    def depends_on_workers(self) -> bool:
        """Whether another number of workers gives other batches, even under `seed=`."""
        return self.has_position and self.corpus is None

    @property
    def has_position(self) -> bool:
        """Whether a copy of the dataset remembers what it has read."""
        return self.is_stream or is_stateful(self.dataset)


def is_listed(indices: object) -> TypeGuard[Collection[object]]:
    """Whether a batch's indices can be counted and gone through, any number of times."""
    return isinstance(indices, (list, tuple, range)) or getattr(indices, "ndim", 0) > 0


def validated_concurrent_reads(count: object, dataset: object) -> int | None:
    if count is None:
        return None
    if not isinstance(count, numbers.Integral) or isinstance(count, bool):
        raise TypeError(f"concurrent_reads= takes a number of calls, such as 32, not {count!r}.")
    if not 1 <= int(count) <= _MOST_CONCURRENT_READS:
        raise ValueError(
            f"concurrent_reads= is from 1 to {_MOST_CONCURRENT_READS} for each worker, not {count}."
        )
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "concurrent_reads= needs a map-style dataset, since a stream gives one sample after "
            "another. Raise num_workers instead."
        )
    return int(count)


def require_fit_for_threads(dataset: object) -> None:
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "worker_method='thread' needs a map-style dataset, since threads would share one "
            "stream. Use processes."
        )
