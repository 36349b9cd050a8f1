"""Exceptions on their way from a worker to the loop."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from .._torch_private import ExceptionWrapper
from ..tensor.containers import format_path, leaves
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


def unsendable_field(batch: Any) -> str:
    """A note that names the first field which cannot be pickled, if there is one."""
    with contextlib.suppress(RecursionError):
        for path, value in leaves(batch):
            try:
                pack(value, None)
            except Exception:
                return (
                    f"{format_path('batch', path)}, of type {type(value).__name__}, cannot be sent "
                    "from a worker. Return detached tensors and objects that pickle.\n"
                )
    return ""
