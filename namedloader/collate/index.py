"""The field that `index=` adds to a batch, whatever has collated it."""

from __future__ import annotations

import operator
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from ..tensor.arrays import Array
from ..tensor.containers import Kind, items_of, kind_of, rebuilt
from .context import CollateContext, CollateError

FILLER = -1


def index_array(indices: Sequence[Any], dataset: Sized) -> Array:
    """A negative index is counted from the start, so that it cannot be taken for filler."""
    array = np.array(indices)
    if array.size and array.dtype.kind not in "iu":
        raise CollateError(
            f"index= needs the dataset's indices to be integers, but the sampler gave "
            f"{indices[0]!r}. Drop index=, and return the key as a field of the sample."
        )
    array = array.astype(np.int64)
    return np.where(array < 0, array + len(dataset), array) if array.min(initial=0) < 0 else array


def with_index(
    batch: object, key: str, array: Array, context: CollateContext, is_listed: bool
) -> object:
    """Add the field as `Pad` adds a mask: by its key, or else after the others.

    :param is_listed: whether the batch is a list with an entry for each sample, not for each field.
    """
    index, kind = context.tensor_of(array), kind_of(batch)
    if kind is None or is_listed:
        return [batch, index]
    fields = dict(items_of(batch, kind))
    if kind is Kind.SEQUENCE:
        return rebuilt(batch, kind, fields | {len(fields): index})
    if fields.get(key) is not None:
        raise CollateError(
            f"cannot add the field {key!r}: the batch already holds data there. Choose another "
            "name for index=."
        )
    if kind is not Kind.MAPPING and key not in fields:
        raise CollateError(
            f"cannot add the field {key!r} to a {type(batch).__name__}. Declare it there, with "
            "None as its value."
        )
    return rebuilt(batch, kind, fields | {key: index})


def lists_samples(batch: object, samples: Sequence[object]) -> bool:
    """Whether collation has left the samples as they are, as it does with strings."""
    if not (isinstance(batch, (list, tuple)) and isinstance(samples, (list, tuple))):
        return False
    return len(batch) == len(samples) and all(map(operator.is_, batch, samples))


def _fields_and_place(batch: object, key: str) -> tuple[dict[Any, Any], object]:
    """The fields of a batch that `with_index` has made, and which of them is the index."""
    kind = kind_of(batch)
    assert kind is not None
    fields = dict(items_of(batch, kind))
    return fields, len(fields) - 1 if kind is Kind.SEQUENCE else key


def mark_as_filler(batch: object, key: str) -> None:
    fields, place = _fields_and_place(batch, key)
    fields[place].fill_(FILLER)


def without_index(batch: object, key: str) -> list[object]:
    fields, place = _fields_and_place(batch, key)
    return [field for name, field in fields.items() if name != place]
