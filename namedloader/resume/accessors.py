"""The random generators that decide an epoch: seeding them, noting them and putting them back."""

from __future__ import annotations

import array
import contextlib
import functools
import hashlib
import json
import random
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch

from .._torch_private import Unintercepted
from ..inspection import attributes_of, held_by, is_generator

# By the dial's name. It is stored with a loader's state, so a change needs a new version of that.
Readings = dict[str, str | int]


def derived(*parts: object) -> int:
    """A seed of 63 bits that depends on every part, and on nothing else."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_globals(seed: int) -> None:
    # The three are the same algorithm, and would repeat each other if they had one seed.
    torch.default_generator.manual_seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    random.seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, and then leave them as they were."""
    with Unintercepted():
        states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        seed_globals(seed)
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def state_of(generator: Any) -> str:
    """Of a generator, or of the module `random` or `numpy.random`."""
    if isinstance(generator, torch.Generator):
        with Unintercepted():
            return generator.get_state().numpy().tobytes().hex()
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return json.dumps([version, array.array("I", words).tobytes().hex(), spare])
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return json.dumps(state, default=lambda a: {"dtype": a.dtype.str, "hex": a.tobytes().hex()})


def _set_state(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        with Unintercepted():
            generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))
    elif hasattr(generator, "getstate"):
        version, words, spare = json.loads(text)
        generator.setstate((version, tuple(array.array("I", bytes.fromhex(words))), spare))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(text, object_hook=_array_or_dict)
    else:
        generator.set_state(json.loads(text, object_hook=_array_or_dict))


def _array_or_dict(found: dict[str, str]) -> object:
    return np.frombuffer(bytes.fromhex(found["hex"]), found["dtype"]) if "hex" in found else found


class Role(Enum):
    GLOBAL = auto()
    GENERATOR = auto()  # One that an object holds.
    EPOCH = auto()  # What `set_epoch` sets.
    COUNTER = auto()  # Any other integer, which matters only if iterating changes it.


class Dial(NamedTuple):
    role: Role
    get: Callable[[], str | int]
    set: Callable[[Any], object]


def generator_dial(generator: object, role: Role = Role.GENERATOR) -> Dial:
    return Dial(
        role, functools.partial(state_of, generator), functools.partial(_set_state, generator)
    )


GLOBALS = {
    "torch": generator_dial(torch.default_generator, Role.GLOBAL),
    "numpy": generator_dial(np.random, Role.GLOBAL),
    "python": generator_dial(random, Role.GLOBAL),
}


class Dials(dict[str, Dial]):
    """All that we can see of what decides the order in which a sampler or a stream yields."""

    def add_those_of(self, source: object, skips: Callable[[object], bool]) -> None:
        for path, value in held_by(source, skips):
            if is_generator(value):
                self[path] = generator_dial(value)
            for key, part in attributes_of(value).items():
                if type(part) is int:
                    step = f".{key}"
                    role = Role.EPOCH if step.lstrip("._") == "epoch" else Role.COUNTER
                    get = functools.partial(getattr, value, step[1:])
                    self[path + step] = Dial(role, get, functools.partial(setattr, value, step[1:]))
            if hasattr(type(value), "set_epoch") and type(getattr(value, "epoch", None)) is int:
                get = functools.partial(getattr, value, "epoch")
                self[path + ".epoch"] = Dial(Role.EPOCH, get, value.set_epoch)  # type: ignore[attr-defined]

    def read(self, *roles: Role) -> Readings:
        """Those with one of the roles, or all. A counter may have stopped being an integer."""
        found = {name: dial.get() for name, dial in self.items() if not roles or dial.role in roles}
        return {name: value for name, value in found.items() if type(value) in (str, int)}

    def write(self, readings: Readings, *roles: Role) -> None:
        for name, value in readings.items():
            if name in self and (not roles or self[name].role in roles):
                self[name].set(value)

    def raise_epochs(self, readings: Readings) -> None:
        """Between epochs, the program may have called `set_epoch` for the next one already."""
        for name, epoch in self.read(Role.EPOCH).items():
            if int(readings.get(name, epoch)) > int(epoch):
                self[name].set(readings[name])

    @contextlib.contextmanager
    def noting(self, noted: Readings) -> Iterator[None]:
        """Fill `noted` with what it takes to repeat the block, and with nothing it did not use."""
        before = self.read()
        yield
        after = self.read(Role.GLOBAL, Role.COUNTER)
        noted.update({name: value for name, value in before.items() if after.get(name) != value})


class StandIn:
    """The global generators as they were in the run that has been resumed.

    The loader draws from these, and leaves the real ones alone. Once the program uses or seeds a
    real one, the same happened in the earlier run, and so the loader goes back to it.
    """

    def __init__(self) -> None:
        self._ours: Readings = {}
        self._theirs: Readings = {}

    def adopt(self, readings: Readings) -> None:
        self._theirs = {name: GLOBALS[name].get() for name in readings if name in GLOBALS}
        self._ours = {n: readings[n] for n, theirs in self._theirs.items() if theirs != readings[n]}

    def __bool__(self) -> bool:
        return bool(self._ours)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        ours = {n: state for n, state in self._ours.items() if GLOBALS[n].get() == self._theirs[n]}
        self._ours = {}  # Which makes a nested use do nothing.
        try:
            for name, state in ours.items():
                GLOBALS[name].set(state)
            yield
        finally:
            self._ours = {name: GLOBALS[name].get() for name in ours}
            for name in ours:
                GLOBALS[name].set(self._theirs[name])
