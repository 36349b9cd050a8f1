"""Copies a batch into torch's pinned allocator, keeping names, attributes and types."""

from __future__ import annotations

from torch import Tensor

from ..tensor.base import is_dense
from ..tensor.containers import map_leaves, optional_attribute
from ..tensor.parts import transformed


def pinned(batch: object) -> object:
    return map_leaves(_pinned_leaf, batch, _pins_itself)


def _pins_itself(value: object) -> bool:
    return optional_attribute(value, "pin_memory") is not None


def _pinned_leaf(value: object) -> object:
    if isinstance(value, Tensor):
        return transformed(value, _pinned_data)
    pin = optional_attribute(value, "pin_memory")
    return pin() if callable(pin) else value


def _pinned_data(data: Tensor) -> Tensor:
    if not data.is_cpu or data.is_quantized:
        return data
    if is_dense(data) and 0 in data.stride():
        # Torch refuses to pin an expanded tensor.
        distinct = data[tuple(slice(None if stride else 1) for stride in data.stride())]
        return distinct.pin_memory().expand(data.shape)
    return data.pin_memory()
