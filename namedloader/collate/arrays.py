"""The plan for a field of arrays.

Its names are worked out from one sample, and kept. A batch whose samples are like that one becomes
a column as it is, and any other is aligned first. From the column on, there is one way for both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..caching import remember
from ..limits import LARGE_BYTES
from ..tensor import native
from ..tensor.arrays import TORCH_DTYPES, Array
from ..tensor.base import is_dense
from ..tensor.containers import Path
from ..tensor.named_tensor import NamedTensor
from ..tensor.names import NamingError
from ..tensor.parts import has_only_names, have_same_attributes, metadata_of, plain_data
from . import checks
from .align import Alignment
from .column import Column, Naming, Rows, require_earlier_order
from .context import CollateContext, CollateError
from .numbers import is_one_type, rows_of_lists
from .specs import Specs
from .stack import Unlike, stack, stack_alike
from .table import Alike, Stacked

# Beyond this, joining ragged arrays before they are padded costs more than it saves.
_MOST_JOINED_BYTES = 8 * LARGE_BYTES


class Arrays:
    """Collates one field of arrays, and caches its names for each kind of first sample."""

    def __init__(self, path: Path, specs: Specs) -> None:
        self._path, self._specs = path, specs
        self._namings: dict[object, Naming | None] = {}

    def from_tensors(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        first = values[0]
        # A plain tensor's names depend on its rank alone, unless they are native.
        key = first._names if type(first) is NamedTensor else _key_of_plain(first)
        naming = self._namings.get(key) or self._naming(key, first, context)
        if naming is not None:
            if naming.is_in_own_order:
                require_earlier_order(naming, context)
            if type(values) is Stacked:
                return self.completed(_of_stacked(values, naming, context), waiting)
            if type(values) is Alike or _have_only_the_same_names(values):
                try:
                    if waiting is None and self._specs.check is None:
                        # Stacking looks at all else that samples must share.
                        return stack_alike(values, naming, context)
                    return self.completed(_of_tensors(values, naming, context), waiting)
                except Unlike:
                    pass
        return self.from_anything(values, context, waiting)

    def from_numpy(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        first = values[0]
        naming = self._namings.get(first.ndim) or self._naming(first.ndim, first, context)
        column = None
        if naming is not None and context.has_real_memory:
            is_stacked = type(values) is Stacked
            column = (_of_stacked if is_stacked else _of_numpy)(values, naming, context)
        if column is None:
            return self.from_anything(values, context, waiting)
        return self.completed(column, waiting)

    def from_lists(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        # A check judges each sample in its own dtype.
        rows = rows_of_lists(values, needs_one_type=self._specs.check is not None)
        if rows is not None and context.has_real_memory:
            ndim = rows.array.ndim
            naming = self._namings.get(ndim) or self._naming(ndim, rows.array, context)
            if naming is not None:
                column = Column(naming, context)
                column.rows = rows
                return self.completed(column, waiting)
        return self.from_anything(values, context, waiting)

    def from_anything(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        column = self.aligned(values, context)
        if column.naming.is_in_own_order:
            require_earlier_order(column.naming, context)
        return self.completed(column, waiting)

    def aligned(self, values: Sequence[Any], context: CollateContext) -> Column:
        return Alignment(list(values), self._path, self._specs, context).column

    def of_numbers(self, batch: Tensor, context: CollateContext) -> Column:
        naming = self._namings.get(0) or self._naming(0, batch[0], context)
        if naming is None:
            return self.aligned(batch.unbind(), context)
        column = Column(naming, context)
        column.stacked = batch
        return column

    def completed(self, column: Column, waiting: list[Column] | None) -> object:
        """Its batch, or the column itself if that has to wait for the sizes of other fields."""
        if self._specs.check is not None:
            checks.apply(self._specs.check, column)
        if waiting is None:
            return stack(column)
        waiting.append(column)
        return column

    def _naming(
        self, key: object, sample: Tensor | Array, context: CollateContext
    ) -> Naming | None:
        """None if a sample like this one needs its dimensions reordered, or is an error."""
        if key is None:
            return None
        if key not in self._namings:
            try:
                alignment = Alignment(
                    [sample], self._path, self._specs, replace(context, samples=None)
                )
            except (CollateError, NamingError, TypeError):  # Aligning the batch raises it.
                return None
            remember(self._namings, key, alignment.column.naming if alignment.is_as_given else None)
        return self._namings.get(key)


def _key_of_plain(tensor: Tensor) -> object:
    if native.AVAILABLE and native.has_names(tensor):
        return Tensor, metadata_of(tensor).names
    return tensor.ndim


def _have_only_the_same_names(values: Sequence[Tensor]) -> bool:
    try:
        return has_only_names(values[0]) and have_same_attributes(values, [values[0].__dict__])
    except AttributeError:  # A later sample has no tensor there.
        return False


def _of_tensors(values: Sequence[Tensor], naming: Naming, context: CollateContext) -> Column:
    first = values[0]
    with subclasses_disabled():
        if not (is_one_type(values) and is_dense(first)) or native.any_has_names(values):
            raise Unlike
        if type(first) is Tensor and len(set(map(Tensor.dim, values))) > 1:
            raise Unlike
    return Column(naming, context, values)


def _of_stacked(values: Any, naming: Naming, context: CollateContext) -> Column:
    column = Column(naming, context)
    column.stacked = values.tensor
    if type(values.tensor) is not Tensor:
        column.stacked = plain_data(values.tensor).detach()
    return column


def _of_numpy(values: Sequence[Array], naming: Naming, context: CollateContext) -> Column | None:
    first = values[0]
    # From three dimensions on, torch keeps a layout such as channels-last.
    is_plain = 0 < first.ndim < 3 or (first.ndim > 0 and first.flags.c_contiguous)
    if not (is_plain and first.dtype in TORCH_DTYPES and is_one_type(values)):
        return None
    column = Column(naming, context)
    try:
        lengths = list(map(len, values))
        if naming.is_ragged:
            if sum(lengths) * first.nbytes // max(lengths[0], 1) > _MOST_JOINED_BYTES:
                return None
            column.rows = Rows(np.concatenate(values, dtype=first.dtype, casting="no"), lengths)
        elif lengths.count(lengths[0]) == len(lengths):
            column.stacked, target = context.empty_array((len(values), *first.shape), first.dtype)
            joined = target.reshape(sum(lengths), *first.shape[1:])
            np.concatenate(values, out=joined, casting="no")
        else:
            return None
    except (ValueError, TypeError):  # They differ in dtype, or in another size.
        return None
    return column
