"""Exceptions on their way from a worker to the loop, and batches that cannot be sent."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch_private import ExceptionWrapper
from ..tensor.carriers import attributes_of, is_foreign, transformed
from ..tensor.containers import format_path, leaves, map_leaves
from .packing import pack


class SentFailure:
    """Arrives as torch's wrapper, with the nearest class that both processes can pickle."""

    def __init__(self, failure: ExceptionWrapper, note: str = "") -> None:
        self._state = dict(vars(failure))
        self._state["exc_msg"] += note
        self._classes = []
        for cls in self._state.pop("exc_type").__mro__:
            if issubclass(cls, BaseException):
                with contextlib.suppress(Exception):
                    self._classes.append(pickle.dumps(cls))

    def __reduce__(self) -> Any:
        return _received, (self._classes, self._state)


def _received(classes: list[bytes], state: dict[str, Any]) -> ExceptionWrapper:
    failure = ExceptionWrapper.__new__(ExceptionWrapper)
    vars(failure).update(state)
    for pickled in classes:
        with contextlib.suppress(Exception):
            failure.exc_type = pickle.loads(pickled)
            break
    return failure


def _can_be_sent(value: Any) -> bool:
    try:
        pack(value, None)
    except Exception:
        return False
    return True


def unsendable_field(batch: Any) -> str:
    """A note that names the first field which cannot be pickled, if there is one."""
    with contextlib.suppress(RecursionError):
        for path, value in leaves(batch):
            if not _can_be_sent(value):
                return (
                    f"{format_path('batch', path)}, of type {type(value).__name__}, cannot be sent "
                    "from a worker. Return detached tensors and objects that pickle.\n"
                )
    return ""


def without_unsendable_attributes(batch: Any, warn: Callable[[str, str], None]) -> Any:
    """Stock drops every attribute of a tensor, so one that cannot be pickled is no error."""

    def cleaned(value: Any) -> Any:
        if not isinstance(value, Tensor) or is_foreign(value):
            return value
        bad = [key for key, item in attributes_of(value).items() if not _can_be_sent(item)]
        if not bad or not value.is_leaf:
            return value
        view = transformed(value, Tensor.detach).requires_grad_(value.requires_grad)
        for key in bad:
            del vars(view)[key]
            text = "cannot be pickled, so it stays in the worker. Remove it, or make it picklable."
            warn(f"attribute {key}", f"the tensor attribute {key!r} {text}")
        return view

    return map_leaves(cleaned, batch)
