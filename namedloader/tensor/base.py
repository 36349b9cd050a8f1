"""Where a NamedTensor keeps its names, for the code that the class itself depends on."""

from __future__ import annotations

import functools
from typing import TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from .._torch_private import is_fake
from .names import Names, blank

NAMES_ATTRIBUTE = "_names"


class HasNames(Tensor):
    # None on a tensor that torch made for us, as by as_subclass().
    _names: Names | None = None
    # The class of another library that it also has, such as torchvision's Mask.
    _library: type[Tensor] | None = None


Named = TypeVar("Named", bound=HasNames)


def operand_names(value: object) -> Names:
    """The names of an operation's argument: all None for a plain tensor, none for a number."""
    if not isinstance(value, Tensor):
        return ()
    if isinstance(value, HasNames):
        names = value._names
        if names is not None and len(names) == value.ndim:
            return names
    return blank(value.ndim)


def as_named(cls: type[Named], tensor: Tensor, names: Names | None) -> Named:
    """A new object over `tensor`'s memory. Call with subclasses disabled."""
    result = alias(tensor, cls)
    result._names = names  # type: ignore[attr-defined]
    return result  # type: ignore[return-value]


def adopt(cls: type[Named], fresh: Tensor, names: Names | None) -> Named:
    """Turn a tensor that nobody else holds into `cls`. Unlike an alias, a leaf stays a leaf."""
    if is_dynamo_compiling():
        return as_named(cls, fresh, names)
    fresh.__class__ = cls if type(fresh) is Tensor else _class_for(fresh, cls)
    fresh._names = names  # type: ignore[attr-defined]
    return fresh  # type: ignore[return-value]


def alias(tensor: Tensor, cls: type[Tensor] = Tensor) -> Tensor:
    """`tensor` as `cls`, without attributes. Call with subclasses disabled."""
    if is_dynamo_compiling():
        # Dynamo's as_subclass takes neither Tensor itself nor a value reached by attribute, as x.T.
        view: Tensor = torch.ops.aten.alias.default(tensor)
        return view if cls is Tensor else view.as_subclass(cls)
    if is_exporting():  # Its stand-ins refuse as_subclass.
        stand_in: Tensor = torch.ops.aten.alias.default(tensor)
        stand_in.__class__ = _class_for(stand_in, cls)
        return stand_in
    if is_dense(tensor):
        return tensor.as_subclass(cls)
    # as_subclass needs a view, which sparse tensors lack.
    result = Tensor.clone(tensor) if tensor.requires_grad else Tensor.detach(tensor)
    result.__class__ = cls
    return result


def is_adoptable(result: Tensor) -> bool:
    """Whether it is plain, or stands in for a plain tensor while `torch.export` runs."""
    return type(result) is Tensor or (
        not is_dynamo_compiling() and is_exporting() and is_fake(result)
    )


def _class_for(tensor: Tensor, cls: type[Tensor]) -> type[Tensor]:
    return _joined(cls, type(tensor)) if is_fake(tensor) else cls


@functools.cache
def _joined(cls: type[Tensor], fake: type[Tensor]) -> type[Tensor]:
    if issubclass(cls, fake) or issubclass(fake, cls):
        return cls if issubclass(cls, fake) else fake
    return type(cls.__name__, (cls, fake), {})


def is_dense(tensor: Tensor) -> bool:
    """Whether sizes and strides describe it. Call with subclasses disabled."""
    return tensor.layout is torch.strided and not tensor.is_nested
