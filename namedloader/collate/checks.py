"""Applies a `Check` to each sample of a field."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tensor.carriers import attach_names, plain_data
from .column import Column
from .options import Check


def apply(check: Any, column: Column) -> None:
    if not isinstance(check, Check):
        raise column.error(f"it is an array, so check= needs a Check for it, not {check!r}.")
    for i, tensor in enumerate(column.tensors):
        try:
            complaint = _complaint(check, plain_data(tensor), column, i)
        except Exception as error:
            raise column.error(
                f"checking {column.job.sample(i)} raised {type(error).__name__}: {error}"
            ) from error
        if complaint is not None:
            raise column.error(
                f"{column.job.sample(i)} {complaint}. Correct the sample, or relax its Check."
            )


def _complaint(check: Check, data: Tensor, column: Column, position: int) -> str | None:
    if check.dtype is not None and data.dtype != check.dtype:
        return f"has dtype {data.dtype}, expected {check.dtype}"
    for dim, expected in (check.sizes or {}).items():
        at = column.names.index(dim) if dim in column.names else dim
        if isinstance(at, str) or not -data.ndim <= at < data.ndim:
            return f"has names {column.names}, expected a dimension {dim!r} of size {expected}"
        if data.shape[at] != expected:
            return f"has size {data.shape[at]} in dimension {dim!r}, expected {expected}"
    if data.numel() and (check.finite or check.low is not None or check.high is not None):
        complaint = _value_complaint(check, data.detach().as_subclass(Tensor).cpu())
        if complaint is not None:
            return complaint
    if check.test is not None:
        subject = data.cpu()
        if not column.foreign:
            subject = attach_names(subject.detach(), column.carrier, column.names)
            vars(subject).update({key: own[position] for key, own in column.attributes.items()})
        verdict = check.test(subject)
        if isinstance(verdict, (Tensor, np.ndarray)):
            verdict = (plain_data(verdict) if isinstance(verdict, Tensor) else verdict).all()
        if not verdict:
            return f"fails the test {getattr(check.test, '__name__', check.test)}"
    return None


def _value_complaint(check: Check, data: Tensor) -> str | None:
    dtype = data.dtype
    if dtype.is_complex:
        if check.low is not None or check.high is not None:
            return "is complex, so it cannot be compared with low= or high="
        data = torch.view_as_real(data.resolve_conj())
    if data.is_floating_point() and data.element_size() < 4:
        data = data.float()  # NumPy lacks bfloat16 and float8.
    values = data.resolve_neg().numpy()
    # Python numbers compare exactly, whereas torch would wrap a bound into a narrow dtype.
    least, most = values.min().item(), values.max().item()
    for value, locate in ((least, values.argmin), (most, values.argmax)):
        if check.finite and not math.isfinite(value):
            expected = "finite values"
        elif check.low is not None and not value >= _as_stored(check.low, dtype):
            expected = f"at least {check.low}"
        elif check.high is not None and not value <= _as_stored(check.high, dtype):
            expected = f"at most {check.high}"
        else:
            continue
        index = [int(i) for i in np.unravel_index(locate(), values.shape)]
        place = index[:-1] if dtype.is_complex else index
        return f"holds {value}{f' at {place}' if place else ''}, expected {expected}"
    return None


def _as_stored(bound: float, dtype: torch.dtype) -> float:
    """Bounds are inclusive, so a float32 0.1 must pass `high=0.1`. Coarser rounding would let a
    zero pass `low=1e-8`."""
    limits = torch.finfo(torch.float32)
    is_rounded = dtype is torch.float32 and limits.tiny <= abs(bound) <= limits.max
    return float(np.float32(bound)) if is_rounded else bound
