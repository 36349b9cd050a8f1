"""Giving, reading and removing names, treating both carriers of names alike."""

from __future__ import annotations

import functools
from types import EllipsisType
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from .._torch_private import subclasses_disabled
from . import native
from .arrays import from_array, is_data_array, unmasked
from .base import as_named, is_adoptable, operand_names
from .containers import map_leaves
from .named_tensor import NamedTensor
from .names import Name, Names, blank, settled, validated, visible, with_ellipsis_filled
from .parts import can_be_named, is_foreign, metadata_of, plain_data
from .subclasses import as_class, named_class


def named(data: Tensor | npt.ArrayLike, *names: Name | EllipsisType | Names) -> NamedTensor:
    """Return a tensor or array as a :class:`NamedTensor` that shares its memory.

    Another library's subclass, such as torchvision's ``Mask``, keeps its type and its metadata too.

    Give one name for each dimension, or ``None`` to leave one unnamed. ``...`` stands for the
    dimensions that are not listed, and one tuple, such as ``y.names``, for its items. Data that
    has names already, such as an ``xarray.DataArray``, keeps them if none are given. An array is
    copied only if torch cannot describe its layout: a flipped one, or one in a foreign byte order.
    """
    is_usual = not is_dynamo_compiling() and type(data) is Tensor and not data.__dict__
    if is_usual and not (native.AVAILABLE and native.has_names(data)):  # type: ignore[arg-type]
        # Datasets do this for each field of each sample, and `[...]` is the cheapest alias.
        try:
            shared, view = _for_plain(names, data.ndim), data[...]  # type: ignore[union-attr, index, call-overload]
        except (TypeError, RuntimeError, IndexError):  # Sparse data, or names to look into.
            view = None
        if type(view) is Tensor:
            view.__class__, view._names = NamedTensor, shared  # type: ignore[attr-defined]
            return view  # type: ignore[return-value]
    tensor, current = _tensor_and_names(data)
    cls = tensor._own_class() if isinstance(tensor, NamedTensor) else NamedTensor
    is_eager = not (is_dynamo_compiling() or is_exporting())
    cls = named_class(type(tensor)) if is_eager and is_foreign(tensor) else cls
    with subclasses_disabled():
        source = native.stripped(tensor) if is_eager and native.has_names(tensor) else tensor
        result = as_named(cls, source, _chosen(names, current, tensor.ndim))
    if is_eager and vars(tensor):
        vars(result).update(metadata_of(tensor).of_a_result().attributes or {})
    return result


def _tensor_and_names(data: Any) -> tuple[Tensor, Names | None]:
    if isinstance(data, Tensor):
        if not is_dynamo_compiling() and not (can_be_named(data) or is_adoptable(data)):
            raise TypeError(
                f"cannot name a {type(data).__name__}, which only wraps other tensors. Convert it "
                "to an ordinary tensor first."
            )
        names = own_names(data)
        return data, names if isinstance(data, NamedTensor) or any(names) else None
    if is_data_array(data):
        return from_array(data.values), validated(data.dims, data.ndim, known=data.dims)
    if not isinstance(data, (np.ndarray, np.generic)):
        raise TypeError(
            f"named() takes a tensor or an array, not {type(data).__name__}. "
            "Convert it with torch.as_tensor() first."
        )
    return from_array(np.asarray(unmasked(data))), None


def _chosen(names: tuple[Any, ...], current: Names | None, ndim: int) -> Names:
    if len(names) == 1 and isinstance(names[0], tuple):  # Taken from other data, and so known.
        if Ellipsis not in names[0]:
            return validated(names[0], ndim, known=names[0])
        names = names[0]
    if not names and current is not None:
        return current
    current = blank(ndim) if current is None else current
    return settled(with_ellipsis_filled(names, current), current, ndim)


@functools.lru_cache(maxsize=1024)
def _for_plain(names: tuple[Any, ...], ndim: int) -> Names:
    """Datasets name every sample alike. One shared tuple is checked once, and compares faster."""
    return _chosen(names, None, ndim)


def own_names(tensor: Tensor) -> Names:
    """The weak names keep their marks."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"only a tensor has names, and this is a {type(tensor).__name__}.")
    with subclasses_disabled():
        if not is_dynamo_compiling() and native.has_names(tensor):
            return native.names(tensor)
        return operand_names(tensor)


def names_of(tensor: Tensor) -> Names:
    """Return the names of any tensor: all ``None`` for a plain one."""
    return visible(own_names(tensor))


def unnamed(batch: Any) -> Any:
    """Return a tensor or nested batch without names. Its tensors share their memory."""
    if isinstance(batch, Tensor):
        return _unnamed_leaf(batch)
    return map_leaves(_unnamed_leaf, batch)


def _unnamed_leaf(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if isinstance(value, NamedTensor) and not is_dynamo_compiling() and value._library:
        return as_class(value, value._library)
    data = plain_data(value)
    if not (is_dynamo_compiling() or is_exporting()) and data is not value:
        vars(data).update(metadata_of(value).of_a_result().attributes or {})
    return data
