"""Adds a field of the loader's own, such as a mask or an index, to a batch or to a sample.

A mapping gets the field under its name. A dataclass or named tuple must declare the field, with the
value None. A tuple or list gets the field at its end.
"""

from __future__ import annotations

from typing import Any

from ..tensor.containers import Kind, items_of, kind_of, rebuilt
from .context import CollateError

Fields = dict[Any, Any]


def add_field(
    fields: Fields, kind: Kind, template: object, name: str, value: object, option: str
) -> None:
    """Add to the fields of a container that has been taken apart.

    :param option: what the user changes to give the field another name.
    """
    key = len(fields) if kind is Kind.SEQUENCE else name
    if fields.get(key) is not None:
        raise CollateError(
            f"cannot add the field {name!r}: the samples already hold data there. Choose another "
            f"name for {option}."
        )
    if kind in (Kind.NAMEDTUPLE, Kind.DATACLASS) and key not in fields:
        raise CollateError(
            f"cannot add the field {name!r} to a {type(template).__name__}. Declare that field, "
            "and leave it None in the samples."
        )
    fields[key] = value


def with_field(container: object, kind: Kind, name: str, value: object, option: str) -> object:
    """Return a container like this one, with one more field."""
    fields = dict(items_of(container, kind))
    add_field(fields, kind, container, name, value, option)
    return rebuilt(container, kind, fields)


def split_off(container: object, name: str) -> tuple[Any, list[object]]:
    """Return the field that was added last under this name, or None, and all other fields."""
    kind = kind_of(container)
    fields = {} if kind is None else dict(items_of(container, kind))
    added = fields.pop(len(fields) - 1 if kind is Kind.SEQUENCE else name, None)
    return added, list(fields.values())
