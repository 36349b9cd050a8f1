"""Reads a whole batch at once from a dataset that is only a table, with no step for each row."""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from .._torch_private import is_intercepted, subclasses_disabled
from ..collate.context import CollateContext
from ..collate.table import Stacked, Table
from ..errors import recurs
from ..tensor.arrays import TORCH_DTYPES, Array
from ..tensor.base import is_dense
from ..tensor.named_tensor import NamedTensor
from ..tensor.parts import TensorMetadata, metadata_of, with_metadata

# Takes indices. None means that the rows must be read one by one, which also finds a bad index.
Gather = Callable[[Sequence[Any], CollateContext], Sequence[object] | None]


def gatherer(dataset: object) -> Gather | None:
    """Only for the exact types: a subclass may have its own idea of a row."""
    if type(dataset) is TensorDataset:
        return functools.partial(_from_tensor_dataset, dataset)
    if type(dataset) in (Tensor, NamedTensor, np.ndarray, np.memmap):
        return functools.partial(_from_bare, dataset)
    if type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None):
        return functools.partial(_from_hugging_face, dataset)
    return None


def _from_tensor_dataset(
    dataset: TensorDataset, keys: Sequence[Any], context: CollateContext
) -> Table | None:
    tables = dataset.tensors
    rows = _rows(keys, tables)
    return None if rows is None else Table([_taken(table, rows, context) for table in tables])


def _from_bare(table: Any, keys: Sequence[Any], context: CollateContext) -> Stacked | None:
    rows = _rows(keys, [table])
    return None if rows is None else _taken(table, rows, context)


def _rows(keys: Sequence[Any], tables: Sequence[object]) -> Array | None:
    with subclasses_disabled():
        lengths = list(map(_gatherable_rows, tables))
    # A bool indexes a tensor as a mask, and a tensor of one element keeps its dimension.
    if not lengths or is_intercepted() or not {int, np.int64}.issuperset(map(type, keys)):
        return None
    try:
        rows = np.frombuffer(bytearray(struct.pack(f"{len(keys)}q", *keys)), np.int64)
    except struct.error:
        return None
    # Seen as unsigned, a negative index is too large as well.
    return rows if rows.view(np.uint64).max() < min(lengths) else None


def _gatherable_rows(table: Any) -> int:
    """Zero unless gathering gives just what stacking its rows would."""
    if type(table) in (np.ndarray, np.memmap):
        is_plain = table.dtype in TORCH_DTYPES and (table.ndim < 4 or table.flags.c_contiguous)
    elif type(table) in (Tensor, NamedTensor):
        is_plain = (
            table.is_cpu
            and is_dense(table)
            and not (table.requires_grad or table.is_quantized)
            and (table.dtype.is_signed or table.dtype in (torch.uint8, torch.bool))
            and (table.ndim < 4 or table.is_contiguous())  # Else the stack may be channels_last.
            and (type(table) is NamedTensor or metadata_of(table).names is None)
        )
    else:
        return 0
    return int(table.shape[0]) if is_plain and table.ndim else 0


def _taken(table: Tensor | Array, rows: Array, context: CollateContext) -> Stacked:
    if isinstance(table, np.ndarray):
        out, array = context.empty_array((len(rows), *table.shape[1:]), table.dtype)
        if table.flags.c_contiguous:
            np.take(table, rows, 0, array, mode="clip")  # Any other mode fills a buffer first.
        else:  # take() would first copy the whole table.
            array[...] = table[rows]
        return Stacked(out, array)
    with subclasses_disabled():
        out = context.empty((len(rows), *table.shape[1:]), table.dtype)
        torch.index_select(table, 0, torch.from_numpy(rows), out=out)
    cls, names, _ = metadata_of(table)
    if names is None:
        return Stacked(out)
    return Stacked(with_metadata(out, TensorMetadata(cls, (None, *names[1:]))))


def _from_hugging_face(dataset: Any, keys: Sequence[Any], context: CollateContext) -> Table | None:
    """Its `__getitems__` reads columns and turns them into rows, which we would turn back."""
    # A transform may draw random numbers, and must not run twice if it fails.
    if dataset.format["type"] not in (None, "numpy", "torch"):
        return None
    try:
        columns = dataset[keys]
    except Exception:
        if not recurs(lambda: dataset[keys]):
            raise
        return None
    return Table([_as_column(column, context) for column in columns.values()], list(columns))


def _as_column(column: Any, context: CollateContext) -> Sequence[object]:
    with subclasses_disabled():
        count = _gatherable_rows(column)
    return _taken(column, np.arange(count), context) if count else list(column)
