"""Stacks one field, with the dtype and strides that stock collation gives without workers."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from .column import Column, finished
from .job import Job

_dtype = attrgetter("dtype")
MISMATCH = (RuntimeError, AssertionError)  # Torch 2.8 asserts about the sizes of meta tensors.


def common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    dtype: torch.dtype = functools.reduce(torch.promote_types, set(map(_dtype, tensors)))
    return dtype


def stacked(tensors: Any, dim: int, job: Job) -> Tensor:
    first = tensors[0]
    if job.allocate is None or not job.is_large(first.nbytes * len(tensors)) or first.is_quantized:
        return torch.stack(tensors, dim)
    shape = (*first.shape[:dim], len(tensors), *first.shape[dim:])
    order = _memory_order(tensors) if dim == 0 and first.ndim > 2 else None
    if order is None:
        out = job.empty(shape, common_dtype(tensors), first.device)
    else:
        out = job.empty(tuple(shape[i] for i in order), common_dtype(tensors), first.device)
        out.as_strided_(shape, [out.stride(order.index(i)) for i in range(len(shape))])
    return torch.stack(tensors, dim, out=out)


def _memory_order(tensors: Sequence[Tensor]) -> list[int] | None:
    """Dimensions from slowest to fastest, unless torch would make the stack contiguous."""
    if all(map(Tensor.is_contiguous, tensors)):
        return None
    # Torch chooses from strides, which a corner of each layout is enough to show it.
    layouts = list({Tensor.stride(tensor): tensor for tensor in tensors}.values())
    corners = [Tensor.__getitem__(t, (slice(2),) * t.ndim) for t in layouts]
    trial = torch.stack(corners * 2)
    if trial.is_contiguous():
        return None
    strides = trial.stride()
    return sorted(range(trial.ndim), key=lambda i: -strides[i])


def stack(column: Column) -> Tensor:
    require_dense(column)
    try:
        if column.foreign:
            batch = torch.stack(column.tensors)
            # Attributes that the subclass carried over itself stay as it made them.
            lists = {k: v for k, v in column.attributes.items() if k not in vars(batch)}
            return finished(batch, None, (), column.job, lists)
        with subclasses_disabled():
            batch = stacked(column.tensors, column.batch_at or 0, column.job)
    except MISMATCH as error:
        with subclasses_disabled():
            require_alike(column)
        raise column.error(str(error)) from error
    return column.finish(batch, column.batch_names())


def require_dense(column: Column) -> None:
    job = column.job
    with subclasses_disabled():
        states = list(map(attrgetter("layout", "is_nested", "requires_grad"), column.tensors))
    if states.count((torch.strided, False, False)) == len(states):
        return
    for i, (layout, is_nested, requires_grad) in enumerate(states):
        if is_nested or layout is not torch.strided:
            raise column.error(
                f"{job.sample(i)} is a {'nested' if is_nested else 'sparse'} tensor, which cannot "
                "be stacked. Make it dense, or pass a collate_fn of your own."
            )
        if requires_grad and job.in_worker and torch.is_grad_enabled():
            raise column.error(
                f"{job.sample(i)} requires grad, and autograd cannot leave a worker process. "
                "Call detach() on it in the dataset."
            )


def require_alike(column: Column, free: Container[int] = ()) -> None:
    """Raise if samples differ in device, rank, or any size outside the `free` dimensions."""
    job, first = column.job, column.tensors[0]
    dtype = first.dtype
    for i, tensor in enumerate(column.tensors):
        sample, reference = job.sample(i), job.sample(0)
        if tensor.device != first.device:
            raise column.error(
                f"{sample} is on {tensor.device}, but {reference} is on {first.device}. "
                "Keep samples on the CPU, and move batches with device=."
            )
        if tensor.ndim != first.ndim:
            raise column.error(
                f"{sample} has sizes {tuple(tensor.shape)}, but {reference} has "
                f"{tuple(first.shape)}. Give every sample the same number of dimensions."
            )
        for dim, (size, expected) in enumerate(zip(tensor.shape, first.shape, strict=True)):
            if size != expected and dim not in free:
                name = column.names[dim]
                fix = (
                    f"Pass pad={name!r} to pad it, or concat={name!r} to join along it."
                    if name
                    else "Name that dimension, and pass the name as pad= or concat=."
                )
                raise column.error(
                    f"dimension {name or dim!r} has size {size} in {sample}, "
                    f"but {expected} in {reference}. {fix}"
                )
        try:
            dtype = torch.promote_types(dtype, tensor.dtype)
        except RuntimeError:
            raise column.error(
                f"{sample} has dtype {tensor.dtype}, and torch has no type that holds both it and "
                f"the {dtype} of earlier samples. Convert them in the dataset."
            ) from None
