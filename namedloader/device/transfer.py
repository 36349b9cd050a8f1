"""Moves a batch to its device: started on a side stream, and finished when it is handed over."""

from __future__ import annotations

import inspect
import warnings
from collections import UserDict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import has_own_dispatch, subclasses_disabled
from ..tensor.carriers import plain_data, transformed
from ..tensor.containers import map_leaves
from .targets import has_streams


@dataclass
class Transfer:
    batch: Any
    copies: list[Tensor] = field(default_factory=list)
    copied: torch.Event | None = None


class Mover:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = None
        if has_streams(device):
            with torch.accelerator.device_index(device.index):
                self.stream = torch.Stream(device)

    def synchronize(self) -> None:
        """Wait for the copies, and for nothing else on the device."""
        if self.stream is not None:
            with torch.accelerator.device_index(self.device.index):
                self.stream.synchronize()

    def start(self, batch: Any) -> Transfer:
        transfer = Transfer(batch)
        if self.stream is None:
            return transfer

        def copy(data: Tensor) -> Tensor:
            transfer.copies.append(data.to(self.device, non_blocking=True))
            return transfer.copies[-1]

        def copy_if_dense(value: Any) -> Any:
            return transformed(value, copy) if _is_dense_on_cpu(value) else value

        # A bare `with stream` would make device 0 current on exit, and create a context there.
        with torch.accelerator.device_index(self.device.index), self.stream:
            transfer.batch = map_leaves(copy_if_dense, batch, _moves_itself)
            transfer.copied = self.stream.record_event()
        return transfer

    def finish(self, transfer: Transfer) -> Any:
        if transfer.copied is None:
            return map_leaves(self._moved_now, transfer.batch, _moves_itself)
        with torch.accelerator.device_index(self.device.index):
            current = torch.accelerator.current_stream(self.device.index)
            _wait_for(transfer.copied, current)
            with subclasses_disabled():
                for copy in transfer.copies:
                    _record_stream(copy, current)
            # We cannot see the memory behind the rest, so it moves on the stream that will use it.
            return map_leaves(self._moved_now, transfer.batch, _moves_itself)

    def _moved_now(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            with subclasses_disabled():
                if value.device == self.device:
                    return value
            return transformed(value, lambda data: data.to(self.device))
        name = type(value).__name__
        if not _moves_itself(value):
            held = getattr(value, "__dict__", {}).values()
            if self.device.type != "cpu" and any(isinstance(item, Tensor) for item in held):
                text = f"the tensors in a {name} stay on the CPU. Give it a to(device) method."
                warnings.warn(text, stacklevel=2)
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


def _wait_for(copied: torch.Event, stream: torch.Stream) -> None:
    stream.wait_event(copied)


def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    # The copy has been given its names by now, and native ones are refused here.
    Tensor.record_stream(plain_data(tensor), stream)


def _is_dense_on_cpu(value: Any) -> bool:
    if not isinstance(value, Tensor) or has_own_dispatch(type(value)):
        return False
    with subclasses_disabled():
        return value.is_cpu and value.layout is torch.strided and not value.is_nested


def _moves_itself(value: Any) -> bool:
    """As PackedSequence and TensorDict do. A plain mapping's `to` knows no more than we do."""
    if isinstance(value, (dict, UserDict, np.ndarray, type)):
        return False
    return callable(getattr(value, "to", None))


def _accepts(function: Any, keyword: str) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)
