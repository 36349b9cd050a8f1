"""Opt-in: the named-tensor spellings that torch 2.13 removed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _torch_private
from .tensor import native
from .tensor.base import adopt
from .tensor.carriers import named, names_of, own_names
from .tensor.dispatch import Native, mentions_name, resolved
from .tensor.named_tensor import NamedTensor
from .tensor.names import NamingError, firm, validated
from .tensor.parts import is_foreign
from .tensor.plans import CALLERS, caller
from .tensor.rules.table import FUNCTIONS, OPERATIONS, Operation

__all__ = ["enable"]

_FACTORIES = ("empty", "full", "ones", "rand", "randn", "tensor", "zeros")


def enable() -> None:
    """Let code written for native names run on torch 2.13 and later.

    This patches torch for the rest of the process, and for the processes it starts with
    ``multiprocessing``. It does nothing on torch up to 2.12, or when called again.
    """
    if native.AVAILABLE or Native.is_imitated:
        return
    Native.is_imitated = True
    _patch_tensor()
    _patch_unflatten_module()
    for name in _FACTORIES:
        _replace(torch, name, _accepting_names(getattr(torch, name)))
    for (namespace, name), operation in FUNCTIONS.items():
        function = getattr(namespace, name)
        # Functions written in Python reach __torch_function__ with the name intact.
        if operation.dim_keywords and isinstance(function, type(len)):
            _replace(namespace, name, _accepting_named_dims(function, operation))
    _torch_private.send_to_child_processes("namedloader", _EnableOnArrival())


class _EnableOnArrival:
    def __reduce__(self) -> Any:
        return _arrive, ()


def _arrive() -> _EnableOnArrival:
    enable()
    return _EnableOnArrival()


class _StandIn:
    """Equal to the function that it replaces, which is what `__torch_function__` is still given.

    Other libraries and torch's default device look that up in tables built from `torch.cat` and
    the like, before this patch or after it.
    """

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._call = original, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])


def _replace(namespace: Any, name: str, call: Callable[..., Any]) -> None:
    original = getattr(namespace, name)
    stand_in = _StandIn(original, call)
    vars(stand_in).update(__module__=namespace.__name__, __qualname__=name)  # For pickle.
    _torch_private.register_function_alias(stand_in, original)
    setattr(namespace, name, stand_in)


def _replace_method(name: str, method: Callable[..., Any]) -> None:
    original = getattr(Tensor, name)
    OPERATIONS[method] = OPERATIONS[original]
    CALLERS[method] = caller(OPERATIONS[method], method)
    setattr(Tensor, name, functools.update_wrapper(method, original))


def _patch_unflatten_module() -> None:
    plain_init = torch.nn.Unflatten.__init__

    @functools.wraps(plain_init)
    def init(self: Any, dim: Any, unflattened_size: Any) -> None:
        if isinstance(dim, str):
            torch.nn.Module.__init__(self)
            self.dim, self.unflattened_size = dim, unflattened_size
        else:
            plain_init(self, dim, unflattened_size)

    torch.nn.Unflatten.__init__ = init  # type: ignore[method-assign]


def _accepting_names(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def create(*args: Any, names: Any = None, **kwargs: Any) -> Any:
        tensor = factory(*args, **kwargs)
        data = args[0] if args else kwargs.get("data")
        if (
            factory.__name__ == "tensor"
            and isinstance(data, NamedTensor)
            and any(firm(own_names(data)))
        ):
            if names is not None and tuple(names) != data.names:
                raise NamingError(f"the data has names {data.names}, not {names}. Use rename().")
            names = data.names
        if names is None:
            return tensor
        return _named_in_place(tensor, validated(names, tensor.ndim))

    return create


def _accepting_named_dims(function: Callable[..., Any], operation: Operation) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(map(mentions_name, args)) or any(map(mentions_name, kwargs.values())):
            if operation.name == "flatten":
                tensor = args[0] if args else kwargs.pop("input")
                return _as_named(tensor).flatten(*args[1:], **kwargs)
            args, kwargs = resolved(operation, args, kwargs)
        return function(*args, **kwargs)

    return call


def _as_named(tensor: Tensor) -> NamedTensor:
    return tensor if isinstance(tensor, NamedTensor) else named(tensor, names_of(tensor))


def _named_in_place(tensor: Tensor, names: Any) -> Any:
    if is_foreign(tensor):
        raise TypeError(f"cannot name a {type(tensor).__name__}: its own metadata would be lost.")
    if type(tensor) is torch.nn.Parameter:
        vars(tensor)[_torch_private.PARAMETER_FLAG] = True
    return adopt(NamedTensor, tensor, names)


def _patch_tensor() -> None:
    def on_named_view(method: str) -> Callable[..., Any]:
        def call(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(_as_named(self), method)(*args, **kwargs)

        return call

    def rename_(self: Tensor, /, *names: Any, **mapping: Any) -> Any:
        if names == (None,) and not mapping:
            return self
        return _named_in_place(self, _as_named(self).rename(*names, **mapping).names)

    def set_names(self: Tensor, names: Any) -> None:
        if names is not None:
            _named_in_place(self, validated(names, self.ndim))

    def rename(self: Tensor, /, *names: Any, **mapping: Any) -> Any:
        if names == (None,) and not mapping:  # Common in old code, and valid on any subclass.
            return self.view_as(self)
        return _as_named(self).rename(*names, **mapping)

    plain_flatten: Any = Tensor.flatten
    plain_unflatten: Any = Tensor.unflatten

    def flatten(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 or "out_dim" in kwargs:
            return _as_named(self).flatten(*args, **kwargs)
        return plain_flatten(self, *args, **kwargs)

    def unflatten(self: Tensor, dim: Any, sizes: Any) -> Any:
        if isinstance(sizes, dict) or (sizes and isinstance(sizes[0], (tuple, list))):
            return _as_named(self).unflatten(dim, sizes)
        return plain_unflatten(self, dim, sizes)

    _replace_method("flatten", flatten)
    _replace_method("unflatten", unflatten)
    additions = {name: on_named_view(name) for name in ("refine_names", "align_to", "align_as")}
    for name, value in {
        **additions,
        "names": property(names_of, set_names),
        "has_names": lambda self: False,
        "rename": rename,
        "rename_": rename_,
    }.items():
        setattr(Tensor, name, value)
