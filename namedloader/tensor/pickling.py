"""How a tensor with names or attributes is pickled.

Stored files call `namedloader.serialization.restore_tensor` by that path and with these arguments,
so both are fixed for good. A change needs a new FORMAT_VERSION, and the old ones must still load.
"""

from __future__ import annotations

import copy
import pickle
from typing import Any

import torch
from torch import Tensor

from .._torch_private import (
    PARAMETER_FLAG,
    allow_in_compiled_graphs,
    needs_untyped_storage,
    no_torch_function,
    subclasses_disabled,
)
from . import native
from .base import is_dense
from .merging import without_marks
from .named_tensor import NamedTensor
from .names import firm, validated, visible, yielding
from .parts import PLAIN_TYPES, TensorMetadata, metadata_of, plain_data, transformed, with_metadata
from .subclasses import named_class

FORMAT_VERSION = 1
_YIELDING_NAMES = "_yielding_names"

# What `__reduce__` returns: a function, its arguments, and perhaps more.
Reduction = tuple[Any, ...]


class FormatError(RuntimeError):
    """Stored data comes from a later release."""


class PortableTensor(Tensor):
    """Native names or attributes on their way through a stock loader, which would refuse or drop
    them. It only knows how to pickle and pin itself: operations on it give exact tensors."""

    __torch_function__ = no_torch_function

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_tensor(self)

    def pin_memory(self, *args: Any) -> Tensor:
        return portable(transformed(self, lambda data: Tensor.pin_memory(data, *args)))

    def detach(self) -> Tensor:
        # nn.Parameter insists that a subclass survives this.
        return portable(Tensor.detach(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, args = reduce_tensor(self)
        return rebuild(*copy.deepcopy(args, memo))

    def __format__(self, format_spec: str) -> str:
        return format(self.as_subclass(Tensor), format_spec)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


PLAIN_TYPES.add(PortableTensor)
_TYPES: dict[str, type[Tensor]] = {
    "tensor": Tensor,
    "parameter": torch.nn.Parameter,
    "portable": PortableTensor,
}
_TYPE_LABELS = {cls: label for label, cls in _TYPES.items()}


def portable(fresh: Tensor) -> Tensor:
    allow_in_compiled_graphs([PortableTensor])
    fresh.__class__ = PortableTensor
    return fresh


def detached_data(tensor: Tensor) -> Tensor:
    """An exact Tensor with nothing that one of torch's reducers would refuse or drop."""
    with subclasses_disabled():
        data = Tensor.detach(plain_data(tensor))
    return data.resolve_conj().resolve_neg() if data.layout is torch.strided else data


def needs_our_reducer(tensor: Tensor) -> bool:
    """Whether it is of one of torch's types, and yet torch's own pickle would fail it."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    _, names, attributes = metadata_of(tensor)
    return names is not None or attributes is not None or _is_stored_as_bytes(tensor)


def is_lazy(tensor: Tensor) -> bool:
    """Whether it has a pending conjugation or negation, which its bytes do not show."""
    return tensor.layout is torch.strided and (tensor.is_conj() or tensor.is_neg())


def _is_stored_as_bytes(tensor: Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_meta and needs_untyped_storage(tensor.dtype)


def reduce_tensor(tensor: Tensor, metadata: TensorMetadata | None = None) -> Reduction:
    """For a tensor of torch's or our own types. It is stored with `metadata`, or its own."""
    cls, names, attributes = metadata or metadata_of(tensor)
    data, layout = detached_data(tensor), None
    if _is_stored_as_bytes(data):
        layout = (data.dtype, data.storage_offset(), tuple(data.shape), data.stride())
        data = data.new_empty(0, dtype=torch.uint8).set_(data.untyped_storage())
    carrier: str | type[Tensor] | None
    if issubclass(cls, NamedTensor):
        label, carrier = "tensor", "named" if cls is NamedTensor else cls._library or cls
    else:
        label, carrier = _TYPE_LABELS[cls], None if names is None else "native"
    names = without_marks(names)
    if names is not None and firm(names) != names:
        # To a reader that knows no such names, they are none.
        names, attributes = firm(names), {**(attributes or {}), _YIELDING_NAMES: visible(names)}
    with subclasses_disabled():
        stored = (data, layout, label, carrier, names, tensor.requires_grad, attributes)
    return restore_tensor, (FORMAT_VERSION, *stored)


def restore_tensor(version: int, *contents: Any) -> Tensor:
    if version != FORMAT_VERSION:
        raise FormatError(
            f"this data is in namedloader's format {version}, but this release reads only "
            f"format {FORMAT_VERSION}. Upgrade namedloader to load it."
        )
    data, layout, label, carrier, names, requires_grad, attributes = contents
    if layout is None:
        data = data.detach()
    else:
        dtype, *geometry = layout
        data = data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *geometry)
    if carrier is None or (carrier == "native" and native.AVAILABLE):
        cls = _TYPES[label]
    else:
        cls = NamedTensor if carrier in ("named", "native") else carrier
        if not (isinstance(cls, type) and issubclass(cls, Tensor)):
            raise pickle.UnpicklingError(f"the stored tensor's type {carrier!r} is not known.")
        cls = cls if issubclass(cls, NamedTensor) else named_class(cls)
        if label == "parameter":  # It had native names, which this torch lacks.
            attributes = {**(attributes or {}), PARAMETER_FLAG: True}
    if requires_grad:
        data.requires_grad_()
    names = None if carrier is None else validated(names, data.ndim, known=names)
    if names is not None and attributes and _YIELDING_NAMES in attributes:
        attributes = dict(attributes)
        others = validated(listed := attributes.pop(_YIELDING_NAMES), data.ndim, known=listed)
        names = tuple(name or yielding(other) for name, other in zip(names, others, strict=True))
    return with_metadata(data, TensorMetadata(cls, names, attributes))


def _reduce_named(tensor: NamedTensor, protocol: int) -> Reduction:
    # A loss in a checkpoint has no name to keep, and should not need this package to be read.
    # torch.save asks for protocol 2, while pickle, copy and multiprocessing ask for later ones.
    if (
        protocol == torch.serialization.DEFAULT_PROTOCOL
        and not tensor.ndim
        and metadata_of(tensor) == TensorMetadata(NamedTensor, ())
    ):
        data = detached_data(tensor).requires_grad_(tensor.requires_grad)
        return tuple(data.__reduce_ex__(protocol))
    return reduce_tensor(tensor)


restore_tensor.__module__ = "namedloader.serialization"
torch.serialization.add_safe_globals([restore_tensor])
# Set here rather than in the class, since restoring a tensor needs the class.
NamedTensor.__reduce_ex__ = _reduce_named  # type: ignore[method-assign, assignment]
