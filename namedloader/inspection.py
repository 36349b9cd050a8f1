"""Looks at a user's objects. Looking never runs their code and never raises."""

from __future__ import annotations

import contextlib
import random
import types
from collections.abc import Callable, Collection, Iterator
from typing import Protocol, TypeGuard

import numpy as np
import torch

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

# The search is bounded, since a dataset may hold millions of records.
_DEEPEST = 5
_LARGEST_CONTAINER = 64
_MOST_OBJECTS = 2000
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor)


class Stateful(Protocol):
    """The convention of torchdata and `torch.distributed.checkpoint`."""

    def state_dict(self) -> object: ...
    def load_state_dict(self, state: object, /) -> object: ...


def has_method(value: object, name: str) -> bool:
    """Whether its class has one. A wrapper's `__getattr__` is not asked."""
    return callable(getattr(type(value), name, None))


def is_stateful(value: object) -> TypeGuard[Stateful]:
    return has_method(value, "state_dict") and has_method(value, "load_state_dict")


def is_generator(value: object) -> TypeGuard[Generator]:
    """Whether it is a random generator whose state can be read."""
    # isinstance() would ask a proxy for its class, which raises if the proxy is dead.
    cls = type(value)
    return issubclass(cls, Generator) and not issubclass(cls, random.SystemRandom)


def attributes_of(value: object) -> dict[str, object]:
    """A copy of `vars(value)` that bypasses `__getattribute__`. Empty if there is none."""
    if type(value).__dictoffset__ and not issubclass(type(value), _OPAQUE):
        with contextlib.suppress(Exception):
            return dict(object.__getattribute__(value, "__dict__"))
    return {}


def held_by(
    root: object, skips: Callable[[object], bool] = lambda _: False
) -> Iterator[tuple[str, object]]:
    """Yield `root` and the objects in its attributes and small containers, each with its path."""
    level, seen = [("", root)], {id(root)}
    for _ in range(_DEEPEST):
        yield from level
        below = [(path + step, part) for path, value in level for step, part in parts_of(value)]
        level = []
        for path, part in below:
            if id(part) not in seen and len(seen) < _MOST_OBJECTS and not skips(part):
                seen.add(id(part))
                level.append((path, part))


def parts_of(value: object) -> list[tuple[str, object]]:
    """Its attributes, or the items of a small container, each with the step that leads there."""
    if type(value) is dict and _is_searched(value.values()):
        with contextlib.suppress(Exception):
            return [(f"[{key!r}]", item) for key, item in value.copy().items()]
    if (type(value) is list or type(value) is tuple) and _is_searched(value):
        return [(f"[{i}]", item) for i, item in enumerate(value)]
    return [(f".{key}", item) for key, item in attributes_of(value).items()]


def _is_searched(items: Collection[object]) -> bool:
    """A long container is worth it only if it holds generators, such as one for each class."""
    if len(items) <= _LARGEST_CONTAINER:
        return True
    return len(items) <= _MOST_OBJECTS and is_generator(next(iter(items)))


def layers_of(sampler: object) -> list[object]:
    """The sampler, the one that it wraps, and so on."""
    layers = [sampler]
    while True:
        held = attributes_of(layers[-1])
        inner = [held.get(key) for key in ("_batch_sampler", "batch_sampler", "sampler")]
        inner = [each for each in inner if each is not None]
        if not inner or any(inner[0] is layer for layer in layers):
            return layers
        layers.append(inner[0])
