"""Subscripts, assignment, and the methods that select or scatter by index."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..base import operand_names
from ..names import (
    Names,
    agreed,
    blank,
    firm,
    picks_one,
    removed,
    replaced,
    require_placed,
    shown,
    unified,
    visible,
    wrapped,
    yielding,
)
from ..sizes import is_one
from .pointwise import broadcast
from .table import rule, same, same_along

_ADVANCED = -1


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _as_index(item: Any) -> Any:
    """A subscript's item as None, Ellipsis, a slice, an int or a tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, bool):
        raise TypeError("no rule for a bool subscript")
    if isinstance(item, (int, torch.SymInt)):
        return 0
    if isinstance(item, (list, tuple, range)) and not isinstance(item[0], (list, tuple)):
        return torch.empty(1, dtype=torch.bool if isinstance(item[0], bool) else torch.int64)
    tensor = item if isinstance(item, Tensor) else torch.tensor(item)
    if tensor.ndim == 0:
        return _as_index(_is_mask(tensor) or 0)
    return tensor


def _layout(names: Names, key: Any) -> tuple[Names, list[int | None], list[Names]]:
    """The names as slices leave them, where each dimension of `x[key]` comes from, and the names
    that tensor indices bring."""
    if isinstance(key, list) and not all(isinstance(item, int) for item in key):
        raise TypeError("torch may read this list as a tuple")
    items = [_as_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    widths = [
        0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1
        for item in items
    ]
    sources: list[int | None] = []
    brought: list[Names] = []
    at = 0
    for item, width in zip(items, widths, strict=True):
        if item is None:
            sources.append(None)
        elif item is Ellipsis:
            width = len(names) - sum(widths)
            sources.extend(range(at, at + width))
        elif isinstance(item, slice):
            sources.append(at)
            if picks_one(item):  # Like a reduction with keepdim, it is there to be stretched.
                names = replaced(names, at, yielding(names[at]))
        elif isinstance(item, Tensor):
            sources.append(_ADVANCED)
            own = operand_names(item)
            if _is_mask(item):
                own = unified(names[at : at + width], own)
                own = own if width == 1 else blank(1)
            elif own == (None,) and len([i for i in items if isinstance(i, Tensor)]) == 1:
                own = (names[at],)
            brought.append(own)
        at += width
    return names, sources + list(range(at, len(names))), brought


def _indexed(names: Names, sources: list[int | None], brought: list[Names]) -> Names:
    kept = tuple([None if i is None else names[i] for i in sources if i != _ADVANCED])
    if not brought:
        return kept
    index_names = brought[0]
    for other in brought[1:]:
        index_names = agreed(index_names, other)
    first = sources.index(_ADVANCED)
    adjacent = sources[first : first + len(brought)] == [_ADVANCED] * len(brought)
    at = first if adjacent else 0
    return kept[:at] + index_names + kept[at:]


@rule("__getitem__")
def subscript(input: Any, key: Any) -> Names:
    return _indexed(*_layout(operand_names(input), key))


@rule("__setitem__", reads_sizes=True)
def assignment(input: Any, key: Any, value: Any) -> Names:
    """The target's names afterwards: its unnamed dimensions take those of the value."""
    names = operand_names(input)
    if not any(operand_names(value)):
        return names
    try:
        sliced, sources, brought = _layout(names, key)
    except (TypeError, IndexError):
        return names
    pairs = zip(operand_names(value), value.shape, strict=True)
    offered = tuple(
        [None if is_one(size) and name != shown(name) else name for name, size in pairs]
    )
    region = _indexed(sliced, sources, brought)
    region = unified(region, offered)[-len(region) :] if region else ()
    if not brought:
        for source, name in zip(sources, region, strict=True):
            if source is not None and name is not None and firm(names)[source] is None:
                is_new = name not in names and (
                    name == shown(name) or shown(name) not in visible(names)
                )
                names = replaced(names, source, name) if is_new else names
    return names


@rule("select")
def select(input: Any, dim: Any, index: Any) -> Names:
    names = operand_names(input)
    return removed(names, [wrapped(dim, len(names))])


@rule("index_select")
def index_select(input: Any, dim: Any, index: Any, **_: Any) -> Names:
    names = operand_names(input)
    own = operand_names(index)
    return replaced(names, wrapped(dim, len(names)), *own) if any(own) else names


@rule("gather")
def gather(input: Any, dim: Any, index: Any, **_: Any) -> Names:
    names, own = operand_names(input), operand_names(index)
    at = wrapped(dim, len(names))
    if len(own) == len(names) > 0:
        # Along `dim`, the index may have a name of its own, which then replaces the input's.
        is_its_own = own[at] not in removed(names, [at])
        require_placed("the index", replaced(own, at, None) if is_its_own else own, names)
    return agreed(replaced(names, at, None) if own and own[at] else names, own)


@rule("take_along_dim")
def take_along_dim(input: Any, indices: Any, dim: Any = None, **_: Any) -> Names | None:
    return None if dim is None else gather(input, dim, indices)


@rule("take")
def take(input: Any, index: Any, **_: Any) -> Names:
    return operand_names(index)


@rule("masked_select")
def masked_select(input: Any, mask: Any, **_: Any) -> Names:
    broadcast(input, mask)
    return blank(1)


@rule("masked_scatter")
def masked_scatter(input: Any, mask: Any, *_: Any, **__: Any) -> Names:
    return broadcast(input, mask)


@rule("narrow")
def narrow(input: Any, dim: Any, start: Any, length: Any) -> Names:
    names = operand_names(input)
    at = wrapped(dim, len(names))
    return replaced(names, at, yielding(names[at])) if is_one(length) else names


rule("""
    index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce
""")(same_along)
rule("index_put put as_strided_scatter")(same)


@rule("select_scatter slice_scatter")
def embed(input: Any, src: Any, dim: Any = 0, *_: Any, **__: Any) -> Names:
    return operand_names(input)


@rule("diagonal_scatter")
def embed_diagonal(input: Any, src: Any, offset: int = 0, dim1: Any = 0, dim2: Any = 1) -> Names:
    return operand_names(input)
