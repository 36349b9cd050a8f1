"""Writes one field whose samples differ in size: padded, concatenated, or both."""

from __future__ import annotations

import ctypes
import functools
import math
import numbers
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensor.arrays import address_space
from .column import Column
from .stack import common_dtype, require_alike, require_dense

# A batch this small stays in the cache, so filling all of it first costs less than finding gaps.
_CACHED_BYTES = 1 << 19


class Padding(NamedTuple):
    dim: int
    size: int
    left: bool
    value: Any


_traits = attrgetter("dtype", "is_cpu", "layout", "is_nested", "requires_grad")


class Ragged:
    """A column and its samples' sizes. Use it with subclasses disabled."""

    def __init__(self, column: Column) -> None:
        self.column, tensors = column, column.tensors
        usual = (tensors[0].dtype, True, torch.strided, False, False)
        self._is_usual = list(map(_traits, tensors)).count(usual) == len(tensors)
        if not self._is_usual:
            require_dense(column)
        self.shapes = list(map(attrgetter("shape"), tensors))
        # For each dimension, its size in each sample.
        self.sizes = list(zip(*self.shapes, strict=True))

    def write(self, paddings: list[Padding], joined: int | None) -> Tensor:
        """`joined` is the dimension to concatenate along, if any."""
        column, tensors = self.column, self.column.tensors
        free = [padding.dim for padding in paddings] + ([] if joined is None else [joined])
        differ = any(len(set(each)) > 1 for dim, each in enumerate(self.sizes) if dim not in free)
        if differ or not self._is_usual:
            require_alike(column, free)
        dtype = tensors[0].dtype if self._is_usual else common_dtype(tensors)
        shape = list(self.shapes[0])
        for padding in paddings:
            shape[padding.dim] = padding.size
            _require_representable(column, padding.value, dtype)
        at = column.batch_at or 0
        if joined is None:
            shape.insert(at, len(tensors))
        else:
            shape[joined] = sum(self.sizes[joined])
        if not paddings and not column.job.in_worker:
            return column.finish(torch.cat(tensors, joined or 0).contiguous(), column.names)

        out = column.job.empty(tuple(shape), dtype, tensors[0].device)
        if not paddings:
            torch.cat(tensors, joined or 0, out=out)
        elif free == [0] and at == 0 and self._is_usual and _is_raw_memory(tensors):
            _pad_rows(out, tensors, self.sizes[0], paddings[0])
        else:
            _pad_anyhow(out, tensors, self.shapes, paddings, at, joined)
        return column.finish(out, column.batch_names() if joined is None else column.names)


def _is_raw_memory(tensors: list[Tensor]) -> bool:
    """Whether copying bytes is the same as copying values."""
    first = tensors[0]
    return (
        not first.is_quantized
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (first.dtype.is_complex and any(map(Tensor.is_conj, tensors)))
    )


def _pad_rows(out: Tensor, tensors: list[Tensor], lengths: Any, padding: Padding) -> None:
    """Padding along the first dimension, where a torch call per sample costs more than the copy."""
    step = math.prod(out.shape[2:]) * out.element_size()
    row, target, left = padding.size * step, out.data_ptr(), padding.left
    # In a large batch, only the gaps are written.
    zeroes_gaps = out.nbytes >= _CACHED_BYTES and str(padding.value) in ("0", "0.0", "False")
    if not zeroes_gaps:
        out.fill_(padding.value)
    memory = address_space()
    for source, length in zip(map(Tensor.data_ptr, tensors), lengths, strict=True):
        nbytes = length * step
        start = target + row - nbytes if left else target
        memory[start : start + nbytes] = memory[source : source + nbytes]
        if zeroes_gaps:
            ctypes.memset(target if left else target + nbytes, 0, row - nbytes)
        target += row


def _pad_anyhow(
    out: Tensor,
    tensors: list[Tensor],
    shapes: Any,
    paddings: list[Padding],
    batch_at: int,
    joined: int | None,
) -> None:
    filled = out.nbytes < _CACHED_BYTES and len({padding.value for padding in paddings}) == 1
    if filled:
        out.fill_(paddings[0].value)
    start = 0
    for i, (tensor, sizes) in enumerate(zip(tensors, shapes, strict=True)):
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


def _require_representable(column: Column, value: Any, dtype: torch.dtype) -> None:
    if not isinstance(value, numbers.Number):
        raise column.error(f"it is an array, so Pad's value= needs a number for it, not {value!r}.")
    if not _holds(dtype, value):
        raise column.error(
            f"its dtype {dtype} cannot hold the padding value {value!r}. "
            "Give this field its own entry in Pad's value=, or convert it in the dataset."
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
