"""Views, and operations that move, add or remove dimensions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..base import operand_names
from ..merging import names_behind, with_merges
from ..names import (
    Names,
    all_wrapped,
    blank,
    inserted,
    removed,
    replaced,
    widened,
    wrapped,
    yielding,
)
from ..sizes import is_one, is_same
from .table import rule


def listed(values: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The list in `f(1, 2)`, `f([1, 2])` or `f(keyword=[1, 2])`."""
    if not values:
        return next(iter(keywords.values()))
    return values[0] if isinstance(values[0], (tuple, list)) else values


@rule("permute")
def permute(input: Any, *dims: Any, **keywords: Any) -> Names:
    names = operand_names(input)
    return tuple([names[dim] for dim in listed(dims, keywords)])


@rule("transpose swapdims")
def transpose(input: Any, dim0: Any, dim1: Any, **_: Any) -> Names:
    names = operand_names(input)
    first, second = all_wrapped([dim0, dim1], len(names))
    return replaced(replaced(names, first, names[second]), second, names[first]) if names else ()


@rule("swapaxes")
def swapaxes(input: Any, axis0: Any, axis1: Any) -> Names:
    return transpose(input, axis0, axis1)


@rule("t Tensor.T Tensor.H")
def reverse(input: Any) -> Names:
    return operand_names(input)[::-1]


@rule("adjoint Tensor.mT Tensor.mH")
def matrix_transpose(input: Any) -> Names:
    names = operand_names(input)
    return names[:-2] + names[-2:][::-1]


@rule("movedim moveaxis")
def movedim(input: Any, source: Any, destination: Any) -> Names:
    names = operand_names(input)
    origins, targets = all_wrapped(source, len(names)), all_wrapped(destination, len(names))
    result = removed(names, origins)
    for target in range(len(names)):
        if target in targets:
            result = inserted(result, target, names[origins[targets.index(target)]])
    return result


@rule("rot90")
def rot90(input: Any, k: int = 1, dims: Any = (0, 1)) -> Names:
    """As after a flip, the rows are still the rows: the picture has turned within its frame."""
    return operand_names(input)


@rule("squeeze", reads_sizes=True)
def squeeze(input: Any, *dims: Any, dim: Any = None) -> Names:
    names = operand_names(input)
    chosen = listed(dims, {}) if dims else list(range(len(names))) if dim is None else dim
    return removed(names, [i for i in all_wrapped(chosen, len(names)) if input.shape[i] == 1])


@rule("unsqueeze")
def unsqueeze(input: Any, dim: Any) -> Names:
    names = operand_names(input)
    return inserted(names, wrapped(dim, len(names) + 1))


@rule("flatten")
def flatten(input: Any, start_dim: Any = 0, end_dim: Any = -1) -> Names:
    names = operand_names(input)
    start, end = all_wrapped([start_dim, end_dim], len(names))
    return names if start == end else names[:start] + (None,) + names[end + 1 :]


@rule("ravel")
def ravel(input: Any) -> Names:
    return flatten(input)


@rule("unflatten")
def unflatten(input: Any, dim: Any, sizes: Any) -> Names:
    names = operand_names(input)
    if len(sizes) == 1:
        return names
    return replaced(names, wrapped(dim, len(names)), *blank(len(sizes)))


def reshaped(input: Tensor, sizes: Any, wanted: Names | None) -> Names:
    """A dimension keeps its name if it has the same size, and the same product of sizes before it.
    One of size 1 does only if every size up to it is unchanged. The names become weak."""
    names, old, new = operand_names(input), list(input.shape), list(sizes)
    if not any(names) or any(is_same(size, 0) for size in old):
        return blank(len(new))
    known = math.prod([size for size in new if not is_same(size, -1)])
    new = [input.numel() // known if is_same(size, -1) else size for size in new]
    result: list[str | None] = []
    for j, size in enumerate(new):
        if is_one(size):
            is_unchanged = j < len(old) and all(is_same(old[i], new[i]) for i in range(j + 1))
            sources = [j] if is_unchanged else []
        else:
            before = math.prod(new[:j])
            sources = [i for i in range(len(old)) if is_same(old[i], size)]
            sources = [i for i in sources if is_same(math.prod(old[:i]), before)]
        result.append(yielding(names[sources[0]]) if sources else None)
    return with_merges(tuple(result), new, names, old, wanted)


@rule("Tensor.view reshape", reads_sizes=True)
def view(input: Any, *shape: Any, dtype: Any = None, **keywords: Any) -> Names:
    if shape and isinstance(shape[0], torch.dtype):
        dtype = shape[0]
    if dtype is None:
        sizes = listed(shape, keywords)
        return reshaped(input, sizes, names_behind(sizes))
    names = operand_names(input)
    return names if dtype.itemsize == input.dtype.itemsize else names[:-1] + (None,)


@rule("view_as reshape_as", reads_sizes=True)
def reshape_as(input: Any, other: Any) -> Names:
    names, is_alike = operand_names(input), other.ndim == input.ndim
    is_alike = is_alike and all(
        is_same(a, b) for a, b in zip(other.shape, input.shape, strict=True)
    )
    wanted = operand_names(other)
    return names if is_alike and wanted == names else reshaped(input, other.shape, wanted)


@rule("as_strided resize resize_as")
def by_sizes_alone(*_: Any, **__: Any) -> None:
    """Sizes do not say which dimension is which, even where they match."""
    return None


@rule("expand broadcast_to repeat tile")
def expand(input: Any, *sizes: Any, **keywords: Any) -> Names:
    return widened(operand_names(input), len(listed(sizes, keywords)))


@rule("repeat_interleave")
def repeat_interleave(input: Any, repeats: Any, dim: Any = None, **_: Any) -> Names:
    return flatten(input) if dim is None else operand_names(input)


@rule("flip fliplr flipud")
def flip(input: Any, *dims: Any, **_: Any) -> Names:
    return operand_names(input)


@rule("roll")
def roll(input: Any, shifts: Any, dims: Any = None) -> Names:
    return operand_names(input)


@rule("unfold")
def unfold(input: Any, dimension: Any, size: int, step: int) -> Names:
    return operand_names(input) + (None,)


@rule("diagonal")
def diagonal(input: Any, offset: int = 0, dim1: Any = 0, dim2: Any = 1) -> Names:
    names = operand_names(input)
    return removed(names, all_wrapped([dim1, dim2], len(names))) + (None,)


@rule("linalg.diagonal")
def last_diagonal(input: Any, *, offset: int = 0, dim1: Any = -2, dim2: Any = -1) -> Names:
    return diagonal(input, offset, dim1, dim2)


@rule("diag_embed")
def diag_embed(
    input: Any, offset: int = 0, first: int = -2, second: int = -1, **named: Any
) -> Names:
    names = operand_names(input)[:-1]
    places = all_wrapped([named.get("dim1", first), named.get("dim2", second)], len(names) + 2)
    return inserted(inserted(names, min(places)), max(places))


def at_least(names: Names, ndim: int) -> Names:
    if ndim == 3 and len(names) < 3:
        return widened(names, 2) + (None,)
    return widened(names, ndim)


def _at_least_rule(ndim: int) -> None:
    @rule(f"torch.atleast_{ndim}d")
    def each(*tensors: Any) -> list[Names]:
        return [at_least(operand_names(tensor), ndim) for tensor in listed(tensors, {})]


for _ndim in (1, 2, 3):
    _at_least_rule(_ndim)
