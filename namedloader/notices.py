"""Warnings from within a dataset. A worker of our loader passes them to the main process, where
the user's filters are."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable

# By process id, since a process that a worker forks has no way to the main one.
_senders: dict[int, Callable[[str, str], None]] = {}


def send_notices_to(warn: Callable[[str, str], None]) -> None:
    _senders[os.getpid()] = warn


def notify(text: str, stacklevel: int = 2) -> None:
    if (send := _senders.get(os.getpid())) is not None:
        send(text, text)
    else:
        warnings.warn(text, stacklevel=stacklevel)
