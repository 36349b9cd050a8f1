"""NamedTensor's method overrides, made from the table of rules.

They exist because torch's argument parser rejects a name before `__torch_function__` runs, and
because skipping that protocol halves the cost of a small operation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import subclasses_disabled, subclasses_enabled
from .base import HasNames
from .dispatch import Args, Kwargs, resolved
from .plans import UNUSUAL, caller
from .rules.table import METHODS

Method = Callable[..., Any]


def install(cls: type[HasNames]) -> None:
    for name in METHODS:
        # Python tries a subclass's reflected operator first, which would swap `plain + named`.
        # With __getitem__ in Python, torch.tensor([loss]) would take a scalar for a sequence.
        if name not in vars(cls) and not name.startswith(("__r", "__getitem__", "__setitem__")):
            setattr(cls, name, override(cls, name))


def override(cls: type[HasNames], name: str) -> Method:
    base = getattr(Tensor, name)
    call = caller(METHODS[name], base)

    # Dynamo cannot take an Operation out of a closure, so this one holds none.
    def method(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return args[0]._call_traced(name, args, kwargs)
        if type(args[0]) is cls and subclasses_enabled():
            result = call(cls, args, kwargs)
            if result is not UNUSUAL:
                return result
        return _through_protocol(name, args, kwargs)

    method.__name__ = name
    method.__qualname__ = f"{cls.__name__}.{name}"
    method.__doc__ = base.__doc__
    return method


def _through_protocol(name: str, args: Args, kwargs: Kwargs) -> Any:
    if METHODS[name].dim_keywords:
        with subclasses_disabled():
            args, kwargs = resolved(METHODS[name], args, kwargs)
    return getattr(Tensor, name)(*args, **kwargs)
