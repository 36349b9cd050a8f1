"""Gives the labels of `DataArray`s one order: among the fields of a sample, and among samples."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..tensor.arrays import Array, is_data_array
from ..tensor.carriers import names_of
from ..tensor.containers import Path, leaves
from .context import CollateContext, describe_field
from .orders import Order, Orders

# Two grids from np.linspace, or in float32 and float64, differ by less than this much of a step.
_ROUNDING = 1e-2


def _is_numeric(index: Any) -> bool:
    return isinstance(index.dtype, np.dtype) and index.dtype.kind in "iuf"


def _places(model: Any, index: Any) -> Array | None:
    """Return where `index` has each of the model's labels, or None unless it has the same ones."""
    if len(model) != len(index) or _is_numeric(model) != _is_numeric(index):
        return None
    if not _is_numeric(model):
        places: Array = index.get_indexer(model)
        return None if (places < 0).any() else places
    ours, theirs = np.asarray(model, np.float64), np.asarray(index, np.float64)
    tolerance = _ROUNDING * np.diff(np.sort(ours)).min()
    places = theirs.argsort()[ours.argsort().argsort()]
    return places if (abs(theirs[places] - ours) < tolerance).all() else None


def in_one_order(values: Sequence[Any], path: Path, context: CollateContext) -> Sequence[Any]:
    """Align each value with the earlier fields of its sample, and compare it with other samples."""
    values, orders = list(values), context.orders or Orders()
    labels = context.labels = {} if context.labels is None else context.labels
    for i, value in enumerate(values):
        for dim, index in _indexes_of(value):
            earlier = labels.setdefault((context.offset + i, dim), [])
            if (found := _model_among(earlier, index)) is None:
                earlier.append(index)
            elif (np.diff(found[1]) < 0).any():
                _require_unambiguous(path, dim, len(index), i, context)
                values[i], index = values[i].isel({dim: found[1]}), found[0]
            if not index.equals(orders.noted.get((path, dim))):
                for order in _orders_of(index, path, dim, context.sample(i)):
                    if (conflict := orders.conflict(order)) is not None:
                        raise context.error(path, conflict, i)
                orders.noted[path, dim] = index
    return values


def _indexes_of(value: Any) -> Iterator[tuple[Hashable, Any]]:
    for dim, index in (getattr(value, "indexes", {}) if is_data_array(value) else {}).items():
        if dim in value.dims and len(index) > 1 and index.is_unique:
            yield dim, index


def label_orders(value: Any) -> list[tuple[str, str]]:
    """Return pairs of which the second must be equal wherever the first is."""
    found = (each for dim, index in _indexes_of(value) for each in _orders_of(index, (), dim, ""))
    return [(each.subject.partition(" along ")[2], each.value) for each in found]


def _model_among(earlier: list[Any], index: Any) -> tuple[Any, Array] | None:
    for model in earlier:
        places = np.arange(0) if model.equals(index) else _places(model, index)
        if places is not None:
            return model, places
    return None


def _require_unambiguous(
    path: Path, dim: Hashable, size: int, position: int, context: CollateContext
) -> None:
    for other_path, other in leaves(context.whole_sample(position)):
        if is_data_array(other):
            is_left = other.sizes.get(dim) == size and dim not in getattr(other, "indexes", ())
        elif isinstance(other, Tensor) and all(names_of(other)):
            is_left = dim in names_of(other)
        else:
            is_left = isinstance(other, (Tensor, np.ndarray)) and size in other.shape
        if is_left:
            raise context.error(
                path,
                f"in {context.sample(position)}, it has the labels of an earlier field along "
                f"{dim!r} in another order, and {describe_field(other_path)} has no labels that "
                f"say which of the two it follows. Return .sortby({dim!r}) for every field.",
                position,
            )


def _orders_of(index: Any, path: Path, dim: Hashable, sample: str) -> Iterator[Order]:
    """Numbers and times must run one way, even where the samples have different labels."""
    field, subject = describe_field(path), f"{describe_field(path)} along {dim!r}"
    advice = (
        f"Return .sortby({dim!r}) from the dataset. If the order is an augmentation, such as a "
        f"flip or a roll, return .drop_vars({dim!r})."
    )
    described = f"has labels along {dim!r} that begin with {index[0]} and {index[1]}"
    is_rising, is_falling = index.is_monotonic_increasing, index.is_monotonic_decreasing
    is_time = isinstance(index.dtype, np.dtype) and index.dtype.kind in "mM"
    if (_is_numeric(index) or is_time) and (is_rising or is_falling):
        yield Order(subject, str(is_rising), described, advice, field, sample)
    if _is_numeric(index) or is_time:
        ends = [
            f"{each:.5g}" if _is_numeric(index) else each for each in (index.min(), index.max())
        ]
        labels, ranks = f"{len(index)} {ends}", np.asarray(index).argsort()
    else:
        texts = np.array(list(map(repr, index)))
        labels, ranks = str(zlib.crc32(np.sort(texts).tobytes())), texts.argsort()
    value = str(zlib.crc32(ranks.tobytes()))
    yield Order(f"{subject}: {labels}", value, described, advice, field, sample)
