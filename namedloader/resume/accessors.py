"""Reads and writes what decides a foreign sampler's or stream's order: generators and integers."""

from __future__ import annotations

import array
import contextlib
import json
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .._torch_private import Unintercepted
from ..inspection import Generator, attributes_of, has_method, is_generator
from ..read.search import reachable
from ..wrappers import layers_of

# Values by the accessor's name. They are stored, so a change needs a new version of the state.
Readings = dict[str, str | int]


class Role(Enum):
    GLOBAL = auto()
    GIVEN = auto()  # A generator that was passed to the loader or to one of torch's samplers.
    EPOCH = auto()  # The source's own epoch.
    # The rest may be someone else's, and so count only once iterating has changed them.
    WATCHED = auto()  # A generator, or an integer of the source itself. Each batch is watched.
    DISTANT = auto()  # Any other integer. There are many, so only the first batch is watched.


class Accessor:
    """One generator or integer."""

    role: Role

    def peek(self) -> object:
        """A value that is quick to take and to compare."""
        raise NotImplementedError

    def encoded(self, peeked: Any) -> str | int | None:
        """None if an integer has become something else."""
        raise NotImplementedError

    def get(self) -> str | int | None:
        return self.encoded(self.peek())

    def set(self, value: Any) -> None:
        raise NotImplementedError


class _TorchGenerator(Accessor):
    def __init__(self, generator: torch.Generator, role: Role) -> None:
        self._generator, self.role = generator, role

    def peek(self) -> bytes:
        with Unintercepted():
            return self._generator.get_state().numpy().tobytes()

    def encoded(self, peeked: bytes) -> str:
        return peeked.hex()

    def set(self, value: str) -> None:
        with Unintercepted():
            self._generator.set_state(torch.frombuffer(bytearray.fromhex(value), dtype=torch.uint8))


class _PythonGenerator(Accessor):
    def __init__(self, generator: random.Random | ModuleType, role: Role) -> None:
        self._generator, self.role = generator, role

    def peek(self) -> object:
        return self._generator.getstate()

    def encoded(self, peeked: tuple[int, tuple[int, ...], float | None]) -> str:
        version, words, spare = peeked
        return json.dumps([version, array.array("I", words).tobytes().hex(), spare])

    def set(self, value: str) -> None:
        version, words, spare = json.loads(value)
        self._generator.setstate((version, tuple(array.array("I", bytes.fromhex(words))), spare))


class _NumpyGenerator(Accessor):
    def __init__(
        self, generator: np.random.Generator | np.random.RandomState | ModuleType, role: Role
    ) -> None:
        self._generator, self.role = generator, role

    def peek(self) -> bytes:
        if isinstance(self._generator, np.random.Generator):
            return pickle.dumps(self._generator.bit_generator.state)
        return pickle.dumps(self._generator.get_state(legacy=False))

    def encoded(self, peeked: bytes) -> str:
        state = pickle.loads(peeked)
        return json.dumps(state, default=lambda a: {"dtype": a.dtype.str, "hex": a.tobytes().hex()})

    def set(self, value: str) -> None:
        state = json.loads(value, object_hook=_array_or_dict)
        if isinstance(self._generator, np.random.Generator):
            self._generator.bit_generator.state = state
        else:
            self._generator.set_state(state)


def _array_or_dict(found: dict[str, str]) -> object:
    return np.frombuffer(bytes.fromhex(found["hex"]), found["dtype"]) if "hex" in found else found


def generator_accessor(generator: Generator, role: Role = Role.WATCHED) -> Accessor:
    if isinstance(generator, torch.Generator):
        return _TorchGenerator(generator, role)
    if isinstance(generator, random.Random):
        return _PythonGenerator(generator, role)
    return _NumpyGenerator(generator, role)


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


class StateAccessors(dict[str, Accessor]):
    """All that we can see of what decides the order in which a sampler or a stream yields."""

    def named(self, *roles: Role) -> list[str]:
        return [name for name, accessor in self.items() if accessor.role in roles]

    def read(self, names: Iterable[str]) -> Readings:
        found = {name: self[name].get() for name in names if name in self}
        return {name: value for name, value in found.items() if value is not None}

    def write(self, readings: Readings, *roles: Role) -> None:
        """Write those that have one of the roles, or all."""
        for name, value in readings.items():
            if name in self and (not roles or self[name].role in roles):
                self[name].set(value)

    def raise_epochs(self, readings: Readings) -> None:
        """Write the later epochs only, since the program may have set the next one already."""
        for name, epoch in self.read(self.named(Role.EPOCH)).items():
            if int(readings.get(name, epoch)) > int(epoch):
                self[name].set(readings[name])

    def peek(self, names: Iterable[str]) -> dict[str, object]:
        return {name: self[name].peek() for name in names}

    def changed_since(self, peeked: Mapping[str, object]) -> Readings:
        """The earlier values of those that have changed."""
        changed = {n: self[n].encoded(old) for n, old in peeked.items() if self[n].peek() != old}
        return {name: value for name, value in changed.items() if value is not None}


GLOBALS = StateAccessors(
    torch=_TorchGenerator(torch.default_generator, Role.GLOBAL),
    numpy=_NumpyGenerator(np.random, Role.GLOBAL),
    python=_PythonGenerator(random, Role.GLOBAL),
)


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
