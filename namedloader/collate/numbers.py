"""Python's and NumPy's numbers, and lists of them, as arrays."""

from __future__ import annotations

import functools
import numbers
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tensor.arrays import ADDRESS_SPACE, TORCH_DTYPES, Array
from ..tensor.containers import Path
from .column import Rows
from .context import CollateContext, CollateError, mixed_types

_NUMBERS = (int, float, np.number, np.bool_)
# As in stock, Python floats become float64. `struct` packs them several times as fast as torch.
_PACKED = {int: ("q", torch.int64), float: ("d", torch.float64)}
_LIST_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32, "c": np.complex64}


class NoneAmongIntegers(CollateError, TypeError):
    """Stock raises TypeError for a None elsewhere, but RuntimeError among integers."""


def stacked_numbers(
    values: Sequence[Any], stock: Callable[[Any], Tensor], path: Path, context: CollateContext
) -> Tensor:
    """What `stock` gives, and also a tensor of the NumPy scalars that it refuses."""
    first = values[0]
    if type(first) in _PACKED and context.has_real_memory:
        code, dtype = _PACKED[type(first)]
        batch = context.empty((len(values),), dtype)
        try:
            struct.pack_into(f"{len(values)}{code}", ADDRESS_SPACE, batch.data_ptr(), *values)
        except (struct.error, TypeError):  # Mixed, or too large.
            pass
        else:
            return batch
    if isinstance(first, np.generic) and first.dtype in TORCH_DTYPES and is_one_type(values):
        return context.tensor_of(np.array(values))
    if masked := [at for at, value in enumerate(values) if value is np.ma.masked]:
        if not isinstance(first, (float, np.floating)):
            text = (
                f"{context.sample(masked[0])} is masked, and an integer has no NaN. Return floats."
            )
            raise context.error(path, text, masked[0])
        values = [type(first)("nan") if value is np.ma.masked else value for value in values]
    try:
        return stock(values)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        if all(isinstance(value, _NUMBERS) for value in values):
            array = np.array(values)
            if array.dtype in TORCH_DTYPES and array.tolist() == [_item(v) for v in values]:
                is_numpy = any(isinstance(value, np.generic) for value in values)
                if is_numpy:
                    return context.tensor_of(array)
        raise _explained(error, values, stock, path, context) from None


def _item(number: Any) -> object:
    return number.item() if isinstance(number, np.generic) else number


def is_one_type(values: Sequence[object]) -> bool:
    return len(set(map(type, values))) <= 1


def alone(number: Any) -> Tensor:
    """The tensor of one number, before it is promoted with those of other samples."""
    if isinstance(number, np.generic):
        return torch.from_numpy(np.array(number))
    return torch.as_tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def _explained(
    error: Exception,
    values: Sequence[Any],
    stock: Callable[[Any], Tensor],
    path: Path,
    context: CollateContext,
) -> Exception:
    kind = CollateError if type(error) is RuntimeError else type(error)
    for i, value in enumerate(values):
        if not isinstance(value, (numbers.Number, np.bool_)):
            is_among_integers = value is None and kind is CollateError
            return mixed_types(
                path, context, values, i, NoneAmongIntegers if is_among_integers else kind
            )
        try:
            stock([values[0], value])
        except type(error):
            text = f"no tensor can hold the {value!r} of {context.sample(i)} ({error})."
            return context.error(path, f"{text} Return it as a float or a str.", i, kind)
    return context.error(path, str(error), None, kind)


def list_rank(value: object) -> int | None:
    """How deep the numbers lie in a list, by its first items. None if it holds something else."""
    rank = 0
    while type(value) is list or type(value) is tuple:
        if not value:
            return rank + 1
        if type(value[0]) in (list, tuple) and type(value[-1]) not in (list, tuple):
            return None
        if isinstance(value[0], _NUMBERS) and not isinstance(value[-1], (*_NUMBERS, type(None))):
            return None
        rank, value = rank + 1, value[0]
    return rank if rank and isinstance(value, _NUMBERS) else None


def array_of_list(value: Sequence[object]) -> Array:
    """As int64, float32 or bool. A ValueError says what no such array can hold."""
    if value and type(value[0]) is int:
        try:
            return np.frombuffer(bytearray(struct.pack(f"{len(value)}q", *value)), np.int64)
        except (struct.error, TypeError):
            if {int, bool}.issuperset(map(type, value)):
                raise ValueError("the list holds an integer beyond int64.") from None
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError("the lists within the list differ in length.") from None
    dtype = _LIST_DTYPES.get(array.dtype.kind)
    if dtype is None:
        raise ValueError("the list holds something other than numbers that a tensor can hold.")
    with np.errstate(over="ignore"):
        result: Array = array.astype(dtype)
    is_kept = result == array if dtype is np.int64 else np.isinf(result) == np.isinf(array)
    if not is_kept.all():
        raise ValueError(f"the list holds a number beyond {result.dtype}.")
    return result


def rows_of_lists(lists: Sequence[Any], needs_one_type: bool) -> Rows | None:
    """None if they cannot be converted as one, and so must be looked at one by one."""
    if not {list, tuple}.issuperset(map(type, lists)):
        return None
    items: list[object] = functools.reduce(operator.iconcat, lists, [])
    if not items or (needs_one_type and not (is_one_type(items) and list_rank(items) == 1)):
        return None
    try:
        return Rows(array_of_list(items), list(map(len, lists)))
    except ValueError:
        return None
