"""Writes one field whose samples differ in size: padded, concatenated, or both."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tensor.arrays import ADDRESS_SPACE, TORCH_DTYPES, Array
from .column import Column, Rows
from .context import CPU
from .stack import common_dtype, require_alike, require_layout

# A batch this small stays in the cache, so filling all of it first costs less than finding gaps.
_CACHED_BYTES = 1 << 19


class Padding(NamedTuple):
    dim: int
    size: int
    left: bool
    value: Any


class Placement(NamedTuple):
    ragged: Ragged
    paddings: list[Padding]
    joined: int | None  # The dimension to concatenate along, if any.
    shape: tuple[int, ...]  # Of the batch.


_traits = attrgetter("dtype", "is_cpu", "layout", "is_nested", "requires_grad")
_shape = attrgetter("shape")


def _masks_by_length(size: int, left: bool) -> Array:
    """Row `n` is the mask of a sample of length `n`. The rows overlap, in `2 * size` bytes."""
    ramp = bytes([not left]) * size + bytes([left]) * size
    return np.ndarray((size + 1, size), bool, ramp, 0 if left else size, (1 if left else -1, 1))


def masks_of(lengths: tuple[int, ...], size: int, left: bool) -> Array:
    """One row for each length. The fields of a batch, and its mask, ask for the same ones."""
    return (_small_masks if size * len(lengths) < _CACHED_BYTES else _masks)(lengths, size, left)


def _masks(lengths: tuple[int, ...], size: int, left: bool) -> Array:
    masks: Array = _masks_by_length(size, left)[np.array(lengths)]
    return masks


_small_masks = functools.lru_cache(maxsize=2)(_masks)


class Ragged:
    """A column and its samples' sizes. Use it with subclasses disabled."""

    sizes: list[Sequence[int]]  # For each dimension, its size in each sample.

    def __init__(self, column: Column) -> None:
        self.column = column
        self.measure()

    def measure(self) -> None:
        column, rows = self.column, self.column.rows
        if rows is not None:
            self._is_usual, self.dtype, self.device = True, TORCH_DTYPES[rows.array.dtype], CPU
            self.sizes = [rows.lengths, *([n] * len(rows.lengths) for n in rows.array.shape[1:])]
            return
        tensors = column.tensors
        usual = (tensors[0].dtype, True, torch.strided, False, False)
        self._is_usual = list(map(_traits, tensors)).count(usual) == len(tensors)
        self.dtype, self.device = tensors[0].dtype, tensors[0].device
        if not self._is_usual:
            require_layout(column, allows_sparse=False)
            self._settle_dtype()
        self.sizes = list(zip(*map(_shape, column.tensors), strict=True))

    def _settle_dtype(self) -> None:
        """An empty sample, as `torch.tensor([])`, is float32 only for want of a better idea."""
        column, tensors = self.column, self.column.tensors
        typed = [tensor for tensor in tensors if tensor.numel()] or tensors
        column.replace([t if t.numel() else Tensor.to(t, typed[0].dtype) for t in tensors])
        names, free = column.naming.names, column.naming.specs.free
        require_alike(column, [dim for dim, name in enumerate(names) if name in free])
        self.dtype = common_dtype(typed)

    def cut(self, dim: int, size: int, left: bool) -> None:
        if max(self.sizes[dim]) > size:
            kept = [(length, min(length, size)) for length in self.sizes[dim]]
            pairs = zip(self.column.tensors, kept, strict=True)
            self.column.replace(
                [Tensor.narrow(t, dim, was - now if left else 0, now) for t, (was, now) in pairs]
            )
            self.measure()

    def placed(self, paddings: list[Padding], joined: int | None) -> Placement:
        shape = [each[0] for each in self.sizes]
        for padding in paddings:
            shape[padding.dim] = padding.size
        if joined is None:
            shape.insert(self.column.naming.batch_at or 0, len(self.sizes[0]))
        else:
            shape[joined] = sum(self.sizes[joined])
        return Placement(self, paddings, joined, tuple(shape))

    def write(self, placement: Placement) -> Tensor:
        _, paddings, joined, shape = placement
        column, context, naming = self.column, self.column.context, self.column.naming
        free = [padding.dim for padding in paddings] + ([] if joined is None else [joined])
        if len(free) < len(self.sizes) and any(
            len(set(each)) > 1 for dim, each in enumerate(self.sizes) if dim not in free
        ):
            require_alike(column, free)
        for padding in paddings:
            require_representable(column, padding.value, self.dtype, "Pad")
        at = naming.batch_at or 0
        by_rows = free == [0] and at == 0 and self._is_usual and context.has_real_memory
        if by_rows and column.rows is not None:
            out = self._from_rows(column.rows, shape, paddings)
        elif not paddings and not context.leaves_process:
            out = torch.cat(list(column.tensors), joined or 0).contiguous()
        else:
            tensors, out = column.tensors, context.empty(shape, self.dtype, self.device)
            if not paddings:
                torch.cat(list(tensors), joined or 0, out=out)
            elif by_rows and _is_raw_memory(tensors):
                _pad_rows(out, map(Tensor.data_ptr, tensors), self.sizes[0], paddings[0])
            else:
                _pad_anyhow(out, tensors, paddings, at, joined)
        return column.finish(out, naming.batch if joined is None else naming.sample)

    def _from_rows(self, rows: Rows, shape: tuple[int, ...], paddings: list[Padding]) -> Tensor:
        context, array = self.column.context, rows.array
        if not paddings:
            return context.tensor_of(array)
        out, target = context.empty_array(shape, array.dtype)
        (padding,) = paddings
        if array.ndim == 1:
            target.fill(padding.value)
            target[masks_of(tuple(rows.lengths), padding.size, padding.left)] = array
        else:
            array = np.ascontiguousarray(array)
            steps = [length * array[:1].nbytes for length in rows.lengths[:-1]]
            _pad_rows(
                out, itertools.accumulate(steps, initial=array.ctypes.data), rows.lengths, padding
            )
        return out


