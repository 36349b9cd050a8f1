"""Copies a batch into torch's pinned allocator, keeping names, attributes and types."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..tensor.carriers import transformed
from ..tensor.containers import map_leaves


def pinned(batch: Any) -> Any:
    return map_leaves(_pinned_leaf, batch, _pins_itself)


def _pins_itself(value: Any) -> bool:
    return hasattr(value, "pin_memory")


def _pinned_leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        return transformed(value, _pinned_data)
    return value.pin_memory() if _pins_itself(value) else value


def _pinned_data(data: Tensor) -> Tensor:
    if not data.is_cpu or data.is_quantized:
        return data
    if data.layout is torch.strided and not data.is_nested and 0 in data.stride():
        # Torch refuses to pin an expanded tensor.
        distinct = data[tuple(slice(None if stride else 1) for stride in data.stride())]
        return distinct.pin_memory().expand(data.shape)
    return data.pin_memory()
