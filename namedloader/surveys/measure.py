"""Reduces a sample to a few numbers for each field. This runs where the sample was read."""

from __future__ import annotations

import datetime
import functools
import math
import pathlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch_private import collate_functions, subclasses_disabled
from ..collate.coordinates import label_orders
from ..collate.numbers import array_of_list, list_rank
from ..tensor.arrays import TORCH_DTYPES, Array, is_data_array, is_xarray_dataset
from ..tensor.base import is_dense
from ..tensor.carriers import names_of
from ..tensor.containers import Kind, Path, is_opaque, items_of, kind_of
from ..tensor.names import Names
from ..tensor.parts import can_be_named, plain_data

MOST_CLASSES = 100
IGNORE_INDICES = (-100, 255)
MOST_ITEMS = 32  # Of a list or tuple, that are looked at as fields.
_LONGEST_CLASS_NAME = 80
# An array's histogram is drawn from this many of its values.
_PROBES = 16
_GOLDEN = (5**0.5 - 1) / 2
_KEPT_AS_LISTS = (pathlib.PurePath, datetime.date, datetime.time, datetime.timedelta, np.datetime64)

# Samples whose values are of one category can share a batch, whatever their exact types.
Category = Literal[
    "array",
    "number",
    "numbers",  # A list of them, nested or not.
    "array-like",  # Such as a Pillow image, which has values but cannot be collated.
    "text",
    "mapping",
    "sequence",
    "empty",  # Such as `[]`, which has no say in the dtype or the number of dimensions.
    "none",
    "collatable",
    "object",
]


class Form(NamedTuple):
    """What should be the same about a field in every sample."""

    category: Category
    type: str
    dtype: torch.dtype | None = None
    names: Names = ()
    can_pad: bool = True


class Values(NamedTuple):
    """Of one array. The bounds are those of its finite values."""

    low: float | None
    high: float | None
    nans: int
    infinities: int
    probes: Sequence[float]
    ignored: int | None = None  # An ignore index, which the bounds leave out.


class Measure(NamedTuple):
    """One field of one sample."""

    path: Path
    form: Form
    shape: tuple[int, ...] = ()
    nbytes: int = 0
    values: Values | None = None
    classes: Mapping[Hashable, int] | None = None  # None if there are too many.
    keys: frozenset[Hashable] | None = None
    orders: Sequence[tuple[str, str]] = ()  # For xarray's labels: a subject, and their order.
    is_blank: bool = False  # Of a text.


# Equal forms are then one object, which is pickled once for all samples of a task.
_form = functools.lru_cache(maxsize=1024)(Form)


class Measurer:
    """Measures samples, and remembers which fields have too many classes to count."""

    def __init__(self) -> None:
        self._uncounted: set[Path] = set()

    def of(self, value: Any, path: Path = (), ancestors: tuple[int, ...] = ()) -> list[Measure]:
        """A container comes before its fields."""
        name = type(value).__name__
        if issubclass(type(value), Tensor):
            return [self._tensor(value, path, name)]
        if is_opaque(value) or id(value) in ancestors:
            return [Measure(path, _form("object", name))]
        if type(value) is not dict and (leaf := self._leaf(value, path, name)) is not None:
            return [leaf]
        value = dict(value.data_vars) if is_xarray_dataset(value) else value
        kind = kind_of(value)
        if kind is None:
            category = "collatable" if isinstance(value, _KEPT_AS_LISTS) else "object"
            return [Measure(path, _form(category, name))]
        if kind is Kind.SEQUENCE:
            is_text = bool(path) and all(isinstance(item, str) for item in value)
            items = [] if is_text else list(zip(range(MOST_ITEMS), value, strict=False))
            form = _form("sequence" if len(value) else "empty", name, None, (None,))
            own = Measure(path, form, (len(value),), sum(map(len, value)) if is_text else 0)
        else:
            items, own = items_of(value, kind), Measure(path, _form("mapping", name))
        measures = [own._replace(keys=frozenset(key for key, _ in items))]
        for key, item in items:
            measures += self.of(item, (*path, key), (*ancestors, id(value)))
        return measures

    def _leaf(self, value: Any, path: Path, name: str) -> Measure | None:
        if isinstance(value, (str, bytes)):
            classes = Counter[Hashable]([value]) if len(value) <= _LONGEST_CLASS_NAME else None
            form, is_blank = _form("text", name, None, (None,)), not value.strip()
            return Measure(
                path, form, (len(value),), len(value), classes=classes, is_blank=is_blank
            )
        if isinstance(value, (int, float, np.number, np.bool_)):
            return self._array(np.asarray(value), path, "number", name)
        if isinstance(value, np.ndarray):
            return self._array(value, path, "array", name)
        if value is None:
            return Measure(path, _form("none", "None"))
        if is_data_array(value):
            measure = self._array(value.values, path, "array", name, tuple(map(str, value.dims)))
            return measure._replace(orders=label_orders(value))
        if type(value) in collate_functions:
            return Measure(path, _form("collatable", name))
        if hasattr(type(value), "__array_interface__") and not isinstance(value, np.generic):
            return self._array(np.asarray(value), path, "array-like", name)
        if _is_list_of_numbers(value, path):
            try:
                return self._array(array_of_list(value), path, "numbers", name)
            except ValueError:  # It is uneven, or holds something else further on.
                return None
        return None

    def _tensor(self, tensor: Tensor, path: Path, name: str) -> Measure:
        names, can_name = names_of(tensor), can_be_named(tensor)
        with subclasses_disabled():
            if tensor.is_nested or tensor.is_meta:
                return Measure(path, _form("object", name))
            shape, dtype, can_pad = tuple(tensor.shape), tensor.dtype, can_name and is_dense(tensor)
            array = _as_array(plain_data(tensor))
        form = _form("empty" if shape == (0,) else "array", name, dtype, names, can_pad)
        return Measure(path, form, shape, array.size * dtype.itemsize, *self._contents(array, path))

    def _array(
        self, array: Array, path: Path, category: Category, name: str, names: Names | None = None
    ) -> Measure:
        dtype = TORCH_DTYPES.get(
            array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        )
        if dtype is None:
            return Measure(path, _form("object", name), nbytes=array.nbytes)
        category = "empty" if array.shape == (0,) else category
        form = _form(category, name, dtype, names or (None,) * array.ndim)
        data = array.compressed() if isinstance(array, np.ma.MaskedArray) else np.asarray(array)
        return Measure(path, form, array.shape, array.nbytes, *self._contents(data, path))

    def _contents(
        self, array: Array, path: Path
    ) -> tuple[Values | None, Mapping[Hashable, int] | None]:
        if not array.size:
            return None, {}
        values = _values_of(np.abs(array) if array.dtype.kind == "c" else array)
        if array.dtype.kind in "fc":
            return values, None
        classes: Mapping[Hashable, int] | None = None
        if path not in self._uncounted:
            is_one = values.low == values.high
            classes = {values.low: array.size} if is_one else _classes_of(array, values)
        if classes is None:
            self._uncounted.add(path)
        # 255 is also the brightest pixel, so it counts only among a few classes far below it.
        is_mask = classes is not None and values.high == 255
        if array.ndim and (values.low == -100 or is_mask):
            ignored = -100 if values.low == -100 else 255
            rest = array[array != ignored]
            low, high = (rest.min().item(), rest.max().item()) if rest.size else (None, None)
            if not rest.size or (rest.min() >= 0 and (ignored < 0 or rest.max() < 200)):
                values = values._replace(low=low, high=high, ignored=ignored)
        return values, classes


