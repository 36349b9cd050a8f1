"""Joining tensors and splitting them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..base import operand_names
from ..names import Names, dispute_broadcast, firm, inserted, removed, sole, unified, wrapped
from .shapes import at_least, listed
from .table import rule, same


def _common(all_names: list[Names], along: int | None = None) -> Names:
    """Along the dimension that is joined, names may differ: time steps beside features, say."""
    # cat skips empty 1-d tensors, whatever the rank of the rest.
    ndim = max([len(names) for names in all_names])
    all_names = [names for names in all_names if len(names) == ndim]
    places = [] if along is None or not ndim else [wrapped(along, ndim)]
    common: Names = ()
    for names in all_names:
        others = tuple([None if i in places else name for i, name in enumerate(names)])
        previous, common = common, unified(common, others)
        seen = [name for name in firm(common) if name is not None]
        joined = [firm(own)[i] for own in all_names for i in places]
        seen += list({name for name in joined if name is not None})
        if len(set(seen)) < len(seen):
            dispute_broadcast(previous or names, names, "a name is at different positions")
    return tuple([sole([names[i] for names in all_names])[0] for i in range(ndim)])


@rule("torch.cat torch.concat torch.concatenate")
def cat(tensors: Any, dim: Any = 0, **_: Any) -> Names:
    return _common([operand_names(tensor) for tensor in tensors], dim)


@rule("torch.hstack")
def hstack(tensors: Any, **_: Any) -> Names:
    return cat(tensors, 1 if tensors[0].ndim > 1 else 0)


@rule("torch.stack")
def stack(tensors: Any, dim: Any = 0, **_: Any) -> Names:
    names = _common([operand_names(tensor) for tensor in tensors])
    return inserted(names, wrapped(dim, len(names) + 1))


def _common_when_raised(tensors: Any, raised: Callable[[Names], Names], along: int) -> Names:
    all_names = [raised(operand_names(tensor)) for tensor in tensors]
    if len({tensor.ndim for tensor in tensors}) == 1:
        return _common(all_names, along)
    # Beside a matrix, a vector may be meant as a row or as a column.
    holders = [[names[i] for names in all_names] for i in range(len(all_names[0]))]
    return tuple([name for candidates in holders for name in sole(candidates)])


@rule("torch.vstack torch.row_stack")
def vstack(tensors: Any, **_: Any) -> Names:
    return _common_when_raised(tensors, lambda names: at_least(names, 2), 0)


@rule("torch.dstack")
def dstack(tensors: Any, **_: Any) -> Names:
    return _common_when_raised(tensors, lambda names: at_least(names, 3), 2)


@rule("torch.column_stack")
def column_stack(tensors: Any, **_: Any) -> Names:
    return _common_when_raised(tensors, lambda names: names + (None,) * (2 - len(names)), 1)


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
