"""Applies `names=` and `check=` to one sample: with `batch_size=None`, or under `as_list=`."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from ..tensor.arrays import from_array, holds_numbers, is_data_array, is_xarray_dataset
from ..tensor.carriers import named
from ..tensor.containers import Kind, Path, items_of, kind_of, rebuilt
from ..tensor.parts import TensorMetadata, metadata_of, plain_data
from . import checks
from .align import Alignment, is_array
from .column import finished
from .context import CollateContext
from .coordinates import in_one_order
from .numbers import alone, list_rank
from .specs import Specs, for_children, require_none, require_somewhere


def _list_names(specs: Specs) -> list[str | None] | None:
    """What names= gives here without the batch dimension, if that could name one array."""
    spec = specs.other_names if specs.names is None else specs.names
    names = [spec] if isinstance(spec, str) else spec
    if not isinstance(names, (tuple, list)):
        return None
    own = [name for name in names if name is None or name != specs.batch_dim]
    given = [name for name in own if name is not None]
    is_flat = all(isinstance(name, str) for name in given) and len(set(given)) == len(given)
    return own if is_flat and given else None


def may_name_a_list(specs: Specs) -> bool:
    return _list_names(specs) is not None


def is_array_as_list(value: object, specs: Specs) -> bool:
    """Whether names= speaks of the dimensions of this list, and not of its items one by one."""
    rank = list_rank(value)
    if rank is None:
        return False
    if specs.names is None:
        return rank == len(_list_names(specs) or ())
    return rank == 1 or type(value) is list


class Conversion:
    """:param keeps_types: unless it does, it also converts as `default_convert` would."""

    def __init__(self, context: CollateContext, *, keeps_types: bool) -> None:
        self._context, self._keeps_types = context, keeps_types

    def of(self, value: Any, path: Path, specs: Specs) -> object:
        has_specs = specs.is_about_arrays or specs.other_names is not None
        if self._keeps_types and not has_specs:
            return value
        is_numbers = isinstance(value, Tensor) or (
            (is_array(value) or isinstance(value, np.generic)) and holds_numbers(value)
        )
        if is_numbers and type(value) is not Tensor and is_data_array(value):
            (value,) = in_one_order([value], path, self._context)
        if has_specs and (is_numbers or isinstance(value, (int, float))):
            return self._array(value, path, specs)
        if may_name_a_list(specs) and is_array_as_list(value, specs):
            return self._array(value, path, specs)
        if is_numbers:
            return self._as_it_is(value)
        if is_xarray_dataset(value) and specs.is_about_arrays:
            value = dict(value.data_vars)
        kind = kind_of(value)
        if kind is None or (kind is Kind.DATACLASS and not has_specs):
            if value is not None:
                require_none(specs, value, path)
            return value
        items = items_of(value, kind)
        keys = [key for key, _ in items]
        children, absent = for_children(specs, kind, keys, value, path)
        require_somewhere(absent, keys, [value], path)
        fields = {
            key: self.of(item, (*path, key), child)
            for (key, item), child in zip(items, children, strict=True)
        }
        becomes_list = kind is Kind.SEQUENCE and isinstance(value, tuple) and not self._keeps_types
        return rebuilt([] if becomes_list else value, kind, fields)

    def _array(self, value: Any, path: Path, specs: Specs) -> object:
        is_number = isinstance(value, (int, float, np.generic))
        given = alone(value) if is_number else value
        column = Alignment([given], path, specs, self._context, is_batched=False).column
        if specs.check is not None:
            checks.apply(specs.check, column)
        metadata = column.naming.sample
        if metadata.names is None or (specs.names is None and specs.other_names is None):
            is_kept = self._keeps_types or isinstance(value, (int, float))
            return value if is_kept and not isinstance(value, np.float64) else self._as_it_is(value)
        lists: dict[str, Any] = column.attributes or {}
        own = {key: each[0] for key, each in lists.items()}
        view = plain_data(column.tensors[0]).as_subclass(Tensor)
        column.attributes = own
        return column.finish(view, metadata)

    def _as_it_is(self, value: Any) -> object:
        if self._keeps_types:
            return value
        if is_data_array(value):
            return named(value if value.values.flags.writeable else value.copy())
        if not isinstance(value, Tensor):
            if type(value).__module__ != "numpy":  # Stock leaves subclasses alone.
                return value
            array = np.asarray(value)
            return from_array(array if array.flags.writeable else array.copy())
        if self._context.is_for_stock:
            cls, names, attributes = metadata_of(value).of_a_result()
            if cls is Tensor and names is not None:
                return finished(
                    plain_data(value), TensorMetadata(cls, names, attributes), self._context
                )
        return value
