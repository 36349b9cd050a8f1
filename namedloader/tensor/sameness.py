"""Compares two values that may hold tensors and arrays."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from torch import Tensor

from .._torch_private import subclasses_disabled
from .containers import attributes_of, items_of, kind_of
from .parts import plain_data


def is_same(ours: Any, theirs: Any) -> bool:
    """Whether both hold the same data. NaN equals NaN."""
    if ours is theirs:
        return True
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        with subclasses_disabled():
            a, b = plain_data(ours).to_dense(), plain_data(theirs).to_dense()
            return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, (np.ndarray, np.generic, float)):
        return np.array_equal(ours, theirs, equal_nan=np.asarray(ours).dtype.kind in "fc")
    if (kind := kind_of(ours)) is not None:
        mine, others = dict(items_of(ours, kind)), dict(items_of(theirs, kind))
        return mine.keys() == others.keys() and all(is_same(mine[k], others[k]) for k in mine)
    try:
        if ours == theirs:
            return True
    except (ValueError, RuntimeError, TypeError):  # It compares element by element.
        return pickle.dumps(ours) == pickle.dumps(theirs)
    held = attributes_of(ours)
    has_own_equality = any("__eq__" in vars(cls) for cls in type(ours).__mro__[:-1])
    return not has_own_equality and bool(held) and is_same(held, attributes_of(theirs))
