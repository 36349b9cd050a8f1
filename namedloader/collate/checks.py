"""Applies a `Check` to a field: to all its values at once, and to each sample only to find the
one that fails. Either way it sees the samples' own values, in their own dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor.base import is_dense
from ..tensor.parts import plain_data, with_metadata
from .column import Column
from .options import Check
from .stack import MISMATCH, dtype_of, stacked


def apply(check: object, column: Column) -> None:
    if not isinstance(check, Check):
        raise column.error(f"it is an array, so check= needs a Check for it, not {check!r}.")
    whole = _whole(column)
    are_values_good = whole is not None and _value_complaint(check, whole) is None
    if whole is not None and are_values_good and check.test is None:
        is_stack = whole is column.stacked
        shape = whole.shape[1:] if is_stack else None
        if (is_stack or not check.sizes) and not _form_complaint(check, whole.dtype, shape, column):
            return
    context, path = column.context, column.naming.path
    for i, tensor in enumerate(column.tensors):
        try:
            complaint = _complaint(check, plain_data(tensor), column, i, are_values_good)
        except Exception as error:
            text = f"checking {context.sample(i)} raised {type(error).__name__}: {error}"
            context.fail_check(path, text, i, error)
            continue
        if complaint is not None:
            text = f"{context.sample(i)} {complaint}. Correct the sample, or relax its Check."
            context.fail_check(path, text, i, None)


def _whole(column: Column) -> Tensor | None:
    """Every sample's values in one tensor, if they have one dtype. A stack is kept for later."""
    if column.stacked is not None:
        return column.stacked
    if column.rows is not None:
        return torch.from_numpy(column.rows.array)
    tensors, naming = column.tensors, column.naming
    with subclasses_disabled():
        first = tensors[0]
        is_plain = (
            first.is_cpu and is_dense(first) and not (column.is_foreign or first.is_quantized)
        )
        if not is_plain or len(set(map(dtype_of, tensors))) > 1:
            return None
        try:
            if naming.is_ragged:
                return torch.cat([t if t.ndim == 1 else Tensor.flatten(t) for t in tensors])
            whole = stacked(tensors, 0, column.context)
        except MISMATCH:
            return None
    if not whole.requires_grad:
        column.stacked = whole
    return whole


def _form_complaint(
    check: Check, dtype: torch.dtype | None, shape: torch.Size | None, column: Column
) -> str | None:
    if check.dtype is not None and dtype not in (None, check.dtype):
        return f"has dtype {dtype}, expected {check.dtype}"
    names = column.naming.names
    for dim, expected in (check.sizes or {}).items() if shape is not None else ():
        assert shape is not None
        at = names.index(dim) if dim in names else dim
        if isinstance(at, str) or not -len(shape) <= at < len(shape):
            return f"has names {names}, expected a dimension {dim!r} of size {expected}"
        if shape[at] != expected:
            return f"has size {shape[at]} in dimension {dim!r}, expected {expected}"
    return None


def _complaint(
    check: Check, data: Tensor, column: Column, position: int, are_values_good: bool
) -> str | None:
    has_no_say = column.naming.is_ragged and not data.numel()
    shape = None if position in column.shapeless else data.shape
    complaint = _form_complaint(check, None if has_no_say else data.dtype, shape, column)
    if complaint is None and not are_values_good:
        complaint = _value_complaint(check, data)
    if complaint is not None or check.test is None:
        return complaint
    subject = data.cpu()
    if not column.is_foreign:
        lists: dict[str, Any] = column.attributes or {}
        own = {key: each[position] for key, each in lists.items()}
        subject = with_metadata(subject.detach(), column.naming.sample._replace(attributes=own))
    verdict = check.test(subject)
    if isinstance(verdict, (Tensor, np.ndarray)):
        verdict = (plain_data(verdict) if isinstance(verdict, Tensor) else verdict).all()
    return None if verdict else f"fails the test {getattr(check.test, '__name__', check.test)}"


def _value_complaint(check: Check, data: Tensor) -> str | None:
    has_bounds = check.low is not None or check.high is not None
    if not ((check.finite or has_bounds) and data.numel()):
        return None
    data = data.detach().cpu() if is_dense(data) else data.detach().to_dense().cpu()
    data, dtype = data if type(data) is Tensor else data.as_subclass(Tensor), data.dtype
    if dtype.is_complex:
        if has_bounds:
            return "is complex, so it cannot be compared with low= or high="
        data = torch.view_as_real(data.resolve_conj())
    if data.is_floating_point() and data.element_size() < 4:
        data = data.float()  # NumPy lacks bfloat16 and float8.
    # Unlike numpy(), this leaves the tensor free to be resized.
    values = np.from_dlpack(data.resolve_neg())
    judged = values
    if check.ignore is not None:
        ignored = _as_stored(check.ignore, dtype)
        judged = values[~np.isnan(values) if math.isnan(ignored) else values != ignored]
    # Python numbers compare exactly, whereas torch would wrap a bound into a narrow dtype.
    for value in (judged.min().item(), judged.max().item()) if judged.size else ():
        if check.finite and not math.isfinite(value):
            expected = "finite values"
        elif check.low is not None and not value >= _as_stored(check.low, dtype):
            expected = f"at least {check.low}"
        elif check.high is not None and not value <= _as_stored(check.high, dtype):
            expected = f"at most {check.high}"
        else:
            continue
        index = np.argwhere(np.isnan(values) if math.isnan(value) else values == value)[0].tolist()
        place = index[:-1] if dtype.is_complex else index
        return f"holds {value}{f' at {place}' if place else ''}, expected {expected}"
    return None


def _as_stored(bound: float, dtype: torch.dtype) -> float:
    """Bounds are inclusive, so a float32 0.1 must pass `high=0.1`. Coarser rounding would let a
    zero pass `low=1e-8`."""
    if dtype is not torch.float32:
        return bound
    limits = torch.finfo(torch.float32)
    return float(np.float32(bound)) if limits.tiny <= abs(bound) <= limits.max else bound
