"""Gets at the whole batch behind a tensor inside `torch.vmap` or `torch.func.grad`."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from .._torch_private import mapped_dimension
from .carriers import own_names
from .named_tensor import NamedTensor
from .names import agreed, without_repeats
from .parts import TensorMetadata, metadata_of, plain_data
from .pickling import reduce_tensor


def is_wrapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _unwrapped(tensor: Tensor) -> tuple[Tensor, list[int | None]]:
    """The underlying tensor, and for each of its dimensions the vmap level that maps it."""
    levels: list[int | None] = [None] * tensor.ndim
    while is_wrapped(tensor):
        if (mapped := mapped_dimension(tensor)) is not None:
            level, place = mapped
            levels.insert(place, level)
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor, levels


def vmap_levels(value: Any) -> list[int]:
    """The levels that map any tensor in `value`, outermost first, so each gets one name."""
    found: set[int] = set()

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not issubclass(type(item), Tensor):
                return None
            found.update(level for level in _unwrapped(item)[1] if level is not None)
            self.pending.append(vars(item))
            return id(item)

        pending: list[Any]

    finder = Finder(io.BytesIO())
    finder.pending = [value]
    for item in finder.pending:
        finder.dump(item)
    return sorted(found)


def reduce_wrapped(tensor: Tensor, all_levels: list[int]) -> Any:
    """Call with transforms suspended."""
    whole, levels = _unwrapped(tensor)
    mapped = sorted(level for level in levels if level is not None)
    own = [i for i, level in enumerate(levels) if level is None]
    # vmap hides the names of its inputs, but the tensor underneath still has them.
    inner_names = agreed(own_names(tensor), tuple(own_names(whole)[i] for i in own))
    names = without_repeats((*(f"vmap{all_levels.index(level)}" for level in mapped), *inner_names))
    data = plain_data(whole).permute([*map(levels.index, mapped), *own])
    inner, outer = metadata_of(tensor).of_a_result(), metadata_of(whole).of_a_result()
    attributes = (outer.attributes or {}) | (inner.attributes or {}) or None
    carriers = [metadata.cls for metadata in (inner, outer) if metadata.names is not None]
    if not (carriers or mapped):
        return reduce_tensor(data.detach(), TensorMetadata(Tensor, None, attributes))
    return reduce_tensor(
        data.detach(), TensorMetadata(carriers[0] if carriers else NamedTensor, names, attributes)
    )
