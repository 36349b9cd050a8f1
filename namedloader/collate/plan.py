"""The plan of a batch: a tree of fields, each of which chooses its step as `default_collate` would.

As in stock, a field's first sample decides. The choice is kept for that sample's type, and a
container keeps its fields for its keys, so a batch that is like an earlier one decides nothing.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import inspect
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .. import _torch_private as stock
from ..caching import remember
from ..errors import add_note
from ..tensor.arrays import holds_numbers, is_data_array, is_xarray_dataset
from ..tensor.containers import (
    Kind,
    Path,
    items_of,
    keys_of,
    kind_of,
    rebuilt,
    undeclared_attributes,
)
from . import checks
from .align import is_array
from .arrays import Arrays
from .cells import columns_of
from .column import Column
from .context import CollateContext, as_list_hint, describe_field, describe_type, mixed_types
from .convert import Conversion, is_array_as_list, may_name_a_list
from .coordinates import in_one_order
from .library_types import is_meta_tensor
from .numbers import alone, is_one_type, stacked_numbers
from .specs import Specs, for_children, require_none, require_somewhere
from .table import OWN_TYPES, Stacked
from .uncollate import as_entries

# Takes the field of each sample. With a list to wait in, it may return a Column or a Branch.
Step = Callable[[Sequence[Any], CollateContext, list[Column] | None], object]
# A container's fields, and the keys that it lacks, each with the option that mentions it.
_Children = tuple[list["Field"], dict[object, str]]

_FOR_ARRAYS = (stock.collate_tensors, stock.collate_tensors_privately, stock.collate_arrays)
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


@dataclasses.dataclass(slots=True)
class Branch:
    """A container whose fields wait for sizes that depend on the rest of the batch."""

    template: object
    kind: Kind
    fields: dict[Any, object]


def completed(node: object) -> object:
    if type(node) is Branch:
        fields = {key: completed(child) for key, child in node.fields.items()}
        return rebuilt(node.template, node.kind, fields)
    return node.result if type(node) is Column else node


def _registered(value: object) -> Callable[..., Any] | None:
    function = stock.collate_functions.get(type(value))
    if function is None:
        for cls, candidate in stock.collate_functions.items():
            if isinstance(value, cls):
                return candidate
    return function


class Field:
    """Collates the values at one path of the samples.

    :param container: the type in which stock returns a field of strings at this path.
    """

    def __init__(self, path: Path, specs: Specs, container: type | None = None) -> None:
        self._path, self._specs, self._container = path, specs, container
        self.has_only_lists_beside = not path
        self._arrays = Arrays(path, specs)
        self._steps: dict[type, Step] = {}
        self._children: dict[tuple[object, ...], _Children] = {}

    def collate(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        step = self._steps.get(type(values[0]))
        if step is None:
            step = remember(self._steps, type(values[0]), self._step_for(values[0]))
        return step(values, context, waiting)

    def _step_for(self, first: object) -> Step:
        specs = self._specs
        if specs.as_list is True:
            return self._as_list
        if isinstance(first, _TIMES) and type(first) not in stock.collate_functions:
            return self._opaque
        function = _registered(first)
        if function in _FOR_ARRAYS and type(first) in OWN_TYPES:
            return self._arrays.from_tensors
        if (
            function in _FOR_ARRAYS
            or is_meta_tensor(first)
            or (function is None and is_data_array(first))
        ):
            return self._other_arrays
        if function in stock.COLLATE_NUMBERS:
            return functools.partial(self._numbers, function)
        if function is not None:
            return functools.partial(self._by_other, function)
        if is_xarray_dataset(first):
            return self._xarray_datasets
        kind = kind_of(first)
        if kind is Kind.SEQUENCE and may_name_a_list(specs):
            return self._lists
        return self._opaque if kind is None else functools.partial(self._containers, kind)

    def _containers(
        self,
        kind: Kind,
        values: Sequence[Any],
        context: CollateContext,
        waiting: list[Column] | None,
    ) -> object:
        first = values[0]
        keys = keys_of(first, kind)
        children, absent = self._children.get(tuple(keys)) or self._plan_children(kind, keys, first)
        if absent:
            require_somewhere(absent, keys, values, self._path)
            keys += [key for key, option in absent.items() if option == "as_list"]
            children, _ = self._children.get(tuple(keys)) or self._plan_children(kind, keys, first)
        optional = []
        if self._specs.as_list is not None:
            optional = [key for key, child in zip(keys, children, strict=True) if child.is_list]
        columns = columns_of(values, kind, keys, optional, self._path, context)
        fields = {
            key: child.collate(column, context, waiting)
            for key, child, column in zip(keys, children, columns, strict=True)
        }
        if kind is Kind.DATACLASS:
            fields.update(undeclared_attributes(values, keys))
        template = [] if kind is Kind.SEQUENCE and isinstance(first, tuple) else first
        return (
            rebuilt(template, kind, fields) if waiting is None else Branch(template, kind, fields)
        )

    @property
    def is_list(self) -> bool:
        return self._specs.as_list is True

    def _plan_children(self, kind: Kind, keys: list[Any], first: object) -> _Children:
        specs, absent = for_children(self._specs, kind, keys, first, self._path)
        container = list if kind in (Kind.MAPPING, Kind.DATACLASS) else tuple
        paths = [(*self._path, key) for key in keys]
        children = [Field(*each, container) for each in zip(paths, specs, strict=True)]
        held = dict(items_of(first, kind))
        shows_batch_size = [
            is_array(held[key]) or isinstance(held[key], (int, float))
            for key, child in zip(keys, children, strict=True)
            if not child.is_list
        ]
        for child in children:
            child.has_only_lists_beside = not any(shows_batch_size)
        return remember(self._children, tuple(keys), (children, absent))

    def _lists(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        """Under names=, a list of numbers is an array. Any other list is a container."""
        telling = next((value for value in values if _has_items(value)), values[0])
        if is_array_as_list(telling, self._specs) or is_array(telling):
            return self._arrays.from_lists(values, context, waiting)
        return self._containers(Kind.SEQUENCE, values, context, waiting)

    def _other_arrays(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        first = values[0]
        if type(first) is not np.ndarray and is_data_array(first):
            values = in_one_order(values, self._path, context)
        if not isinstance(first, Tensor) and not holds_numbers(first):
            if is_data_array(first):
                return [value.values[()] if is_data_array(value) else value for value in values]
            if first.dtype.kind in "mM":
                return as_entries(list(values))
        is_exact = type(first) is np.ndarray
        return (self._arrays.from_numpy if is_exact else self._arrays.from_anything)(
            values, context, waiting
        )

    def _xarray_datasets(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        dicts = [dict(value.data_vars) if is_xarray_dataset(value) else value for value in values]
        return self._containers(Kind.MAPPING, dicts, context, waiting)

    def _numbers(
        self,
        function: Callable[[Any], Tensor],
        values: Sequence[Any],
        context: CollateContext,
        waiting: list[Column] | None,
    ) -> object:
        specs, arrays = self._specs, self._arrays
        is_stacked = type(values) is Stacked
        if type(values) is Stacked:
            batch = values.tensor
        else:
            batch = stacked_numbers(values, function, self._path, context)
        if not specs.is_about_arrays and specs.other_names is None:
            return batch
        if specs.check is not None and not (is_stacked or is_one_type(values)):
            # One at a time, since the batch has promoted them all to one dtype.
            checks.apply(specs.check, arrays.aligned([alone(value) for value in values], context))
            arrays = Arrays(self._path, specs._replace(check=None))
        return arrays.completed(arrays.of_numbers(batch, context), waiting)

    def _as_list(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        specs = self._specs._replace(as_list=None, fills=(), free=frozenset())
        if not specs.is_about_arrays and specs.other_names is None:
            return as_entries(list(values), self.has_only_lists_beside)
        entries, context.labels = [], context.labels or {}
        for position, value in enumerate(values):
            own = dataclasses.replace(context, offset=context.offset + position)
            entries.append(Conversion(own, keeps_types=True).of(value, self._path, specs))
        return as_entries(entries, self.has_only_lists_beside)

    def _by_other(
        self,
        function: Callable[..., object],
        values: Sequence[Any],
        context: CollateContext,
        waiting: list[Column] | None,
    ) -> object:
        """Strings, and types that a library or the user put in torch's `default_collate_fn_map`."""
        first, specs = values[0], self._specs
        if not isinstance(first, Tensor) or specs.names is not None:
            require_none(specs, first, self._path)
        elif specs.check is not None:
            checks.apply(specs.check, self._arrays.aligned(values, context))
        if self._container is not None or not isinstance(values, (list, tuple)):
            values = (self._container or list)(values)
        try:
            return function(values, collate_fn_map=stock.collate_functions)
        except Exception as error:
            add_note(error, f"Raised while collating {describe_field(self._path)}.")
            raise

    def _opaque(
        self, values: Sequence[Any], context: CollateContext, waiting: list[Column] | None
    ) -> object:
        first, path = values[0], self._path
        if first is None:
            allowed: tuple[type, ...] = (type(None),)
        elif isinstance(first, pathlib.PurePath):
            allowed = (pathlib.PurePath, str)
        elif isinstance(first, _TIMES):
            allowed = _TIMES
        elif inspect.iscoroutine(first):
            text = f"{context.sample(0)} is a coroutine. For an async def, pass concurrent_reads=."
            raise context.error(path, text, 0, TypeError)
        else:
            text = (
                f"{context.sample(0)} has {describe_type(first)}, which cannot be collated. Return "
                "tensors, arrays, numbers, strings or containers of them, pass "
                f"{as_list_hint(path)}, or add the type to torch's default_collate_fn_map."
            )
            raise context.error(path, text, 0, TypeError)
        for i, value in enumerate(values):
            if not isinstance(value, allowed):
                raise mixed_types(path, context, values, i, TypeError)
        if first is None and self._specs.check is None:
            return None
        require_none(self._specs, first, path)
        return list(values)


def _has_items(value: object) -> bool:
    return not isinstance(value, (list, tuple, Mapping)) or len(value) > 0
