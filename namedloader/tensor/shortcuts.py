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
from .rules.indexing import subscript
from .rules.pointwise import broadcast
from .rules.table import same

_MOST_PLANS = 4096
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
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        names = _plans[key] = _plan(func, args, kwargs)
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
    if operation.rule is subscript or kwargs.get("out") is not None:
        return None
    if operation.dim_keywords and any(map(mentions_name, (*args, *kwargs.values()))):
        return None
    with subclasses_disabled():
        names = infer(operation, args, kwargs)
    # Whether a repeated name is an error depends on sizes.
    is_final = type(names) is tuple and Ellipsis not in names and names == without_repeats(names)
    return names if is_final else None
