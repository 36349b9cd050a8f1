"""Looks at a user's objects. Looking never runs their code and never raises."""

from __future__ import annotations

from collections.abc import Sized
from typing import Protocol, TypeGuard

Found = tuple[str, object]  # A path that the user can read, and the object there.


class Stateful(Protocol):
    """The convention of torchdata and `torch.distributed.checkpoint`."""

    def state_dict(self) -> object: ...
    def load_state_dict(self, state: object, /) -> object: ...


def has_method(value: object, name: str) -> bool:
    """Whether its class has one. A wrapper's `__getattr__` is not asked."""
    return callable(getattr(type(value), name, None))


def is_stateful(value: object) -> TypeGuard[Stateful]:
    return has_method(value, "state_dict") and has_method(value, "load_state_dict")


def length_of(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except Exception:  # Many a __len__ only raises NotImplementedError, or TypeError.
        return None
