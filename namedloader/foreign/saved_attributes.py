"""Finds the generators and integers that decide the order of a user's sampler or stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..rng.accessors import (
    GLOBALS,
    Accessor,
    Role,
    StateAccessors,
    generator_accessor,
    is_generator,
)
from ..tensor.containers import attributes_of
from .inspection import has_method
from .search import reachable
from .wrappers import layers_of


class _Integer(Accessor):
    def __init__(self, owner: object, key: str, role: Role) -> None:
        self._owner, self._key, self.role = owner, key, role
        self._attributes: dict[str, object] = object.__getattribute__(owner, "__dict__")

    def peek(self) -> int | None:
        value = self._attributes.get(self._key)
        return value if type(value) is int else None

    def encoded(self, peeked: int | None) -> int | None:
        return peeked

    def set(self, value: int) -> None:
        self._attributes[self._key] = value


class SettableEpoch(Accessor):
    """The epoch of a source that has `set_epoch`, which may do more than store the number."""

    role = Role.EPOCH

    def __init__(self, owner: Any, key: str) -> None:
        self._owner, self._key = owner, key

    def peek(self) -> int | None:
        value = getattr(self._owner, self._key)
        return int(value) if isinstance(value, (int, np.integer)) else None

    def encoded(self, peeked: int | None) -> int | None:
        return peeked

    def set(self, value: int) -> None:
        self._owner.set_epoch(value)


def accessors_of(
    source: object, skips: Callable[[object], bool] = lambda _: False, *, is_known: bool = False
) -> StateAccessors:
    """Search a source. Each name is the path to the value, such as ``.sampler.rng``.

    :param is_known: whether it is one of torch's samplers, which use the generator that they were
        given and change no integer.
    """
    generators = Role.GIVEN if is_known else Role.WATCHED
    found, layers = StateAccessors(), set(map(id, layers_of(source)))
    for path, value in reachable([("", source)], skips):
        candidates = {path: generator_accessor(value, generators)} if is_generator(value) else {}
        # A trainer may have `set_epoch` as well, but it is no sampler.
        is_settable = has_method(value, "set_epoch") and has_method(value, "__iter__")
        is_own = is_settable or id(value) in layers
        attributes = attributes_of(value)
        for key, part in attributes.items():
            is_epoch = key in ("epoch", "_epoch")
            if type(part) is int and not is_known and (is_own or not is_epoch):
                role = Role.EPOCH if is_epoch else Role.WATCHED if is_own else Role.DISTANT
                candidates[f"{path}.{key}"] = _Integer(value, key, role)
        if is_settable:
            key = (
                "_epoch"
                if "_epoch" in attributes and not hasattr(type(value), "epoch")
                else "epoch"
            )
            candidates[f"{path}.{key}"] = SettableEpoch(value, key)
        for name, accessor in candidates.items():
            with contextlib.suppress(Exception):  # A subclass or a property may refuse to be read.
                if accessor.get() is not None:
                    found[name] = accessor
    return found


@contextlib.contextmanager
def undisturbed(
    source: object, skips: Callable[[object], bool] = lambda _: False
) -> Iterator[None]:
    """Afterwards, put back the global generators and all of the source's that we can see."""
    accessors = accessors_of(source, skips)
    accessors.update(GLOBALS)
    before = accessors.peek(accessors)
    try:
        yield
    finally:
        accessors.write(accessors.changed_since(before))
