"""Shows warnings. `docs/warnings.rst` lists them all. None means that a batch may be wrong."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable

# Takes a key that identifies a warning across batches, and its text.
Warn = Callable[[str, str], None]

_NOT_THE_USERS = ("namedloader", "torch", "contextlib")


def warn(text: str) -> None:
    """Show a warning at the line of the user's that has led to it."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS:
            break
        level += 1
    warnings.warn(text, stacklevel=level)
