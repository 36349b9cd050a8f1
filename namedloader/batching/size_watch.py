"""Notices that a dataset's samples are larger than a budget's `sizes` say."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from ..collate.budget import Sizing, spelled
from ..collate.context import Warn
from ..tensor.arrays import Array


class SizeWatch:
    """Looks at the shape of each batch, and at single samples only once a batch is too large."""

    def __init__(self, sizing: Sizing, sizes: Array, warn: Warn) -> None:
        self._sizing, self._sizes, self._warn = sizing, sizes, warn
        self._is_done = not sizing.counts_elements

    def after(self, batch: object, samples: Sequence[object], indices: Sequence[object]) -> None:
        if self._is_done:
            return
        sizing = self._sizing
        found, given = sizing.largest_in(batch), self._sizes.take(np.asarray(indices), axis=0)
        if any(map(operator.gt, found, sizing.extents(given))):
            # If no sample is to blame, a collate_fn decides the size, and batches tell nothing.
            self._is_done = True
            self._name_the_worst(samples, indices, given)

    def _name_the_worst(
        self, samples: Sequence[object], indices: Sequence[object], given: Array
    ) -> None:
        try:
            real = np.array(list(map(self._sizing.sizes_of, samples, indices)))
        except Exception:  # Only a collate_fn has given the dimension its name.
            return
        excess = (real - given).max(axis=1)
        at = int(excess.argmax())
        if excess[at] > 0:
            self._warn(
                "stale sizes",
                f"sample {indices[at]} has size {spelled(real[at])} along {self._sizing.along}, "
                f"but Budget's sizes= says {spelled(given[at])}, so batches may exceed the budget. "
                "Measure the sizes again, after all that the dataset does to a sample.",
            )
