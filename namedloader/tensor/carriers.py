"""Giving, reading and removing names, treating both carriers of names alike."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import subclasses_disabled
from . import native
from .arrays import from_array, is_data_array
from .base import as_named, operand_names
from .containers import map_leaves
from .named_tensor import NamedTensor
from .names import Name, Names, validated
from .parts import loses_metadata_if_named, outfit_of, plain_data


def named(data: Any, *names: Name) -> NamedTensor:
    """Return a tensor or array as a :class:`NamedTensor` that shares its memory.

    Give one name for each dimension, or ``None`` to leave one unnamed. Data that has names already,
    such as an ``xarray.DataArray``, keeps them if none are given. An array is copied only if torch
    cannot describe its layout: a flipped one, or one in a foreign byte order.
    """
    is_usual = not is_dynamo_compiling() and type(data) is Tensor and not data.__dict__
    if is_usual and not (native.AVAILABLE and native.has_names(data)):
        # Datasets do this for each field of each sample, and `[...]` is the cheapest alias.
        try:
            shared, view = _validated_once(names, data.ndim), data[...]
        except (TypeError, RuntimeError, IndexError):  # Sparse data, or names to look into.
            view = None
        if type(view) is Tensor:
            view.__class__, view._names = NamedTensor, shared  # type: ignore[attr-defined]
            return view  # type: ignore[return-value]
    known: Names = ()
    if not isinstance(data, Tensor):
        if is_data_array(data):
            data, names, known = data.values, names or tuple(data.dims), tuple(data.dims)
        if not isinstance(data, (np.ndarray, np.generic)):
            raise TypeError(
                f"named() takes a tensor or an array, not {type(data).__name__}. "
                "Convert it with torch.as_tensor() first."
            )
        data = from_array(np.asarray(data))
    elif not is_dynamo_compiling() and loses_metadata_if_named(data):
        raise TypeError(
            f"cannot name a {type(data).__name__}: its own metadata would be lost. "
            "Convert it with .as_subclass(torch.Tensor) first if you do not need that."
        )
    cls = data._own_class() if isinstance(data, NamedTensor) else NamedTensor
    is_eager = not is_dynamo_compiling()
    with subclasses_disabled():
        if is_eager and not names and outfit_of(data).names is not None:
            names = known = names_of(data)
        source = native.stripped(data) if is_eager and native.has_names(data) else data
        result: NamedTensor = as_named(
            cls,
            source,
            _interned(names, data.ndim, known) if is_eager else validated(names, data.ndim),
        )
    if is_eager and vars(data):
        vars(result).update(outfit_of(data).of_a_result().attributes or {})
    return result


def _interned(names: Names, ndim: int, known: Names) -> Names:
    """Datasets name every sample alike. One shared tuple is checked once, and compares faster."""
    try:
        return _validated_once(names, ndim, known)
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
        vars(data).update(outfit_of(value).of_a_result().attributes or {})
    return data
