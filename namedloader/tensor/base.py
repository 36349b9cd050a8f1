"""Where a NamedTensor keeps its names, for the rules that the class itself depends on."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .names import Names, blank

NAMES_ATTRIBUTE = "_names"


class HasNames(Tensor):
    # None on a tensor that torch made for us, as by as_subclass().
    _names: Names | None = None


def operand_names(value: Any) -> Names:
    """The names of an operation's argument: all None for a plain tensor, none for a number."""
    if not isinstance(value, Tensor):
        return ()
    if isinstance(value, HasNames):
        names = value._names
        if names is not None and len(names) == value.ndim:
            return names
    return blank(value.ndim)
