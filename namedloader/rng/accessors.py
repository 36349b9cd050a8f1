"""Reads and writes the state of a random generator, whichever library it is from."""

from __future__ import annotations

import array
import json
import pickle
import random
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch

from .._torch_private import Unintercepted

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
# Values by the accessor's name. They are stored, so a change needs a new version of the state.
SavedAttributes = dict[str, str | int]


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


def is_generator(value: object) -> TypeGuard[Generator]:
    """Whether it is a random generator whose state can be read."""
    # isinstance() would ask a proxy for its class, which raises if the proxy is dead.
    cls = type(value)
    return issubclass(cls, Generator) and not issubclass(cls, random.SystemRandom)


def generator_accessor(generator: Generator, role: Role = Role.WATCHED) -> Accessor:
    if isinstance(generator, torch.Generator):
        return _TorchGenerator(generator, role)
    if isinstance(generator, random.Random):
        return _PythonGenerator(generator, role)
    return _NumpyGenerator(generator, role)


class StateAccessors(dict[str, Accessor]):
    """All that we can see of what decides the order in which a sampler or a stream yields."""

    def named(self, *roles: Role) -> list[str]:
        return [name for name, accessor in self.items() if accessor.role in roles]

    def read(self, names: Iterable[str]) -> SavedAttributes:
        found = {name: self[name].get() for name in names if name in self}
        return {name: value for name, value in found.items() if value is not None}

    def write(self, readings: SavedAttributes, *roles: Role) -> None:
        """Write the values whose accessors have one of the roles. Without roles, write all."""
        for name, value in readings.items():
            if name in self and (not roles or self[name].role in roles):
                self[name].set(value)

    def raise_epochs(self, readings: SavedAttributes) -> None:
        """Write the later epochs only, since the program may have set the next one already."""
        for name, epoch in self.read(self.named(Role.EPOCH)).items():
            if int(readings.get(name, epoch)) > int(epoch):
                self[name].set(readings[name])

    def peek(self, names: Iterable[str]) -> dict[str, object]:
        return {name: self[name].peek() for name in names}

    def changed_since(self, peeked: Mapping[str, object]) -> SavedAttributes:
        """Return the earlier values of the accessors that have changed."""
        changed = {n: self[n].encoded(old) for n, old in peeked.items() if self[n].peek() != old}
        return {name: value for name, value in changed.items() if value is not None}


GLOBALS = StateAccessors(
    torch=_TorchGenerator(torch.default_generator, Role.GLOBAL),
    numpy=_NumpyGenerator(np.random, Role.GLOBAL),
    python=_PythonGenerator(random, Role.GLOBAL),
)
