"""A batch as a text table, from metadata alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from .carriers import names_of
from .containers import Path, format_path, is_opaque, items_of, kind_of, leaves

_HEADER = ("path", "sizes", "dtype", "device", "bytes")


def describe(batch: Any) -> str:
    """Return a table of each field's path, named sizes, dtype, device and bytes.

    It reads no values, so it works after a device-side assert has made tensors unprintable.
    """
    rows = [_HEADER, *_rows(batch, ())]
    widths = [max(len(row[i]) for row in rows) for i in range(len(_HEADER))]
    lines = []
    for *cells, nbytes in rows:
        left = [cell.ljust(width) for cell, width in zip(cells, widths, strict=False)]
        lines.append("  ".join([*left, nbytes.rjust(widths[-1])]).rstrip())
    return "\n".join(lines)


def _rows(value: Any, path: Path) -> list[tuple[str, ...]]:
    label, kind = format_path("batch", path), kind_of(value)
    if is_opaque(value):
        return [(label, "", type(value).__name__, "", "")]
    if isinstance(value, Tensor):
        with subclasses_disabled():
            return [(label, *_tensor_cells(value))]
    if isinstance(value, np.ndarray):
        sizes = ", ".join(map(str, value.shape))
        return [(label, f"({sizes})", f"numpy {value.dtype}", "cpu", f"{value.nbytes:,}")]
    if kind is None:
        return [(label, "", type(value).__name__, "", "")]
    items = items_of(value, kind)
    has_arrays = any(issubclass(type(leaf), (Tensor, np.ndarray)) for _, leaf in leaves(value))
    if not items or (path and isinstance(value, (list, tuple)) and not has_arrays):
        return [(label, f"({len(items)})", type(value).__name__, "", "")]
    return [row for key, item in items for row in _rows(item, (*path, key))]


def _tensor_cells(tensor: Tensor) -> tuple[str, ...]:
    dtype, device = str(tensor.dtype).removeprefix("torch."), str(tensor.device)
    if tensor.is_nested:
        return f"nested, {tensor.ndim} dimensions", dtype, device, ""
    pairs = zip(names_of(tensor), tensor.shape, strict=True)
    sizes = ", ".join(f"{name}={size}" if name else str(size) for name, size in pairs)
    if tensor.layout is not torch.strided:
        return f"({sizes}) {str(tensor.layout).removeprefix('torch.')}", dtype, device, ""
    return f"({sizes})", dtype, device, f"{tensor.numel() * tensor.element_size():,}"
