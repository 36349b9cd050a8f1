"""Moves a batch to its device: started on a side stream, and finished when it is handed over."""

from __future__ import annotations

import functools
import inspect
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import has_own_dispatch, subclasses_disabled
from ..notices import warn
from ..tensor.base import is_dense
from ..tensor.containers import (
    ATOMS,
    attributes_of,
    format_path,
    is_tensor,
    leaves,
    map_leaves,
    optional_attribute,
)
from ..tensor.parts import plain_data, transformed
from .targets import has_streams


@dataclass
class Transfer:
    """A batch whose copies have been started, and may not have finished."""

    batch: object
    copies: list[Tensor] = field(default_factory=list)
    has_more: bool = False  # Whether the batch holds anything that has yet to be moved.


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """All loaders share it, since the allocator reuses memory only on the stream that took it."""
    with torch.accelerator.device_index(device.index):
        return torch.Stream(device)


def _new_handle(stream: torch.Stream) -> torch.Stream:
    """Another object for the same stream. `with` stores the stream to return to on the object, so
    two threads must not enter the same one."""
    return torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


class Mover:
    """Copies batches to one device, on its side stream if it has streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = _side_stream(device) if has_streams(device) else None

    def synchronize(self) -> None:
        """Wait for the copies, and for nothing else on the device."""
        if self.stream is not None:
            with torch.accelerator.device_index(self.device.index):
                self.stream.synchronize()

    def start(self, batch: object) -> Transfer:
        if self.stream is None:
            return Transfer(batch, has_more=True)
        transfer = Transfer(batch)

        def copy(data: Tensor) -> Tensor:
            transfer.copies.append(data.to(self.device, non_blocking=True))
            return transfer.copies[-1]

        def copy_if_possible(value: object) -> object:
            if isinstance(value, Tensor) and _is_plain_memory(value):
                return transformed(value, copy)
            transfer.has_more |= type(value) not in ATOMS
            return value

        # A bare `with stream` would make device 0 current on exit, and create a context there.
        with torch.accelerator.device_index(self.device.index), _new_handle(self.stream):
            transfer.batch = map_leaves(copy_if_possible, batch, _moves_itself)
        return transfer

    def finish(self, transfer: Transfer) -> object:
        """Call before the next transfer starts, or this one waits for that too."""
        if self.stream is None:
            if self.device.type == "mps":
                _require_no_doubles(transfer.batch)
            return map_leaves(self._moved_now, transfer.batch, _moves_itself)
        with torch.accelerator.device_index(self.device.index):
            current = torch.accelerator.current_stream(self.device.index)
            _wait_for(self.stream, current)
            with subclasses_disabled():
                for copy in transfer.copies:
                    _record_stream(copy, current)
            if not transfer.has_more:
                return transfer.batch
            # We cannot see the memory behind the rest, so it moves on the stream that will use it.
            return map_leaves(self._moved_now, transfer.batch, _moves_itself)

    def _moved_now(self, value: Any) -> object:
        if isinstance(value, Tensor):
            with subclasses_disabled():
                if value.device == self.device:
                    return value
            return transformed(value, lambda data: data.to(self.device))
        name = type(value).__name__
        if not _moves_itself(value):
            held = attributes_of(value).values()
            if self.device.type != "cpu" and any(map(is_tensor, held)):
                text = f"the tensors in a {name} stay on the CPU. Give it a to(device) method."
                warn(text)
            return value
        overlaps = self.stream is not None and _accepts(value.to, "non_blocking")
        try:
            moved = value.to(self.device, non_blocking=True) if overlaps else value.to(self.device)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise TypeError(
                f"the batch holds a {name}, whose to() does not take the device {self.device}. "
                "Convert it to a tensor in the dataset, or drop device=."
            ) from error
        return value if moved is None else moved


def _require_no_doubles(batch: object) -> None:
    for path, value in leaves(batch):
        if is_tensor(value) and value.dtype in (torch.float64, torch.complex128):
            raise TypeError(
                f"{format_path('batch', path)} is {value.dtype}, which MPS does not have. Python "
                "floats collate to it. Return numpy.float32(value) or a float32 tensor instead."
            )


def _wait_for(copying: torch.Stream, current: torch.Stream) -> None:
    # The event that this needs dies here, under the device guard. Up to torch 2.13, one that dies
    # elsewhere creates a context on device 0.
    current.wait_stream(copying)


def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    # The copy has been given its names by now, and native ones are refused here.
    Tensor.record_stream(plain_data(tensor), stream)


def _is_plain_memory(tensor: Tensor) -> bool:
    with subclasses_disabled():
        return not has_own_dispatch(type(tensor)) and tensor.is_cpu and is_dense(tensor)


def _moves_itself(value: object) -> bool:
    """As PackedSequence and TensorDict do. A plain mapping's `to` knows no more than we do."""
    if isinstance(value, (dict, UserDict, np.ndarray, type)):
        return False
    return callable(optional_attribute(value, "to"))


def _accepts(function: Callable[..., object], keyword: str) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)
