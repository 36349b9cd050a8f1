"""Stacks one field, with the dtype and strides that stock collation gives without workers."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor import native
from ..tensor.base import is_dense
from ..tensor.parts import TensorMetadata, is_foreign
from .column import Column, Naming, finished
from .context import CollateContext, CollateError, as_list_hint
from .library_types import join_metadata
from .numbers import is_one_type

dtype_of = attrgetter("dtype")
MISMATCH = (RuntimeError, AssertionError)  # Torch 2.8 asserts about the sizes of meta tensors.


class Unlike(Exception):
    """The samples are not all like the first, and must be aligned."""


def common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    dtype: torch.dtype = functools.reduce(torch.promote_types, set(map(dtype_of, tensors)))
    return dtype


def stacked(tensors: Any, dim: int, context: CollateContext) -> Tensor:
    first = tensors[0]
    if context.allocate is None or not context.is_large(
        first.numel() * first.itemsize * len(tensors)
    ):
        return torch.stack(tensors, dim)
    # Another type among them must get to make the result.
    if not is_dense(first) or first.is_quantized or not is_one_type(tensors):
        return torch.stack(tensors, dim)
    shape = (*first.shape[:dim], len(tensors), *first.shape[dim:])
    order = _memory_order(tensors) if dim == 0 and first.ndim > 2 else None
    if order is None:
        out = context.empty(shape, common_dtype(tensors), first.device)
    else:
        out = context.empty(tuple(shape[i] for i in order), common_dtype(tensors), first.device)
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


def stack_alike(tensors: Sequence[Tensor], naming: Naming, context: CollateContext) -> Tensor:
    """For samples with the attributes of the first. Raises Unlike if torch finds a difference."""
    first, at = tensors[0], naming.batch_at or 0
    try:
        if type(first) is not Tensor:
            with subclasses_disabled():
                batch = stacked(tensors, at, context)
        elif naming.sample.cls is Tensor and naming.sample.names is not None:
            batch = _stacked_native(tensors, at, context)
        else:
            batch = stacked(tensors, at, context)
    except (*MISMATCH, TypeError):
        raise Unlike from None
    if type(batch) is not Tensor or (batch.requires_grad and context.leaves_process):
        raise Unlike
    return batch if naming.batch.names is None else finished(batch, naming.batch, context)


def _stacked_native(tensors: Sequence[Tensor], dim: int, context: CollateContext) -> Tensor:
    first = tensors[0]
    if not native.are_alike(tensors):
        raise Unlike
    if dim or not 0 < first.ndim < 3:  # Here cat and stack may choose different memory formats.
        return stacked([native.stripped(tensor) for tensor in tensors], dim, context)
    shape = (len(tensors), *first.shape)
    if not context.is_large(first.nbytes * len(tensors)):
        return native.concatenated(tensors).resize_(shape)
    batch = context.empty(shape, common_dtype(tensors), first.device)
    native.concatenated(tensors, batch.flatten(0, 1))
    return batch


def stack(column: Column) -> Tensor:
    naming, context, rows = column.naming, column.context, column.rows
    at = naming.batch_at or 0
    if column.stacked is None and rows and len(set(rows.lengths)) == 1:
        shape = (len(rows.lengths), rows.lengths[0], *rows.array.shape[1:])
        column.stacked = context.tensor_of(rows.array.reshape(shape))
    if column.stacked is not None:
        batch = column.stacked.movedim(0, at).contiguous() if at else column.stacked
        return column.finish(batch, naming.batch)
    require_layout(column, allows_sparse=True)
    try:
        if column.is_foreign:
            return _stack_foreign(column)
        with subclasses_disabled():
            batch = stacked(column.tensors, at, context)
    except CollateError:
        raise
    except MISMATCH as error:
        with subclasses_disabled():
            require_alike(column)
        raise column.error(str(error)) from error
    return column.finish(batch, naming.batch)


def _stack_foreign(column: Column) -> Tensor:
    batch = torch.stack(list(column.tensors))
    if column.attributes:
        join_metadata(column, next(filter(is_foreign, column.tensors)), batch)
    column.library = column.library if type(batch) is Tensor else None
    return column.finish(batch, TensorMetadata())


def require_layout(column: Column, *, allows_sparse: bool) -> None:
    context = column.context
    with subclasses_disabled():
        for i, tensor in enumerate(column.tensors):
            is_coo = tensor.layout is column.tensors[0].layout is torch.sparse_coo
            is_odd = is_dense(tensor) != is_dense(column.tensors[0])
            if not (is_coo and allows_sparse) and (is_odd or not is_dense(tensor)):
                kind = "nested" if tensor.is_nested else "dense" if is_dense(tensor) else "sparse"
                raise column.error(
                    f"{context.sample(i)} is a {kind} tensor. Only dense ones can be padded or "
                    "joined, and only those, or sparse COO ones throughout, can be stacked. Make "
                    f"it dense, or pass {as_list_hint(column.naming.path)}.",
                    i,
                )
            if tensor.requires_grad and context.leaves_process and torch.is_grad_enabled():
                raise column.error(
                    f"{context.sample(i)} requires grad, and autograd cannot leave a worker "
                    "process. Call detach() on it in the dataset.",
                    i,
                )


def require_alike(column: Column, free: Container[int] = ()) -> None:
    """Raise if samples differ in device, rank, or any size outside the `free` dimensions."""
    context, first = column.context, column.tensors[0]
    dtype, hint = first.dtype, as_list_hint(column.naming.path)
    for i, tensor in enumerate(column.tensors):
        sample, reference = context.sample(i), context.sample(0)
        if tensor.device != first.device:
            raise column.error(
                f"{sample} is on {tensor.device}, but {reference} is on {first.device}. "
                "Keep samples on the CPU, and move batches with device=.",
                i,
            )
        if tensor.ndim != first.ndim:
            raise column.error(
                f"{sample} has sizes {tuple(tensor.shape)}, but {reference} has "
                f"{tuple(first.shape)}. Give every sample the same number of dimensions, or pass "
                f"{hint}.",
                i,
            )
        for dim, (size, expected) in enumerate(zip(tensor.shape, first.shape, strict=True)):
            if size != expected and dim not in free:
                name = column.naming.names[dim]
                fix = (
                    f"Pass pad={name!r} to pad it, or concat={name!r} to join along it."
                    if name
                    else f"Name that dimension and pass it as pad= or concat=, or pass {hint}."
                )
                raise column.error(
                    f"dimension {name or dim!r} has size {size} in {sample}, "
                    f"but {expected} in {reference}. {fix}",
                    i,
                )
        try:
            dtype = torch.promote_types(dtype, tensor.dtype)
        except RuntimeError:
            raise column.error(
                f"{sample} has dtype {tensor.dtype}, and torch has no type that holds both it and "
                f"the {dtype} of earlier samples. Convert them in the dataset.",
                i,
            ) from None
