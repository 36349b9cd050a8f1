"""Torch's own named tensors, which exist up to 2.12. No other module knows how they work."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch_private import TensorBase
from .names import Names

# Asked of the C base class, which compat.enable() leaves alone.
AVAILABLE: bool = hasattr(TensorBase, "has_names")


def has_names(tensor: Tensor) -> bool:
    return AVAILABLE and bool(TensorBase.has_names(tensor))


def names(tensor: Any) -> Names:
    return tuple(tensor.names)


def stripped(tensor: Tensor) -> Tensor:
    view: Tensor = TensorBase.rename(tensor, None)
    return view


def attach(tensor: Tensor, names: Names) -> None:
    TensorBase.rename_(tensor, names)


def any_has_names(tensors: Sequence[Tensor]) -> bool:
    return AVAILABLE and any(map(TensorBase.has_names, tensors))


def are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether all have the same names and sizes, as far as `concatenated` would not object."""
    if tensors[0].ndim == 1 and tensors[0].numel():  # Reading names is slow, and not needed here.
        return all(map(TensorBase.has_names, tensors)) and len(set(map(Tensor.numel, tensors))) == 1
    signatures = list(map(attrgetter("names", "shape"), tensors))
    return signatures.count(signatures[0]) == len(tensors)


def concatenated(tensors: Any, out: Tensor | None = None) -> Tensor:
    """A plain result. Unlike `stack`, `cat` accepts names, which spares stripping each tensor."""
    joined: Tensor = TensorBase.rename_(torch.cat(tensors, out=out), None)
    return joined
