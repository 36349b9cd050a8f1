"""Names on the tensor subclasses of other libraries, such as torchvision's and MONAI's.

A named one has a class that derives from both the library's class and `NamedTensor`. The library
runs each operation and decides the result's type and metadata, and our rules decide the result's
names.

The names are kept in the class, so there is one class for each tuple of names. The instance's
`__dict__` thus belongs to the library alone, which may copy or replace it. And a library that wraps
a result in the type of its input, as torchvision's transforms do, gives that result the input's
names.
"""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import subclasses_disabled
from .base import HasNames, alias, operand_names
from .dispatch import Args, Kwargs, converted, dispatch, names_of_output, plan, subscript
from .named_tensor import NamedTensor
from .names import Names
from .parts import can_be_named, library_class
from .rules import OPERATIONS, PLAIN
from .rules.table import METHODS

# These concern the tensor object itself, and not only its values.
_ABOUT_THE_OBJECT = frozenset(
    {"__get__", "__set__", "__setitem__", "_is_view"}
    | {"backward", "grad", "register_hook", "retain_grad"}
)


@functools.cache
def named_class(library: type[Tensor], names: Names | None = None) -> type[NamedTensor]:
    """Return the class of a `library` tensor with these names."""
    if names is not None:
        base = named_class(library)
        return _made(base.__name__, (base,), {"_class_names": names})
    # The library's own versions of these methods make their results without `__torch_function__`.
    bases = [cls for cls in library.__mro__ if cls not in Tensor.__mro__]
    methods = {name: _method(name) for name in METHODS if any(name in vars(cls) for cls in bases)}
    members: dict[str, Any] = {
        "_library": library,
        "_class_names": None,
        "_names": property(_names, _set_names),
        "_with_names": _with_names,
        "__torch_function__": classmethod(_torch_function),
        "__reduce_ex__": NamedTensor.__reduce_ex__,
    }
    return _made(f"Named{library.__name__}", (library, NamedTensor), methods | members)


def _made(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type[NamedTensor]:
    made = _metaclass(type(bases[0]))(name, bases, {"__module__": "namedloader", **members})
    return cast("type[NamedTensor]", made)


@functools.cache
def _metaclass(theirs: type) -> type:
    """These classes cannot be imported, so their metaclass tells pickle how to make them again."""
    if theirs in copyreg.dispatch_table:
        return theirs
    ours = type("NamedSubclassType", (theirs,), {})
    copyreg.pickle(ours, _reduced)
    return ours


def _reduced(cls: Any) -> tuple[Any, ...]:
    return named_class, (cls._library, cls._class_names)


def _names(tensor: Any) -> Names | None:
    names: Names | None = tensor._class_names
    return names


def _set_names(tensor: Any, names: Names | None) -> None:
    tensor.__class__ = named_class(tensor._library, names and tuple(names))


def _with_names(tensor: Any, names: Names) -> Tensor:
    return as_class(tensor, named_class(tensor._library, names))


def as_class(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """Return a view of another class, with the same attributes."""
    with subclasses_disabled():
        view = alias(tensor, cls)
    vars(view).update(vars(tensor))
    return view


def _method(name: str) -> Callable[..., object]:
    def call(tensor: Tensor, *args: object, **kwargs: object) -> object:
        return getattr(tensor, name)(*args, **kwargs)

    return lambda *args, **kwargs: _run(getattr(Tensor, name), call, args, kwargs)


def _torch_function(cls: type, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if is_dynamo_compiling():
        return dispatch(NamedTensor, func, (NamedTensor,), args, kwargs)
    operation, name = OPERATIONS.get(func), getattr(func, "__name__", "")
    if operation is None:
        is_in_place = name in _ABOUT_THE_OBJECT or (name.endswith("_") and name[:2] != "__")
    else:
        is_in_place = operation.in_place or name == "__setitem__"
    if is_in_place or kwargs.get("out") is not None:  # The target keeps its type and its metadata.
        return NamedTensor.__torch_function__(func, (NamedTensor,), args, kwargs)
    return _run(func, func, args, kwargs)


def _run(func: Any, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Let the library `call` the operation on its own types. `func`'s rule names the result."""
    operation, answer, originals = OPERATIONS.get(func), None, dict[int, Tensor]()

    def unnamed(tensor: Tensor) -> Tensor:
        if isinstance(tensor, HasNames):
            view = alias(tensor, tensor._library or Tensor)
            if tensor._library is not None:
                view.__dict__ = tensor.__dict__
            originals[id(view)] = tensor
            return view
        originals[id(tensor)] = tensor
        return tensor

    def named(result: Any, index: int = 0) -> Any:
        if isinstance(result, (tuple, list)) and any(isinstance(item, Tensor) for item in result):
            return type(result)([named(item, at) for at, item in enumerate(result)])
        if not isinstance(result, Tensor) or not can_be_named(result):
            return result
        names, original = names_of_output(answer, index, result.ndim), originals.get(id(result))
        if isinstance(original, HasNames) and operand_names(original) == names:
            return original
        if (library := library_class(result)) is not None:
            return as_class(result, named_class(library, names))
        view: Any = alias(result, NamedTensor)
        view._names = names
        return view

    with subclasses_disabled():
        if operation is not None:
            if operation.is_subscript and isinstance(args[1], dict):
                args = (args[0], subscript(operand_names(args[0]), args[1]), *args[2:])
            dims, answer, _ = plan(operation, args, kwargs)
            args, kwargs = (args, kwargs) if dims is None else dims.applied(args, kwargs)
        views, keywords = converted((args, kwargs), unnamed)
    result = call(*views, **keywords)
    with subclasses_disabled():
        return result if isinstance(answer, str) and answer == PLAIN else named(result)
