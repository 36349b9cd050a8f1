"""A digest of the tables from which a dataset makes its samples, such as its paths and its labels.

A *table* is a list, a dict, an array or a data frame with one row for each sample. One corrected
label would escape a comparison of a few samples, but it changes this digest. Only plain values
count, since looking into any other object might read its file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sized
from pathlib import PurePath

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from ..foreign.wrappers import members_of
from ..tensor.containers import attributes_of
from .records import Records
from .shared_list import SharedList

# An array with more values for each sample holds the data itself, and may be far too large to read.
_MOST_VALUES_IN_A_ROW = 64
_ROWS_AT_ONCE = 4096


def digest_of_tables(dataset: object) -> str:
    total = hashlib.sha256()
    encoder = json.JSONEncoder(skipkeys=True, default=_plain)
    for rows in map(iter, _tables_in(dataset, set())):
        # A row may hold itself, and a sparse tensor gives no rows.
        with contextlib.suppress(ValueError, RuntimeError):
            while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                total.update(encoder.encode(some).encode())
    return total.hexdigest()


def _tables_in(dataset: object, seen: set[int]) -> Iterator[Iterable[object]]:
    """Yield the rows of each table of the dataset, and of the datasets that it holds."""
    if (
        id(dataset) in seen
        or isinstance(dataset, IterableDataset)
        or not isinstance(dataset, Sized)
    ):
        return
    seen.add(id(dataset))
    if isinstance(dataset, Records):
        yield dataset._file_versions()
        return
    held = list(attributes_of(dataset).values())
    for value in (dataset, *held):
        if (rows := _rows_of(value)) is not None and len(value) == len(dataset):  # type: ignore[arg-type]
            yield rows
    inner = [member for _, member in members_of(dataset)]
    for each in inner + [value for value in held if isinstance(value, Dataset)]:
        yield from _tables_in(each, seen)


def _rows_of(value: object) -> Iterable[object] | None:
    """Return None if the value is no kind of table."""
    if type(value) in (list, tuple, range, SharedList):
        return value  # type: ignore[return-value]
    if type(value) is dict:
        return value.items()
    if isinstance(value, (np.ndarray, torch.Tensor)):
        if not value.ndim or math.prod(value.shape[1:]) > _MOST_VALUES_IN_A_ROW:
            return None
        starts = range(0, len(value), _ROWS_AT_ONCE)
        return itertools.chain.from_iterable(value[at:][:_ROWS_AT_ONCE].tolist() for at in starts)
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series)):
        return pandas.DataFrame(value).itertuples(name=None)  # type: ignore[no-any-return]
    return None


def _plain(value: object) -> object:
    """Turn a value that JSON does not know into one that it does, or else into None."""
    if isinstance(value, (PurePath, np.generic)):
        return str(value)
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.tolist() if math.prod(value.shape) <= _MOST_VALUES_IN_A_ROW else None
    return attributes_of(value) if dataclasses.is_dataclass(value) else None
