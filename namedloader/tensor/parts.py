"""The one way to take a tensor apart, into plain data and metadata, and to join them again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import PARAMETER_FLAG, has_own_dispatch, subclasses_disabled
from . import native
from .base import NAMES_ATTRIBUTE, HasNames, adopt, alias, operand_names
from .names import Names

Attributes = dict[str, object]

# Types with no behaviour or metadata of their own.
PLAIN_TYPES: set[type[Tensor]] = {Tensor, torch.nn.Parameter}

_attributes = attrgetter("__dict__")  # Faster than vars().


class TensorMetadata(NamedTuple):
    """All that a tensor is beside its data. Unless `cls` is a NamedTensor, names are native."""

    cls: type[Tensor] = Tensor
    names: Names | None = None
    attributes: Attributes | None = None

    def of_a_result(self) -> TensorMetadata:
        """For a tensor computed from this one, which is no parameter even if this one is."""
        cls = Tensor if self.cls in PLAIN_TYPES else self.cls
        if self.attributes and issubclass(cls, HasNames):
            kept = {key: value for key, value in self.attributes.items() if key != PARAMETER_FLAG}
            return TensorMetadata(cls, self.names, kept or None)
        return TensorMetadata(cls, self.names, self.attributes)


def metadata_of(tensor: Tensor) -> TensorMetadata:
    attributes = tensor.__dict__
    if not isinstance(tensor, HasNames):
        names = native.names(tensor) if native.has_names(tensor) else None
        return TensorMetadata(type(tensor), names, dict(attributes) if attributes else None)
    if has_only_names(tensor):
        return TensorMetadata(type(tensor), tensor._names)
    with subclasses_disabled():
        names = operand_names(tensor)
    others = {key: value for key, value in attributes.items() if key != NAMES_ATTRIBUTE}
    return TensorMetadata(type(tensor), names, others or None)


def plain_data(tensor: Tensor) -> Tensor:
    """`tensor` without names, over the same memory and in the same autograd graph."""
    if isinstance(tensor, HasNames):
        with subclasses_disabled():
            return alias(tensor)
    if not is_dynamo_compiling() and native.has_names(tensor):
        return native.stripped(tensor)
    return tensor


def with_metadata(fresh: Tensor, metadata: TensorMetadata) -> Tensor:
    """Put `metadata` on an unnamed tensor that nobody else holds."""
    cls, names, attributes = metadata
    if issubclass(cls, HasNames):
        fresh = adopt(cls, fresh, names)
    else:
        if cls is not Tensor:
            fresh = _as_type(fresh, cls)
        if names is not None:
            native.attach(fresh, names)
    if attributes:
        # A subclass may have made its own, as one that moves metadata to the device would.
        fresh.__dict__.update(attributes | fresh.__dict__)
    return fresh


def _as_type(fresh: Tensor, cls: type[Tensor]) -> Tensor:
    if cls in PLAIN_TYPES:
        fresh.__class__ = cls
        return fresh
    if type(fresh) is not Tensor:  # The subclass has seen to it.
        return fresh
    if not (fresh.requires_grad and fresh.is_leaf):
        return fresh.as_subclass(cls)
    with subclasses_disabled():
        return fresh.detach().as_subclass(cls).requires_grad_()


def transformed(tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `copy` to the unnamed data, and restore names, attributes and type."""
    data = plain_data(tensor)
    result = copy(data)
    return tensor if result is data else with_metadata(result, metadata_of(tensor).of_a_result())


def is_foreign(tensor: Tensor) -> bool:
    """Whether `tensor` is of another library's subclass."""
    return type(tensor) not in PLAIN_TYPES and not isinstance(tensor, HasNames)


def library_class(tensor: Tensor) -> type[Tensor] | None:
    """Return the class that it has from another library, whether it is named or not."""
    if isinstance(tensor, HasNames):
        return tensor._library
    return type(tensor) if is_foreign(tensor) else None


def can_be_named(tensor: Tensor) -> bool:
    """A subclass that wraps other tensors, as DTensor does, has no memory for a named view."""
    return not (is_foreign(tensor) and has_own_dispatch(type(tensor)))


def is_tv_tensor(value: object, kind: str = "TVTensor") -> bool:
    """Whether it has one of the types by which torchvision's transforms tell what to do."""
    return isinstance(value, getattr(sys.modules.get("torchvision.tv_tensors"), kind, ()))


def has_only_names(tensor: Tensor) -> bool:
    """Whether it has no attribute beside its names, if it is a NamedTensor, or none at all."""
    attributes = tensor.__dict__
    if isinstance(tensor, HasNames):
        return len(attributes) == 1 and NAMES_ATTRIBUTE in attributes
    return not attributes


def have_same_attributes(tensors: Iterable[Tensor], expected: list[Attributes]) -> bool:
    """`expected` has those of each tensor of one sample. `tensors` goes sample by sample."""
    if not any(expected):
        return not any(map(_attributes, tensors))
    found = list(map(_attributes, tensors))
    return found == expected * (len(found) // len(expected))