def _is_raw_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether copying bytes is the same as copying values."""
    first = tensors[0]
    return (
        not first.is_quantized
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (first.dtype.is_complex and any(map(Tensor.is_conj, tensors)))
    )


def _pad_rows(
    out: Tensor, sources: Iterable[int], lengths: Sequence[int], padding: Padding
) -> None:
    """Padding along the first dimension, where a torch call per sample costs more than the copy."""
    step = math.prod(out.shape[2:]) * out.element_size()
    row, target, left = padding.size * step, out.data_ptr(), padding.left
    # In a large batch, only the gaps are written.
    zeroes_gaps = out.nbytes >= _CACHED_BYTES and str(padding.value) in ("0", "0.0", "False")
    if not zeroes_gaps:
        out.fill_(padding.value)
    for source, length in zip(sources, lengths, strict=True):
        nbytes = length * step
        start = target + row - nbytes if left else target
        ADDRESS_SPACE[start : start + nbytes] = ADDRESS_SPACE[source : source + nbytes]
        if zeroes_gaps:
            ctypes.memset(target if left else target + nbytes, 0, row - nbytes)
        target += row


def _pad_anyhow(
    out: Tensor,
    tensors: Sequence[Tensor],
    paddings: list[Padding],
    batch_at: int,
    joined: int | None,
) -> None:
    filled = out.nbytes < _CACHED_BYTES and len({padding.value for padding in paddings}) == 1
    if filled:
        out.fill_(paddings[0].value)
    start = 0
    for i, tensor in enumerate(tensors):
        sizes = tensor.shape
        if joined is None:
            region = out.select(batch_at, i)
        else:
            region = out.narrow(joined, start, sizes[joined])
            start += sizes[joined]
        for dim, size, left, value in paddings:
            gap = size - sizes[dim]
            if gap and not filled:
                region.narrow(dim, 0 if left else sizes[dim], gap).fill_(value)
            region = region.narrow(dim, gap if left else 0, sizes[dim])
        region.copy_(tensor)


def require_representable(column: Column, value: object, dtype: torch.dtype, option: str) -> None:
    if not isinstance(value, numbers.Number):
        raise column.error(
            f"it is an array, so {option}'s value= needs a number for it, not {value!r}."
        )
    if not _holds(dtype, value):
        raise column.error(
            f"its dtype {dtype} cannot hold the padding value {value!r}. "
            f"Give this field its own entry in {option}'s value=, or convert it in the dataset."
        )


@functools.lru_cache(maxsize=64)
def _holds(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_complex:
        return True
    if value.imag:
        return False
    if not math.isfinite(value.real):
        stored = torch.tensor(value.real, device="cpu").to(dtype).item()
        return dtype.is_floating_point and str(stored) == str(float(value.real))
    if dtype is torch.bool:
        return value in (0, 1)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    is_whole = dtype.is_floating_point or value == int(value.real)
    return bool(is_whole and limits.min <= value.real <= limits.max)
