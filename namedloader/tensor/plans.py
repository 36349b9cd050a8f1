"""The one cache of plans, for methods and functions alike. It wraps `dispatch.plan`, and its key
holds all that a rule can see, so the two cannot disagree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch_private import subclasses_disabled
from . import native
from .base import HasNames
from .dispatch import Args, Kwargs, Plan, named_result, plan, run, tensors_in
from .merging import names_behind
from .names import firm, picks_one, without_repeats
from .rules import Operation
from .strictness import STATE

_MOST_PLANS = 8192
# By value. Python takes 1, 1.0 and True for one key, so the others go by type or as a pair.
_EXACT = frozenset(
    {str, type(None), type(Ellipsis), torch.dtype, torch.memory_format, torch.device}
)
_PLAIN = frozenset({Tensor, torch.nn.Parameter})

# For a key whose plan depends on which dimensions have size one.
_BY_SIZES = Plan(None, None, None)
_plans: dict[object, Plan] = {}


class _Unusual(Exception):
    """An argument that no key can stand for."""


def call(
    cls: type[HasNames], operation: Operation, func: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Returns UNUSUAL, having done nothing, if the call needs `dispatch`."""
    with subclasses_disabled():
        key: list[object] = [operation, STATE.mode]
        try:
            for value in args:
                kind = type(value)
                if kind is cls and value._names and not operation.reads_sizes:
                    key.append(value._names)
                elif kind is str or (kind is int and operation.reads_numbers):
                    key.append(value)
                else:
                    key.append(_signature(cls, operation, value, len(key) == 2))
            if kwargs:
                key += [(k, _signature(cls, operation, v, False)) for k, v in kwargs.items()]
        except _Unusual:
            return UNUSUAL
        found = _plans.get(tuple(key))
        if found is None or found is _BY_SIZES:
            found = _planned(tuple(key), operation, args, kwargs)
        dims, _, names = found
        if names is None:
            return run(cls, operation, func, args, kwargs, found)
        if dims is not None:
            args, kwargs = dims.applied(args, kwargs)
        result = func(*args, **kwargs) if kwargs else func(*args)
        is_fresh = type(result) is Tensor and result.ndim == len(names)
        for value in args or kwargs.values():  # With nothing to do, it may return an argument.
            if result is value:
                is_fresh = False
        if not is_fresh:
            return named_result(cls, result, names, tensors_in(args, kwargs))
    result.__class__ = cls
    result._names = names
    return result


UNUSUAL = object()


def _signature(cls: type[HasNames], operation: Operation, value: Any, is_first: bool) -> object:
    kind = type(value)
    if kind is int or kind is bool:
        return (kind, value) if operation.reads_numbers else kind
    if kind is slice:
        return slice, picks_one(value)
    if kind is float or kind is complex:
        return kind
    if kind in _EXACT:
        return value
    if kind is torch.Size and operation.reads_sizes and not is_compiling():
        return kind, value, names_behind(value)
    if kind is tuple or kind is list or kind is torch.Size:
        if operation.is_subscript and kind is not tuple:
            raise _Unusual
        return kind, *[_signature(cls, operation, item, is_first) for item in value]
    if kind is not cls and (kind not in _PLAIN or (native.AVAILABLE and native.has_names(value))):
        raise _Unusual
    # As a subscript or a dimension, a tensor counts by its dtype or its value.
    if not is_first and (operation.is_subscript or (operation.reads_numbers and not value.ndim)):
        raise _Unusual
    names = value._names if kind is cls else None
    if not operation.reads_sizes:
        return Tensor, names, value.ndim
    if value.is_nested:
        raise _Unusual
    return Tensor, names, value.shape, value.dtype


def _planned(key: tuple[object, ...], operation: Operation, args: Args, kwargs: Kwargs) -> Plan:
    tensors = tensors_in(args, kwargs)
    if key not in _plans:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        if operation.reads_sizes or not _depends_on_ones(tensors):
            found = _plans[key] = plan(operation, args, kwargs)
            return found
        _plans[key] = _BY_SIZES
    key += tuple([tuple([size == 1 for size in t.shape]) if 1 in t.shape else () for t in tensors])
    return _plans.get(key) or _plans.setdefault(key, plan(operation, args, kwargs))


def _depends_on_ones(tensors: list[Tensor]) -> bool:
    """In broadcasting, a name that gives way does so if its dimension is stretched. And a name may
    stand in two places, if one of them is."""
    all_names = [t._names or () for t in tensors if isinstance(t, HasNames)]
    places = {(name, len(own) - i) for own in all_names for i, name in enumerate(own) if name}
    names = tuple(name for name, _ in places)
    is_shared = len(tensors) > 1 and not any(tensor.is_nested for tensor in tensors)
    return is_shared and (firm(names) != names or without_repeats(names) != names)
