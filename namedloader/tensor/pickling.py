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
from .base import NAMES_ATTRIBUTE
from .carriers import (
    NATIVE,
    PLAIN_TYPES,
    attach_names,
    carrier_of,
    names_of,
    plain_data,
    transformed,
)
from .named_tensor import NamedTensor
from .names import Names, validated

FORMAT_VERSION = 1

# The arguments of `dressed` after the data: type, carrier, names, requires_grad and attributes.
Traits = tuple[Any, Any, Names | None, bool, dict[str, Any] | None]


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
_TYPES: dict[str, Any] = {
    "tensor": Tensor,
    "parameter": torch.nn.Parameter,
    "portable": PortableTensor,
}
_TYPE_LABELS = {cls: label for label, cls in _TYPES.items()}


def portable(fresh: Tensor) -> Tensor:
    allow_in_compiled_graphs([PortableTensor])
    fresh.__class__ = PortableTensor
    return fresh


def traits_of(tensor: Tensor) -> Traits:
    """All that is not data about a tensor of torch's or our own types."""
    cls, carrier, attributes = type(tensor), carrier_of(tensor), dict(vars(tensor))
    with subclasses_disabled():
        requires_grad = tensor.requires_grad
    if carrier is None:
        return _TYPE_LABELS[cls], None, None, requires_grad, attributes or None
    label = _TYPE_LABELS[cls] if carrier == NATIVE else "tensor"
    attributes.pop(NAMES_ATTRIBUTE, None)
    stored_carrier = "named" if carrier is NamedTensor else carrier
    return label, stored_carrier, names_of(tensor), requires_grad, attributes or None


def dressed(
    fresh: Tensor, label: str, carrier: Any, names: Any, requires_grad: bool, attributes: Any
) -> Tensor:
    """The inverse of `traits_of`, on a plain tensor that nobody else holds."""
    if requires_grad:
        fresh.requires_grad_()
    tensor = attach_names(fresh, NamedTensor if carrier == "named" else carrier, names)
    if attributes:
        vars(tensor).update(attributes)
    if isinstance(tensor, NamedTensor):
        if label == "parameter":  # It had native names, which this torch lacks.
            vars(tensor)[PARAMETER_FLAG] = True
    elif label != "tensor":
        tensor.__class__ = _TYPES[label]
    return tensor


def detached_data(tensor: Tensor) -> Tensor:
    """An exact Tensor with nothing that one of torch's reducers would refuse or drop."""
    with subclasses_disabled():
        data = Tensor.detach(plain_data(tensor))
    return data.resolve_conj().resolve_neg() if data.layout is torch.strided else data


def needs_our_reducer(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and (
        carrier_of(tensor) is not None or bool(vars(tensor)) or _is_stored_as_bytes(tensor)
    )


def _is_stored_as_bytes(tensor: Tensor) -> bool:
    strided = tensor.layout is torch.strided and not tensor.is_nested
    return strided and not tensor.is_meta and needs_untyped_storage(tensor.dtype)


def reduce_tensor(tensor: Tensor, traits: Traits | None = None) -> tuple[Any, tuple[Any, ...]]:
    data, layout = detached_data(tensor), None
    if _is_stored_as_bytes(data):
        layout = (data.dtype, data.storage_offset(), tuple(data.shape), data.stride())
        data = data.new_empty(0, dtype=torch.uint8).set_(data.untyped_storage())
    return restore_tensor, (FORMAT_VERSION, data, layout, *(traits or traits_of(tensor)))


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
    if carrier is not None:
        is_subclass = isinstance(carrier, type) and issubclass(carrier, NamedTensor)
        if not (is_subclass or carrier in ("named", NATIVE)):
            raise pickle.UnpicklingError(f"the stored tensor's type {carrier!r} is not known.")
        names = validated(names, data.ndim)
    return dressed(data, label, carrier, names, requires_grad, attributes)


restore_tensor.__module__ = "namedloader.serialization"
torch.serialization.add_safe_globals([restore_tensor])
