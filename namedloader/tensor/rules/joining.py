"""Joining tensors and splitting them."""

from __future__ import annotations

from typing import Any

from ..base import operand_names
from ..names import Names, conflict, inserted, removed, unified, without_repeats, wrapped
from .shapes import at_least, listed
from .table import rule, same


def _common(all_names: list[Names]) -> Names:
    # cat skips empty 1-d tensors, whatever the rank of the rest.
    ndim = max([len(names) for names in all_names])
    common: Names = ()
    for names in all_names:
        if len(names) == ndim and names != common:
            previous, common = common, unified(common, names)
            if without_repeats(common) != common:
                raise conflict(previous, names, "a name is at different positions")
    return common


@rule("torch.cat torch.concat torch.concatenate torch.hstack")
def cat(tensors: Any, dim: Any = 0, **_: Any) -> Names:
    return _common([operand_names(tensor) for tensor in tensors])


@rule("torch.stack")
def stack(tensors: Any, dim: Any = 0, **_: Any) -> Names:
    names = cat(tensors)
    return inserted(names, wrapped(dim, len(names) + 1))


@rule("torch.vstack torch.row_stack")
def vstack(tensors: Any, **_: Any) -> Names:
    return _common([at_least(operand_names(tensor), 2) for tensor in tensors])


@rule("torch.dstack")
def dstack(tensors: Any, **_: Any) -> Names:
    return _common([at_least(operand_names(tensor), 3) for tensor in tensors])


@rule("torch.column_stack")
def column_stack(tensors: Any, **_: Any) -> Names:
    columns = [operand_names(tensor) for tensor in tensors]
    return _common([names + (None,) * (2 - len(names)) for names in columns])


@rule("torch.meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> Names:
    names = tuple([(operand_names(tensor) or (None,))[0] for tensor in listed(tensors, {})])
    return names[:2][::-1] + names[2:] if indexing == "xy" else names


@rule("""
    split split_with_sizes chunk tensor_split unsafe_split unsafe_split_with_sizes unsafe_chunk
""")
def split(input: Any, sections: Any = None, dim: Any = 0, **_: Any) -> Names:
    return operand_names(input)


rule("hsplit vsplit dsplit")(same)


@rule("unbind")
def unbind(input: Any, dim: Any = 0, **_: Any) -> Names:
    names = operand_names(input)
    return removed(names, [wrapped(dim, len(names))])
