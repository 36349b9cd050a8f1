"""Notices that a dataset draws random numbers while it makes a sample."""

from __future__ import annotations

import contextlib

from ..inspection import held_by, is_generator
from ..resume.accessors import GLOBALS, generator_accessor

_GLOBAL_GENERATORS = "a global generator"


def generator_states(dataset: object) -> dict[tuple[str, str], object]:
    """Of the global generators and of those that `dataset` holds, by what to call each."""
    states = {(_GLOBAL_GENERATORS, name): GLOBALS[name].peek() for name in GLOBALS}
    for path, value in held_by(dataset):
        if is_generator(value):
            with contextlib.suppress(Exception):  # A subclass may have no state to give.
                states[f"dataset{path}", ""] = generator_accessor(value).peek()
    return states


def drawn_from(dataset: object, before: dict[tuple[str, str], object]) -> str | None:
    """A generator that has moved since `before`, if any."""
    now = generator_states(dataset)
    return next((key[0] for key, state in before.items() if now.get(key, state) != state), None)
