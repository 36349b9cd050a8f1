"""Writes one field whose samples differ in size: padded, concatenated, or both."""

from __future__ import annotations

import ctypes
import functools
import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensor.names import inserted
from .column import Column
from .job import LARGE_BYTES
from .stack import common_dtype, require_alike


class Padding(NamedTuple):
    dim: int
    size: int
    left: bool
    value: Any


def write(
    column: Column, shapes: list[torch.Size], paddings: list[Padding], joined: int | None
) -> Tensor:
    """Call with subclasses disabled. `joined` is the dimension to concatenate along, if any."""
    tensors, first = column.tensors, column.tensors[0]
    free = [padding.dim for padding in paddings] + ([] if joined is None else [joined])
    shape = list(shapes[0])
    fixed = [dim for dim in range(len(shape)) if dim not in free]
    if any(len({sizes[dim] for sizes in shapes}) > 1 for dim in fixed):
        require_alike(column, free)
    if len({(tensor.dtype, tensor.device) for tensor in tensors}) > 1:
        require_alike(column, free)
        dtype, uniform = common_dtype(tensors), False
    else:
        dtype, uniform = first.dtype, True
    for padding in paddings:
        shape[padding.dim] = padding.size
        _require_representable(column, padding.value, dtype)
    at = column.batch_at or 0
    if joined is None:
        shape.insert(at, len(tensors))
    else:
        shape[joined] = sum(sizes[joined] for sizes in shapes)
    if not paddings and not column.job.in_worker:
        return column.finish(torch.cat(tensors, joined or 0).contiguous(), column.names)

    out = column.job.empty(tuple(shape), dtype, first.device)
    if not paddings:
        torch.cat(tensors, joined or 0, out=out)
    elif free == [0] and at == 0 and uniform and _is_raw_memory(tensors):
        _pad_rows(out, tensors, shapes, paddings[0])
    else:
        _pad_anyhow(out, tensors, shapes, paddings, at, joined)
    names = inserted(column.names, at, column.job.batch_dim) if joined is None else column.names
    return column.finish(out, names)


def _is_raw_memory(tensors: list[Tensor]) -> bool:
    """Whether copying bytes is the same as copying values."""
    first = tensors[0]
    return (
        first.is_cpu
        and not first.is_quantized
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (first.dtype.is_complex and any(map(Tensor.is_conj, tensors)))
        and not any(tensor.requires_grad for tensor in tensors)
    )


def _pad_rows(out: Tensor, tensors: list[Tensor], shapes: Any, padding: Padding) -> None:
    """Padding along the first dimension, where a torch call per sample costs more than the copy."""
    step = math.prod(out.shape[2:]) * out.element_size()
    row, target = padding.size * step, out.data_ptr()
    gaps = [row - sizes[0] * step for sizes in shapes]
    if out.nbytes < LARGE_BYTES:
        out.fill_(padding.value)
    else:
        filler = out.new_full((max(gaps) // out.element_size(),), padding.value)
        for i, gap in enumerate(gaps):
            start = i * row if padding.left else (i + 1) * row - gap
            ctypes.memmove(target + start, filler.data_ptr(), gap)
    for source, gap in zip(map(Tensor.data_ptr, tensors), gaps, strict=True):
        ctypes.memmove(target + gap if padding.left else target, source, row - gap)
        target += row


def _pad_anyhow(
    out: Tensor,
    tensors: list[Tensor],
    shapes: Any,
    paddings: list[Padding],
    batch_at: int,
    joined: int | None,
) -> None:
    filled = out.nbytes < LARGE_BYTES and len({padding.value for padding in paddings}) == 1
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
