"""Notices that a dataset draws random numbers while it makes a sample."""

from __future__ import annotations

import contextlib
import threading
from typing import NamedTuple

from ..foreign.search import reachable
from ..rng.accessors import GLOBALS, generator_accessor, is_generator

# By a global generator's name, or by the path to one that the dataset holds.
States = dict[str, object]

_ALWAYS_WATCHED = 4


class Suspect(NamedTuple):
    """A generator that has moved. Unless it is sure, only a second making of the sample can tell:
    another thread may have drawn, and Albumentations draws even for a step that always runs."""

    name: str
    is_sure: bool


class DrawWatch:
    """Reading the generators costs as much as a quick sample does. So each process watches its
    first few samples, and after those the ones whose count is a power of two."""

    def __init__(self) -> None:
        self._count, self._has_stopped = 0, False

    def states(self, dataset: object) -> States:
        """Call before each sample. Empty if this one is not watched."""
        self._count = count = self._count + 1
        is_due = count <= _ALWAYS_WATCHED or count.bit_count() == 1
        return _states(dataset) if is_due and not self._has_stopped else {}

    def stop(self) -> None:
        self._has_stopped = True


def drawn_from(dataset: object, before: States) -> Suspect | None:
    now = _states(dataset) if before else before
    for key, state in before.items():
        if now.get(key, state) != state:
            if key in GLOBALS:
                return Suspect(f"{key}'s global generator", threading.active_count() == 1)
            return Suspect(key, False)
    return None


def _states(dataset: object) -> States:
    states = {name: accessor.peek() for name, accessor in GLOBALS.items()}
    for path, value in reachable([("dataset", dataset)]):
        if is_generator(value):
            with contextlib.suppress(Exception):  # A subclass may have no state to give.
                states[path] = generator_accessor(value).peek()
    return states
