"""Groups the tensors of a batch into the stretches of memory that must be sent.

Tensors that overlap in one storage share a segment, and so a storage on arrival. As with stock,
separate storages over one array arrive as separate copies. Only the stretch that the tensors span
is sent, whatever the size of their storage.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tensor.names import Names
from ..tensor.parts import TensorMetadata

# Views that leave gaps keep their strides unless the gaps are both large and most of the span.
_SPARSEST = 4
_TOLERATED_GAP_BYTES = 1 << 16
_MOST_COMPARED = 32


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """All that the receiver needs to make a tensor of its bytes. Equal ones are one object."""

    metadata: TensorMetadata  # With no attributes, which are pickled.
    requires_grad: bool
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if they are those of a new tensor.
    span: int  # The bytes from its first element to the end of its last.


@functools.lru_cache(maxsize=4096)
def form_of(
    cls: type[Tensor],
    names: Names | None,
    requires_grad: bool,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Form:
    # Torch reads a memory format from the strides of dimensions of size one, too.
    is_usual = strides == tuple([math.prod(shape[i + 1 :]) for i in range(len(shape))])
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = 0 if 0 in shape else (last + 1) * dtype.itemsize
    kept = None if is_usual and span else strides
    return Form(TensorMetadata(cls, names), requires_grad, dtype, tuple(shape), kept, span)


class Piece(NamedTuple):
    storage: int  # Its id. Torch keeps the Python object for as long as a tensor uses the storage.
    start: int
    number: int
    form: Form
    owner: object  # What keeps the memory alive.


class View(NamedTuple):
    number: int
    form: Form
    offset: int  # In elements, from the start of its segment.


class Segment(NamedTuple):
    nbytes: int
    views: tuple[View, ...]


def grouped(pieces: list[Piece]) -> list[list[Piece]]:
    """The pieces of each segment. One that was mostly gaps is replaced by a compact copy."""
    groups: list[list[Piece]] = []
    storage = end = 0
    for piece in sorted(pieces):
        if not piece.form.span:
            groups.insert(0, [piece])
        elif piece.storage == storage and piece.start < end:
            groups[-1].append(piece)
            end = max(end, _end(piece))
        else:
            groups.append([piece])
            storage, end = piece.storage, _end(piece)
    result: list[list[Piece]] = []
    for group in groups:
        if _is_mostly_gaps(group) and not _may_share_elements(group):
            result.extend([_compacted(piece)] for piece in group)
        else:
            result.append(group)
    return sorted(result, key=lambda group: group[0].number)


def segment_of(group: list[Piece]) -> tuple[int, Segment]:
    """The address at which a group starts, and its segment."""
    start = group[0].start
    start -= start % max(piece.form.dtype.itemsize for piece in group)
    views = [View(p.number, p.form, (p.start - start) // p.form.dtype.itemsize) for p in group]
    return start, Segment(max(map(_end, group)) - start, tuple(views))


def _end(piece: Piece) -> int:
    return piece.start + piece.form.span


def _distinct_shape(form: Form) -> tuple[int, ...]:
    if form.strides is None:
        return form.shape
    pairs = zip(form.shape, form.strides, strict=True)
    return tuple(size if stride else min(size, 1) for size, stride in pairs)


def _is_mostly_gaps(group: list[Piece]) -> bool:
    span = max(map(_end, group)) - group[0].start
    if span <= _TOLERATED_GAP_BYTES:
        return False
    used = sum(math.prod(_distinct_shape(p.form)) * p.form.dtype.itemsize for p in group)
    return span > _SPARSEST * used + _TOLERATED_GAP_BYTES


def _may_share_elements(group: list[Piece]) -> bool:
    if len(group) > _MOST_COMPARED:
        return True
    arrays = []
    for piece in group:
        form, itemsize = piece.form, piece.form.dtype.itemsize
        memory = memoryview((ctypes.c_ubyte * form.span).from_address(piece.start))
        steps = None if form.strides is None else [stride * itemsize for stride in form.strides]
        arrays.append(np.ndarray(form.shape, f"V{itemsize}", memory, strides=steps))
    pairs = itertools.combinations(arrays, 2)
    effort: Any = 10_000  # Past this, NumPy gives up and says yes.
    return any(np.may_share_memory(a, b, max_work=effort) for a, b in pairs)


def _compacted(piece: Piece) -> Piece:
    form = piece.form
    if form.strides is None or not isinstance(piece.owner, Tensor):
        return piece
    distinct = Tensor.detach(piece.owner).as_strided(_distinct_shape(form), form.strides)
    copy = distinct.clone().expand(form.shape)
    compact = form_of(*form.metadata[:2], form.requires_grad, form.dtype, form.shape, copy.stride())
    return Piece(id(copy.untyped_storage()), copy.data_ptr(), piece.number, compact, copy)
