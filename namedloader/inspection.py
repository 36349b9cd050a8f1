"""Looks at a user's objects. Looking never runs their code and never raises."""

from __future__ import annotations

import contextlib
import random
import types
from collections.abc import Sized
from typing import Protocol, TypeGuard

import numpy as np
import torch

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

Found = tuple[str, object]  # A path that the user can read, and the object there.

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


def length_of(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except Exception:  # Many a __len__ only raises NotImplementedError, or TypeError.
        return None
