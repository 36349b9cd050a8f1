"""A collate function with `batch_transform=` behind it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import add_note
from .context import CollateError
from .extra_fields import split_off

T = TypeVar("T")
# What a batch is depends on the dataset.
BatchTransform = Callable[[Any], object]


@dataclass(frozen=True)
class TransformedCollate:
    """Our loader runs the two parts itself. Accelerate builds a stock loader from `collate_fn`
    alone, which would otherwise drop the transform without a word."""

    collate_fn: Callable[[Any], object]
    transform: BatchTransform

    def __call__(self, samples: object) -> object:
        return transformed(self.collate_fn(samples), self.transform)


def joined(
    collate_fn: Callable[[Any], object], transform: BatchTransform | None
) -> Callable[[Any], object]:
    return collate_fn if transform is None else TransformedCollate(collate_fn, transform)


def collation_of(collate_fn: T) -> T | Callable[[Any], object]:
    return collate_fn.collate_fn if isinstance(collate_fn, TransformedCollate) else collate_fn


def transform_of(collate_fn: object, given: BatchTransform | None) -> BatchTransform | None:
    """Lightning rebuilds a loader from both, and the transform must still run only once."""
    if given is not None and not callable(given):
        raise TypeError(f"batch_transform= takes a function of one batch, not {given!r}.")
    is_carried = given is None and type(collate_fn) is TransformedCollate
    return vars(collate_fn)["transform"] if is_carried else given


def transformed(batch: object, transform: BatchTransform, kept_key: str | None = None) -> object:
    """:param kept_key: of the index field, if the loader must find it again to mark filler."""
    index = None if kept_key is None else split_off(batch, kept_key)[0]
    try:
        result = transform(batch)
    except Exception as error:
        add_note(error, "batch_transform raised this. It gets the whole batch as one argument.")
        raise
    if result is None:
        raise CollateError("batch_transform returned None. Make it return the batch.")
    if kept_key is not None and split_off(result, kept_key)[0] is not index:
        raise CollateError(
            f"batch_transform has dropped, moved or replaced the field of index={kept_key!r}, in "
            "which the loader marks a stream's filler. Return that field as it is, in its place."
        )
    return result
