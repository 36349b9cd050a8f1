"""Measures and cuts a sample along the packed dimension, leaving its types as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..caching import remember
from ..tensor.arrays import is_data_array, is_xarray_dataset
from ..tensor.carriers import names_of
from ..tensor.containers import ATOMS, Attribute, Path, items_of, kind_of, rebuilt
from .context import CollateError, describe_field
from .pack import Pack
from .packed import PackCollate


class Measure(NamedTuple):
    """A sample's size, and the axis along which each of its packed fields has that."""

    size: int
    axes: dict[Path, int]


class Pieces:
    """Keeps which axis to look at, so that a sample like an earlier one costs one lookup."""

    def __init__(self, collator: PackCollate) -> None:
        self._collator, self._dim = collator, collator.pack.dim
        self._path: Path = ()
        self._axes: dict[object, int] = {}  # By the form of the field at that path.
        self._known: dict[object, dict[Path, int]] = {}  # By the forms of all of a dict's arrays.

    def size(self, sample: object, index: Callable[[], object]) -> int:
        try:
            field = _at(sample, self._path)
            axis = self._axes[_form(field)]
        except (LookupError, TypeError, AttributeError):
            return self.measure(sample, index()).size
        return int(field.shape[axis]) if axis else len(field)

    def measure(self, sample: Any, index: object) -> Measure:
        """Also checks the sample, and that its fields agree."""
        is_flat = type(sample) is dict and not self._collator.has_checks
        forms = tuple((key, _form(value)) for key, value in sample.items()) if is_flat else None
        if (known := self._known.get(forms)) is not None:
            sizes = {_size(_at(sample, path), axis) for path, axis in known.items()}
            if len(sizes) == 1:
                return Measure(sizes.pop(), known)
        measure = self._measured(sample, index)
        if forms is not None and all(map(_is_plain, sample.values())):
            remember(self._known, forms, measure.axes)
        return measure

    def _measured(self, sample: object, index: object) -> Measure:
        columns, axes, size = self._collator.packed_columns(sample, index), {}, None
        for column in columns:
            path, axis = column.naming.path, column.naming.names.index(self._dim)
            with subclasses_disabled():
                own = column.tensors[0].shape[axis]
            if size not in (None, own):
                raise column.error(
                    f"dimension {self._dim!r} has size {own} in sample {index}, but {size} in "
                    f"{describe_field(columns[0].naming.path)} of that sample. Make them equal, or "
                    "give the dimensions different names.",
                    0,
                )
            given = _names(_at(sample, path))  # names= may have put them in another order.
            axes[path], size = given.index(self._dim) if self._dim in given else axis, own
        path, axis = next(iter(axes.items()))
        if path != self._path:
            self._path, self._axes = path, {}
        field = _at(sample, path)
        if not self._collator.has_checks and (axis == 0 or hasattr(field, "shape")):
            remember(self._axes, _form(field), axis)
        return Measure(size or 0, axes)


def _at(sample: Any, path: Path) -> Any:
    for key in path:
        sample = getattr(sample, key) if type(key) is Attribute else sample[key]
    return sample


def _is_plain(field: object) -> bool:
    """Whether its form says all about its dimensions."""
    return type(field) in ATOMS or type(field) is np.ndarray


def _size(field: Any, axis: int) -> int:
    return int(field.shape[axis]) if axis else len(field)


def _names(field: Any) -> tuple[object, ...]:
    return (
        names_of(field) if isinstance(field, Tensor) else field.dims if is_data_array(field) else ()
    )


def _form(field: object) -> object:
    return field.ndim if type(field) is np.ndarray else (type(field), _names(field))


def piece_of(sample: Any, axes: dict[Path, int], part: slice) -> object:
    if () in axes:
        return _sliced(sample, axes[()], part)
    sample = dict(sample.data_vars) if is_xarray_dataset(sample) else sample
    kind = kind_of(sample)
    assert kind is not None
    fields = dict(items_of(sample, kind))
    for key in {path[0] for path in axes}:
        inner = {path[1:]: axis for path, axis in axes.items() if path[0] == key}
        fields[key] = piece_of(fields[key], inner, part)
    return rebuilt(sample, kind, fields)


def _sliced(field: Any, axis: int, part: slice) -> object:
    if axis and isinstance(field, (list, tuple)):
        return [_sliced(inner, axis - 1, part) for inner in field]
    return field[(*[slice(None)] * axis, part) if axis else part]


def too_long(pack: Pack, index: object, size: int) -> CollateError:
    error = CollateError(
        f"sample {index} has size {size} along {pack.dim!r}, more than a row of {pack.length}. "
        "Raise Pack's length, pass split=True or truncate=True, or leave the sample out."
    )
    error.index = index
    return error
