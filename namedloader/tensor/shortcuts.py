"""Eager shortcuts through `__torch_function__`, which remember what a rule said before."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from . import native
from .base import HasNames
from .dispatch import Args, Kwargs, dispatch, infer, mentions_name, named_result
from .names import without_repeats
from .rules import OPERATIONS
from .rules.pointwise import broadcast
from .rules.table import same

GET_ITEM: Any = Tensor.__getitem__

_MOST_PLANS = 4096
_BASIC_SUBSCRIPTS = frozenset({int, slice, type(None), type(Ellipsis)})
_CONSTANTS = frozenset({int, bool, str, type(None), torch.dtype})
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_ELEMENTWISE = frozenset(
    func
    for func, known in OPERATIONS.items()
    if known.rule is same or (known.rule is broadcast and not known.in_place)
)
_plans: dict[Any, Any] = {}


def call(cls: type[HasNames], func: Any, types: Any, args: Args, kwargs: Kwargs | None) -> Any:
    result: Any
    if not kwargs and func in _ELEMENTWISE and 0 < len(args) < 3:
        first, last = args[0], args[-1]
        if type(first) is cls is type(last) and first._names == last._names:
            with subclasses_disabled():
                result = func(*args)
            if type(result) is Tensor:
                result.__class__ = cls
                result._names = first._names  # type: ignore[attr-defined]
                return result
            return named_result(cls, result, first._names, list(args))
    kwargs = kwargs or {}
    inputs: list[Tensor] = []
    try:
        key = (func, _signature(cls, (*args, *kwargs.values()), inputs), *kwargs)
        names = _plans[key]
    except KeyError:
        names = _plan(func, args, kwargs)
        _remember(key, names)
    except TypeError:
        names = None
    if names is None:
        return dispatch(cls, func, types, args, kwargs)
    with subclasses_disabled():
        result = func(*args, **kwargs)
        is_fresh = type(result) is Tensor and id(result) not in map(id, inputs)
        if not is_fresh or result.ndim != len(names):
            return named_result(cls, result, names, inputs)
    result.__class__ = cls
    result._names = names
    return result


def subscripted(cls: type[HasNames], types: Any, args: Args) -> Any:
    tensor, index = args
    if type(tensor) is not cls:
        return dispatch(cls, GET_ITEM, types, args, {})
    kind = type(index)
    key = (tensor._names, *map(type, index)) if kind is tuple else (tensor._names, kind)
    names = _plans.get(key)
    if names is None:
        result = dispatch(cls, GET_ITEM, types, args, {})
        if key[0] is not None and _BASIC_SUBSCRIPTS.issuperset(key[1:]):
            _remember(key, result._names)
        return result
    with subclasses_disabled():
        result = GET_ITEM(tensor, index)
    result.__class__ = cls
    result._names = names
    return result


def _remember(key: Any, names: Any) -> None:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = names


def _signature(cls: type[HasNames], values: Any, inputs: list[Tensor]) -> tuple[Any, ...]:
    """All that a rule may depend on. Raises TypeError for anything that needs `dispatch`."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is cls and value._names:
            parts.append((cls, value._names))
            inputs.append(value)
        elif kind in _CONSTANTS:
            parts.append(value)
        elif kind is float:
            parts.append(float)
        elif kind is list or kind is tuple:
            parts.append(_signature(cls, value, inputs))
        elif kind in _PLAIN and value.ndim and not native.has_names(value):
            parts.append((Tensor, value.ndim))  # One with no dimension may be read as a number.
            inputs.append(value)
        else:
            raise TypeError
    return tuple(parts)


def _plan(func: Any, args: Args, kwargs: Kwargs) -> Any:
    operation = OPERATIONS.get(func)
    if operation is None or operation.in_place or operation.reads_sizes:
        return None
    if kwargs.get("out") is not None:
        return None
    if operation.dim_keywords and any(map(mentions_name, (*args, *kwargs.values()))):
        return None
    with subclasses_disabled():
        names = infer(operation, args, kwargs)
    # Whether a repeated name is an error depends on sizes.
    is_final = type(names) is tuple and Ellipsis not in names and names == without_repeats(names)
    return names if is_final else None
