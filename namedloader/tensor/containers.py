"""Takes containers apart and puts them together again, the way torch's loader does."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from enum import Enum
from typing import Any, TypeGuard

from torch import Tensor

from .arrays import is_xarray_dataset

Path = tuple[Any, ...]
ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_OPAQUE = (type, types.ModuleType, types.FunctionType, Tensor)


class Kind(Enum):
    MAPPING = "mapping"
    NAMEDTUPLE = "namedtuple"
    SEQUENCE = "sequence"
    DATACLASS = "dataclass"


class Attribute(str):
    """A step in a path that is written with a dot."""


def optional_attribute(value: object, name: str) -> object:
    """`getattr(value, name, None)`, which is also None if the object raises some other error."""
    try:
        return getattr(value, name, None)
    except Exception:
        try:
            getattr(value, name, None)
        except Exception:
            return None
        raise  # It did not happen again, so it came from a signal handler.


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Unlike `isinstance`, this does not ask the object for its class, which may raise."""
    return issubclass(type(value), Tensor)


def is_opaque(value: object) -> bool:
    """Whether even `isinstance` raises for it, as for a dead `weakref.proxy`."""
    return optional_attribute(value, "__class__") is None


def kind_of(value: Any) -> Kind | None:
    cls = type(value)
    if cls is dict:
        return Kind.MAPPING
    if issubclass(cls, (Tensor, str, bytes)) or is_opaque(value):
        return None
    if isinstance(value, Mapping):
        # Its variables share coordinates, so it does not survive being taken apart.
        return None if is_xarray_dataset(value) else Kind.MAPPING
    if isinstance(value, tuple) and optional_attribute(value, "_fields") is not None:
        return Kind.NAMEDTUPLE
    if isinstance(value, Sequence):
        return Kind.SEQUENCE
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return Kind.DATACLASS
    return None


def keys_of(container: Any, kind: Kind) -> list[Any]:
    if kind is Kind.MAPPING:
        return list(container)
    if kind is Kind.SEQUENCE:
        return list(range(len(container)))
    if kind is Kind.NAMEDTUPLE:
        return [Attribute(name) for name in container._fields]
    fields = dataclasses.fields(container)
    return [Attribute(field.name) for field in fields if hasattr(container, field.name)]


def items_of(container: Any, kind: Kind) -> list[tuple[Any, Any]]:
    keys = keys_of(container, kind)
    if kind is Kind.MAPPING:
        return [(key, container[key]) for key in keys]
    if kind is Kind.DATACLASS:
        return [(key, getattr(container, key)) for key in keys]
    return list(zip(keys, container, strict=True))


def _is_cached(cls: type, key: str) -> bool:
    return isinstance(getattr(cls, key, None), functools.cached_property)


def undeclared_attributes(instances: Sequence[Any], keys: list[Any]) -> dict[Attribute, list[Any]]:
    """What dataclass instances hold beside their fields, with one entry for each instance."""
    held = [getattr(instance, "__dict__", {}) for instance in instances]
    others = sorted(set().union(*held).difference(keys))
    return {
        Attribute(key): [own.get(key) for own in held]
        for key in others
        if not _is_cached(type(instances[0]), key)
    }


def rebuilt(template: Any, kind: Kind, fields: dict[Any, Any]) -> Any:
    """A container like `template` that holds `fields`, or a dict or list if it cannot."""
    cls = type(template)
    if cls is dict or cls is list:
        return fields if cls is dict else list(fields.values())
    if kind is Kind.NAMEDTUPLE:
        return cls(*fields.values())
    if kind is Kind.DATACLASS:
        # __init__ and __post_init__ are written for one sample, so they are not run again.
        clone = copy.copy(template)
        for key in list(getattr(clone, "__dict__", ())):
            if _is_cached(cls, key):
                del vars(clone)[key]
        for key, value in fields.items():
            object.__setattr__(clone, str(key), value)
        return clone
    contents = fields if kind is Kind.MAPPING else list(fields.values())
    try:
        if isinstance(template, MutableMapping):
            clone = copy.copy(template)
            clone.update(fields)
        elif isinstance(template, MutableSequence):
            clone = copy.copy(template)
            for i, value in enumerate(contents):
                if i < len(template):
                    clone[i] = value
                else:
                    clone.append(value)
        else:
            clone = cls(contents)
    except TypeError:
        return contents
    return clone


def map_leaves(
    function: Callable[[Any], Any],
    value: Any,
    is_leaf: Callable[[Any], bool] | None = None,
    ancestors: tuple[int, ...] = (),
) -> Any:
    """`value` with `function` applied to all that is no container, or that `is_leaf` picks.

    A list that holds nothing but Python's own numbers and strings is passed over in one step. So
    is an opaque object, which `function` could not look at.
    """
    kind = kind_of(value)
    if kind is None:
        return function(value) if is_tensor(value) or not is_opaque(value) else value
    if is_leaf is not None and is_leaf(value):
        return function(value)
    if type(value) in (list, tuple) and ATOMS.issuperset(map(type, value)):
        return value
    if kind is Kind.DATACLASS:  # Torch does not look inside these, so they may form cycles.
        if id(value) in ancestors:
            return value
        ancestors += (id(value),)
    items = items_of(value, kind)
    fields = {key: map_leaves(function, item, is_leaf, ancestors) for key, item in items}
    if all(fields[key] is item for key, item in items):
        return value
    return rebuilt(value, kind, fields)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    kind = kind_of(value)
    if kind is None:
        yield path, value
    else:
        for key, item in items_of(value, kind):
            yield from leaves(item, (*path, key))


def format_path(root: str, path: Path) -> str:
    return root + "".join(map(_format_step, path))


def _format_step(key: object) -> str:
    if type(key) is Attribute:
        return f".{key}"
    try:
        return f"[{key!r}]"
    except Exception:
        return f"[<{type(key).__name__}>]"


def attributes_of(value: object) -> dict[str, object]:
    """A copy of `vars(value)` that bypasses `__getattribute__`. Empty if there is none."""
    if type(value).__dictoffset__ and not issubclass(type(value), _OPAQUE):
        with contextlib.suppress(Exception):
            return dict(object.__getattribute__(value, "__dict__"))
    return {}
