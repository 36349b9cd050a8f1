"""Finds the samples that are larger than a budget's `sizes` say, which are bad samples."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from ..collate.budget import Sizing, spelled
from ..collate.context import CollateContext
from ..tensor.arrays import Array


def check_sizes(
    sizing: Sizing,
    batch: object,
    samples: Sequence[object],
    indices: Sequence[object],
    context: CollateContext,
) -> None:
    assert sizing.sizes is not None
    given = sizing.sizes.take(np.asarray(indices), axis=0)
    real = _measured(sizing, given, batch, samples, indices, context)
    for at in np.flatnonzero((real > given).any(axis=1)).tolist():
        text = (
            f"sample {indices[at]} has size {spelled(real[at])} along {sizing.along}, but Budget's "
            f"sizes= says {spelled(given[at])}. Measure the sizes again, after all that the "
            "dataset does to a sample."
        )
        context.fail_check((), text, at, None)


def _measured(
    sizing: Sizing,
    given: Array,
    batch: object,
    samples: Sequence[object],
    indices: Sequence[object],
    context: CollateContext,
) -> Array:
    """Our own padding has measured each sample. Otherwise only a batch that is too large is."""
    extents = context.extents or {}
    if extents.keys() >= set(sizing.dims):
        return np.array([extents[dim][0] for dim in sizing.dims]).T
    if not any(map(operator.gt, sizing.largest_in(batch), sizing.extents(given))):
        return given
    try:
        return np.array(list(map(sizing.sizes_of, samples, indices)))
    except Exception:  # Only a collate_fn has named the dimension, and so it decides the size.
        return given
