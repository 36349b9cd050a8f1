"""Groups the tensors of a batch into the stretches of memory that must be sent.

Tensors that overlap in one storage share a segment, and so a storage on arrival. As with stock,
separate storages over one array arrive as separate copies. Only the stretch that the tensors span
is sent, whatever the size of their storage.
"""

from __future__ import annotations

import ctypes
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

DTYPES = sorted({value for value in vars(torch).values() if type(value) is torch.dtype}, key=str)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

# Views that leave gaps keep their strides unless the gaps are both large and most of the span.
_SPARSEST = 4
_TOLERATED_GAP_BYTES = 1 << 16
_MOST_COMPARED = 32

# A tensor's number, dtype code, offset in its segment, sizes and strides (None if contiguous).
View = tuple[int, int, int, tuple[int, ...], tuple[int, ...] | None]
# An address, a size in bytes, and the tensors there.
Segment = tuple[int, int, list[View]]


class Piece(NamedTuple):
    storage: int  # Its id. Torch keeps the Python object for as long as a tensor uses the storage.
    start: int
    end: int
    number: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    owner: Any


def piece_of(tensor: torch.Tensor, number: int) -> Piece:
    """Call with subclasses disabled."""
    start, dtype, shape = tensor.data_ptr(), tensor.dtype, tuple(tensor.shape)
    if start % dtype.itemsize:
        return piece_of(tensor.clone(), number)
    storage = id(tensor.untyped_storage())
    strides, nbytes = torch.Tensor.stride(tensor), tensor.nbytes
    if tensor.is_contiguous():
        # Torch reads a memory format from the strides of dimensions of size one, too.
        kept = strides if 1 in shape or not nbytes else None
        return Piece(storage, start, start + nbytes, number, dtype, shape, kept, tensor)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    end = start + (last + 1) * dtype.itemsize
    return Piece(storage, start, end, number, dtype, shape, strides, tensor)


def segments_of(pieces: list[Piece]) -> list[Segment]:
    """Compacted copies are added to `pieces`, which keeps the memory of every segment alive."""
    groups: list[list[Piece]] = []
    storage = end = 0
    for piece in sorted(pieces):
        if piece.start == piece.end:
            groups.insert(0, [piece])
        elif piece.storage == storage and piece.start < end:
            groups[-1].append(piece)
            end = max(end, piece.end)
        else:
            groups.append([piece])
            storage, end = piece.storage, piece.end
    segments: list[Segment] = []
    for group in groups:
        _, start, end, number, dtype, shape, strides, _ = group[0]
        if len(group) == 1 and strides is None:
            segments.append((start, end - start, [(number, DTYPE_CODES[dtype], 0, shape, None)]))
        elif _is_mostly_gaps(group) and not _may_share_elements(group):
            copies = [_compacted(piece) for piece in group]
            pieces.extend(copies)
            segments.extend(_segment([copy]) for copy in copies)
        else:
            segments.append(_segment(group))
    return segments


def _segment(group: list[Piece]) -> Segment:
    start = group[0].start
    start -= start % max(piece.dtype.itemsize for piece in group)
    views: list[View] = [
        (p.number, DTYPE_CODES[p.dtype], (p.start - start) // p.dtype.itemsize, p.shape, p.strides)
        for p in group
    ]
    return start, max(piece.end for piece in group) - start, views


def _distinct_shape(piece: Piece) -> tuple[int, ...]:
    if piece.strides is None:
        return piece.shape
    pairs = zip(piece.shape, piece.strides, strict=True)
    return tuple(size if stride else min(size, 1) for size, stride in pairs)


def _is_mostly_gaps(group: list[Piece]) -> bool:
    span = max(piece.end for piece in group) - group[0].start
    if span <= _TOLERATED_GAP_BYTES:
        return False
    used = sum(int(np.prod(_distinct_shape(piece))) * piece.dtype.itemsize for piece in group)
    return span > _SPARSEST * used + _TOLERATED_GAP_BYTES


def _may_share_elements(group: list[Piece]) -> bool:
    if len(group) > _MOST_COMPARED:
        return True
    arrays = []
    for _, start, end, _, dtype, shape, strides, _ in group:
        memory: Any = (ctypes.c_ubyte * (end - start)).from_address(start)
        steps = None if strides is None else [stride * dtype.itemsize for stride in strides]
        arrays.append(np.ndarray(shape, f"V{dtype.itemsize}", memory, strides=steps))
    pairs = itertools.combinations(arrays, 2)
    effort: Any = 10_000  # Past this, NumPy gives up and says yes.
    return any(np.may_share_memory(a, b, max_work=effort) for a, b in pairs)


def _compacted(piece: Piece) -> Piece:
    if piece.strides is None:
        return piece
    distinct = piece.owner.detach().as_strided(_distinct_shape(piece), piece.strides)
    return piece_of(distinct.clone().expand(piece.shape), piece.number)