def _as_array(data: Tensor) -> Array:
    """The values that it stores. Call with subclasses disabled."""
    if not is_dense(data):
        data = data.to_sparse_coo().coalesce().values()
    if data.is_quantized:
        data = data.dequantize()
    if data.dtype.is_floating_point and data.dtype.itemsize < 4:
        data = data.float()  # NumPy lacks bfloat16 and float8, and is slow with float16.
    if not data.ndim:
        return np.array(data.item())
    if data.requires_grad or data.is_conj() or data.is_neg() or not data.is_cpu:
        data = data.detach().cpu().resolve_conj().resolve_neg()
    # Unlike numpy(), this leaves the tensor free to be resized.
    return np.from_dlpack(data)


def _is_list_of_numbers(value: object, path: Path) -> bool:
    if not isinstance(value, (list, tuple)) or not value:
        return False
    rank = list_rank(value)
    # A sample such as `(x, label)` has two fields.
    is_sample = not path and len(value) <= MOST_ITEMS
    return rank is not None and (type(value) is list or (rank == 1 and not is_sample))


def _values_of(array: Array) -> Values:
    if array.size == 1 and math.isfinite(only := array.item()):
        return Values(only, only, 0, 0, (only,))
    low, high, nans, infinities = array.min().item(), array.max().item(), 0, 0
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, size = int(np.isnan(array).sum()), array.size
        array = array[np.isfinite(array)]
        infinities = size - array.size - nans
        if not array.size:
            return Values(None, None, nans, infinities, ())
        low, high = array.min().item(), array.max().item()
    return Values(low, high, nans, infinities, array.flat[_places(array.size)].tolist())


@functools.lru_cache(maxsize=256)
def _places(size: int) -> Array:
    """Spread without a period, which could meet one channel or column alone."""
    if size <= _PROBES:
        return np.arange(size)
    return (np.arange(1, _PROBES + 1) * _GOLDEN % 1 * size).astype(np.int64)


def _classes_of(array: Array, values: Values) -> Mapping[Hashable, int] | None:
    assert values.low is not None and values.high is not None
    if array.size <= _PROBES:
        return Counter(values.probes)
    if values.low >= 0 and values.high < 2**12:  # Counting is quicker than sorting.
        counts = np.bincount(array.ravel().astype(np.intp))
        classes = np.flatnonzero(counts).astype(array.dtype)
        counts = counts[counts > 0]
    else:
        classes, counts = np.unique(array, return_counts=True)
    if len(classes) > MOST_CLASSES:
        return None
    return dict(zip(classes.tolist(), counts.tolist(), strict=True))
