"""A running digest of what a source has given, against which its replay is verified.

Digests are stored, so a change here needs a new version of the state.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._torch_private import is_intercepted, subclasses_disabled
from ..tensor.arrays import ADDRESS_SPACE
from ..tensor.base import is_dense
from ..tensor.containers import attributes_of
from ..tensor.named_tensor import NamedTensor

# Digests are taken as the loop waits, so only a part of each large value is read.
_MOST_BYTES = 1024
_MOST_PARTS = 8
_DEEPEST = 3
# A sparse digest covers so many batches at first, and then one batch in so many.
SPARSE_PERIOD = 32


class Digest(NamedTuple):
    crc: int | None = 0  # None in a state of version 1, which has no digest.
    items: int = 0
    failures: int = 0
    is_sparse: bool = (
        False  # In a state of version 2, which covers only some of a stream's batches.
    )


def crc_of_items(items: Sequence[object], crc: int, *, every: bool) -> int:
    """Integers are all read. Of other items, `every` one is, or else the first and the last."""
    if not items:
        return crc
    if every or type(items[0]) is int:
        try:
            return zlib.crc32(struct.pack(f"<{len(items)}q", *items), crc)
        except (struct.error, TypeError):
            pass
    for item in items if every or len(items) < 3 else (items[0], items[-1]):
        crc = _crc_of(item, crc, _DEEPEST)
    return crc


def _crc_of(value: object, crc: int, depth: int) -> int:
    """What may differ between two processes, such as the text of an object, is left out."""
    data = _bytes_of(value)
    if data is not None:
        start = max(len(data) - _MOST_BYTES, 0) // 2
        return zlib.crc32(data[start : start + _MOST_BYTES], crc + len(data))
    for part in itertools.islice(_parts(value), _MOST_PARTS if depth else 0):
        crc = _crc_of(part, crc, depth - 1)
    return crc


def _bytes_of(value: object) -> bytes | memoryview | None:
    if type(value) is Tensor or type(value) is NamedTensor:
        with subclasses_disabled():
            if is_intercepted() or not (value.is_cpu and is_dense(value) and value.is_contiguous()):
                return b""
            start = value.data_ptr()
            return ADDRESS_SPACE[start : start + value.nbytes]
    if type(value) is int:
        return b"%x" % value
    if type(value) is float:
        return struct.pack("<d", value)
    if type(value) is str:
        return value[:_MOST_BYTES].encode(errors="replace")
    if type(value) is bytes:
        return value
    if issubclass(type(value), (np.ndarray, np.generic)):
        array = np.asarray(value)
        start = max(array.size - _MOST_BYTES // 8, 0) // 2
        is_plain = array.dtype.kind in "biufSU"
        return array.flat[start : start + _MOST_BYTES // 8].tobytes() if is_plain else b""
    return None


def _parts(value: object) -> Iterable[object]:
    cls = type(value)
    if issubclass(cls, dict):
        return dict.values(value)  # type: ignore[arg-type]
    if cls is list or issubclass(cls, tuple):
        middle = len(value) // 2 if len(value) > _MOST_PARTS else 0  # type: ignore[arg-type]
        return [*value[middle : middle + _MOST_PARTS - 1], *value[-1:]]  # type: ignore[index]
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, collections.UserDict)
    return attributes_of(value).values() if is_record else ()
