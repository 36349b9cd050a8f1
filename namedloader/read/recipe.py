"""All that a worker needs to make batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from ..collate.budget import Budget, Sizing
from ..collate.collator import NamedCollate, collator_behind
from ..collate.transformed import BatchTransform, collation_of
from ..inspection import is_stateful
from ..order.budget import budget_batches_in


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

    @property
    def divides_itself(self) -> bool:
        """Whether the dataset, and not the loader, decides what each rank gets."""
        return self.is_stream

    @property
    def has_position(self) -> bool:
        """Whether a copy of the dataset remembers what it has read."""
        return self.is_stream or is_stateful(self.dataset)


def require_fit_for_threads(dataset: object) -> None:
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "worker_method='thread' needs a map-style dataset, since threads would share one "
            "stream. Use processes."
        )
