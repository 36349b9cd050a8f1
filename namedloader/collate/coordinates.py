"""Brings `DataArray`s that have the same labels in different orders to one order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..tensor.arrays import Array, is_data_array
from ..tensor.containers import Path
from .context import CollateContext, describe_field

# Two grids from np.linspace, or in float32 and float64, differ by less than this much of a step.
_ROUNDING = 1e-2


class _Labels:
    """One sample's labels along one dimension: a pandas index with no label twice."""

    def __init__(self, index: Any) -> None:
        self._index = index
        self._is_numeric = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iuf"
        if self._is_numeric:
            values = np.asarray(index, np.float64)
            self._order = values.argsort()
            self._sorted = values[self._order]
            self._least = float(self._sorted[0])
            self._tolerance = _ROUNDING * float(np.diff(self._sorted).min())
        else:
            self._set = frozenset(index)

    def places_in(self, other: _Labels) -> Array | None:
        """Where `other` has each of these labels. None unless it has the same ones."""
        if len(self._index) != len(other._index) or self._is_numeric != other._is_numeric:
            return None
        if not self._is_numeric:
            return other._index.get_indexer(self._index) if self._set == other._set else None
        is_same = abs(self._least - other._least) < self._tolerance and bool(
            (abs(self._sorted - other._sorted) < self._tolerance).all()
        )
        return other._order[self._order.argsort()] if is_same else None


def _is_moved(places: Array | None) -> bool:
    return places is not None and bool((np.diff(places) < 0).any())


class LabelOrders:
    """Aligns one field. Each sample takes the order of the batch's first with the same labels."""

    def __init__(self, path: Path) -> None:
        self._field = describe_field(path)
        self._earlier: dict[Hashable, Any] = {}  # The first sample's indexes in the last batch.

    def aligned(self, values: Sequence[Any], context: CollateContext) -> Sequence[Any]:
        values, by_dim = list(values), dict[Hashable, dict[int, Any]]()
        for i, value in enumerate(values):
            indexes = getattr(value, "indexes", {}) if is_data_array(value) else {}
            for dim, index in indexes.items():
                if dim in value.dims and len(index) > 1:
                    by_dim.setdefault(dim, {})[i] = index
        for dim, found in by_dim.items():
            first = next(iter(found.values()))
            earlier, self._earlier[dim] = self._earlier.get(dim, first), first
            if not _are_in_one_order([earlier, *found.values()]):
                self._align(values, dim, found, earlier, context)
        return values

    def _align(
        self,
        values: list[Any],
        dim: Hashable,
        indexes: dict[int, Any],
        earlier: Any,
        context: CollateContext,
    ) -> None:
        models: dict[int, _Labels] = {}
        for i, index in indexes.items():
            if not index.is_unique:
                continue
            labels = _Labels(index)
            for at, model in models.items():
                if (places := model.places_in(labels)) is not None:
                    if _is_moved(places):
                        values[i] = values[i].isel({dim: places})
                        fault = (
                            f"{context.sample(i)} has the labels of {context.sample(at)} along "
                            f"{dim!r} in another order, and is aligned to it. Fields without those "
                            "labels are not, and another batch may get another order"
                        )
                        self._warn(dim, fault, context)
                    break
            else:
                models[i] = labels
        # Taking an earlier batch's order would make a batch depend on which worker made it.
        before = _Labels(earlier) if earlier.is_unique else None
        for at, model in models.items():
            if before is not None and _is_moved(before.places_in(model)):
                fault = (
                    f"{context.sample(at)} has the labels of an earlier batch along {dim!r} in "
                    "another order, so the two batches differ in what each position means"
                )
                self._warn(dim, fault, context)

    def _warn(self, dim: Hashable, fault: str, context: CollateContext) -> None:
        context.warn(
            f"labels of {self._field} along {dim!r}",
            f"{self._field}: {fault}. Return .sortby({dim!r}) from the dataset, or, if the order "
            f"is an augmentation, .drop_vars({dim!r}).",
        )


def _are_in_one_order(indexes: list[Any]) -> bool:
    """The usual cases, which need no search for equal labels."""
    return (
        all(index.is_monotonic_increasing for index in indexes)
        or all(index.is_monotonic_decreasing for index in indexes)
        or all(map(indexes[0].equals, indexes))
    )
