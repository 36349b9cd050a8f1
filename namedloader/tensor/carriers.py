"""Moves names and attributes on and off tensors, treating both carriers of names alike."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import PARAMETER_FLAG, subclasses_disabled
from . import native
from .arrays import from_array, is_data_array
from .base import NAMES_ATTRIBUTE, operand_names
from .containers import map_leaves
from .dispatch import adopt, alias, as_named
from .named_tensor import NamedTensor
from .names import Name, Names, validated

# What holds a tensor's names: NamedTensor or a subclass, NATIVE, or None for a plain tensor.
Carrier = Any
NATIVE = "native"

# Types with no behaviour or metadata of their own.
PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}


class Parts(NamedTuple):
    data: Tensor
    carrier: Carrier
    names: Names
    attributes: dict[str, Any]


def is_foreign(tensor: Tensor) -> bool:
    """Whether `tensor` is of another library's subclass."""
    return type(tensor) not in PLAIN_TYPES and not isinstance(tensor, NamedTensor)


def carrier_of(tensor: Tensor) -> Carrier:
    if isinstance(tensor, NamedTensor):
        return type(tensor)
    return NATIVE if native.has_names(tensor) else None


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    attributes = dict(vars(tensor))
    if isinstance(tensor, NamedTensor):
        attributes.pop(NAMES_ATTRIBUTE, None)
        attributes.pop(PARAMETER_FLAG, None)
    return attributes


def plain_data(tensor: Tensor) -> Tensor:
    """`tensor` without names, over the same memory and in the same autograd graph."""
    if isinstance(tensor, NamedTensor):
        with subclasses_disabled():
            data: Tensor = alias(tensor)
        return data
    if not is_dynamo_compiling() and native.has_names(tensor):
        return native.stripped(tensor)
    return tensor


def taken_apart(tensor: Tensor) -> Parts:
    return Parts(plain_data(tensor), carrier_of(tensor), names_of(tensor), attributes_of(tensor))


def attach_names(fresh: Tensor, carrier: Carrier, names: Names) -> Tensor:
    """Name a plain tensor that nobody else holds, in place."""
    if carrier is None:
        return fresh
    if carrier == NATIVE:
        if native.AVAILABLE:
            native.attach(fresh, names)
            return fresh
        carrier = NamedTensor
    result: Tensor = adopt(carrier, fresh, names)
    return result


def transformed(tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `copy` to the unnamed data, and restore names, attributes and type."""
    data, carrier, names, attributes = taken_apart(tensor)
    result = copy(data)
    if result is data:
        return tensor
    if is_foreign(tensor) and type(result) is Tensor:
        result = result.as_subclass(type(tensor))
    result = attach_names(result, carrier, names)
    for key, value in attributes.items():
        # A subclass may have made its own, as one that moves metadata to the device would.
        vars(result).setdefault(key, value)
    return result


def named(data: Any, *names: Name) -> NamedTensor:
    """Return a tensor or array as a :class:`NamedTensor` that shares its memory.

    Give one name for each dimension, or ``None`` to leave one unnamed. Data that has names already,
    such as an ``xarray.DataArray``, keeps them if none are given. An array is copied only if torch
    cannot describe its layout: a flipped one, or one in a foreign byte order.
    """
    if not isinstance(data, Tensor):
        if is_data_array(data):
            data, names = data.values, names or tuple(data.dims)
        if not isinstance(data, (np.ndarray, np.generic)):
            raise TypeError(
                f"named() takes a tensor or an array, not {type(data).__name__}. "
                "Convert it with torch.as_tensor() first."
            )
        data = from_array(np.asarray(data))
    elif not is_dynamo_compiling() and is_foreign(data):
        raise TypeError(
            f"cannot name a {type(data).__name__}: its own metadata would be lost. "
            "Convert it with .as_subclass(torch.Tensor) first if you do not need that."
        )
    cls = data._own_class() if isinstance(data, NamedTensor) else NamedTensor
    is_eager = not is_dynamo_compiling()
    with subclasses_disabled():
        if is_eager and not names and carrier_of(data) is not None:
            names = names_of(data)
        source = native.stripped(data) if is_eager and native.has_names(data) else data
        result: NamedTensor = as_named(
            cls, source, _interned(names, data.ndim) if is_eager else validated(names, data.ndim)
        )
    if is_eager and vars(data):
        vars(result).update(attributes_of(data))
    return result


def _interned(names: Names, ndim: int) -> Names:
    """Datasets name every sample alike. One shared tuple is checked once, and compares faster."""
    try:
        return _validated_once(names, ndim)
    except TypeError:  # Unhashable.
        return validated(names, ndim)


_validated_once = functools.lru_cache(maxsize=1024)(validated)


def names_of(tensor: Tensor) -> Names:
    """Return the names of any tensor: all ``None`` for a plain one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"names_of() takes a tensor, not {type(tensor).__name__}.")
    with subclasses_disabled():
        if not is_dynamo_compiling() and native.has_names(tensor):
            return native.names(tensor)
        return operand_names(tensor)


def unnamed(batch: Any) -> Any:
    """Return a tensor or nested batch with plain tensors that share its memory."""
    if isinstance(batch, Tensor):
        return _unnamed_leaf(batch)
    return map_leaves(_unnamed_leaf, batch)


def _unnamed_leaf(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    data = plain_data(value)
    if not is_dynamo_compiling() and data is not value:
        vars(data).update(attributes_of(value))
    return data
