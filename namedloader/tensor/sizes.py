"""Comparing sizes that a compiler may have made symbolic, without pinning them to a value."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_compiling


def is_same(ours: Any, theirs: Any) -> bool:
    if not is_compiling():
        return bool(ours == theirs)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return statically_known_true(ours == theirs)


def is_one(size: Any) -> bool:
    return is_same(size, 1)
