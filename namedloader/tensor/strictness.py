"""How strictly names are checked, in each thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Literal, get_args

Mode = Literal["off", "on", "strict"]


class _State(threading.local):
    def __init__(self) -> None:
        self.mode: Mode = "on"


STATE = _State()


def checking(mode: Mode) -> contextlib._GeneratorContextManager[None]:
    """Set how names are checked in this thread. A context manager, and a decorator.

    ``"off"`` drops disputed names instead of raising. ``"strict"`` also wants contracted
    dimensions, loss targets, attention masks and gather indices to agree. ``"on"`` is the default.
    """
    if mode not in get_args(Mode):
        raise ValueError(f"checking() takes 'off', 'on' or 'strict', not {mode!r}.")
    return _checking(mode)


@contextlib.contextmanager
def _checking(mode: Mode) -> Iterator[None]:
    before = STATE.mode
    try:
        STATE.mode = mode
        yield
    finally:
        STATE.mode = before
