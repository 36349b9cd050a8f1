"""The field that `index=` adds to a batch, whatever has collated it."""

from __future__ import annotations

import operator
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from ..tensor.arrays import Array
from ..tensor.containers import kind_of
from .context import CollateContext, CollateError
from .extra_fields import with_field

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
    """Return the batch with its index. A batch that has no fields becomes [batch, index].

    :param is_listed: whether the batch is a list with an entry for each sample, not for each field.
    """
    index, kind = context.tensor_of(array), kind_of(batch)
    if kind is None or is_listed:
        return [batch, index]
    return with_field(batch, kind, key, index, "index=")


def lists_samples(batch: object, samples: Sequence[object]) -> bool:
    """Whether collation has left the samples as they are, as it does with strings."""
    if not (isinstance(batch, (list, tuple)) and isinstance(samples, (list, tuple))):
        return False
    return len(batch) == len(samples) and all(map(operator.is_, batch, samples))
