"""Names that come back after `x.reshape(-1, d)` and then `view(x.shape)`.

The merged dimension shows no name, but bears a mark that lists those it was made of. The mark holds
no sizes, or compiled code would be compiled again for each. So it takes the very `shape` of a
tensor with those names to say where to split.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from .names import MERGED, Name, Names, is_mark, visible, yielding

_MOST_SHAPES = 32


class _Recent(threading.local):
    """A torch.Size takes neither an attribute nor a weak reference."""

    def __init__(self) -> None:
        self.shapes: deque[tuple[torch.Size, Names | None]] = deque(maxlen=_MOST_SHAPES)


RECENT = _Recent()


def names_behind(shape: object) -> Names | None:
    """Those of the tensor whose `shape` this is."""
    if is_compiling():
        return None
    for known, names in RECENT.shapes:
        if known is shape:
            return names
    return None


def _span(sizes: Sequence[int], before: int, size: int) -> slice:
    """The dimensions that make up one of `size`, after dimensions whose product is `before`."""
    products = [math.prod(sizes[:i]) for i in range(len(sizes) + 1)]
    if before not in products or before * size not in products:
        return slice(0)
    return slice(products.index(before), products.index(before * size))


def _mark(names: Names) -> Name:
    return f"{MERGED}{visible(names)}" if len(names) > 1 and any(visible(names)) else None


def with_merges(
    result: Names, new: Sequence[int], names: Names, old: Sequence[int], wanted: Names | None
) -> Names:
    """Complete the `result` of reshaping from `old` to `new`, which is the shape of `wanted`."""
    if is_compiling():
        return result
    found = list(result)
    for j, size in enumerate(new):
        found[j] = found[j] or _mark(names[_span(old, math.prod(new[:j]), size)])
    if wanted is not None and len(wanted) == len(new):
        for i, name in enumerate(names):
            span = _span(new, math.prod(old[:i]), old[i])
            if name is not None and name == _mark(wanted[span]):
                found[span] = map(yielding, visible(wanted[span]))
    return tuple(found)


def without_marks(answer: Any) -> Any:
    """Of a rule's answer."""
    if isinstance(answer, list):
        return [without_marks(each) for each in answer]
    if isinstance(answer, tuple):
        return tuple([None if is_mark(name) else name for name in answer])
    return answer
