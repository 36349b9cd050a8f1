"""NamedTensor's method overrides, made from the table of rules.

They exist because torch's argument parser rejects a name before `__torch_function__` runs, and
because skipping that protocol halves the cost of a small operation. Each shortcut remembers what
a rule said for the same names and arguments, and anything unusual goes to `dispatch`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import subclasses_disabled, subclasses_enabled
from . import native
from .base import HasNames, operand_names
from .dispatch import infer, named_result, resolved, run
from .names import without_repeats
from .rules import Operation
from .rules.pointwise import broadcast
from .rules.products import matmul
from .rules.table import METHODS

Method = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Eager = Callable[[Any, Args, Kwargs], Any]

_CONSTANTS = frozenset({int, bool, str, type(None), type(Ellipsis)})
_NUMBERS = frozenset({int, float, bool, complex})
_MOST_PLANS = 256


def install(cls: type[HasNames]) -> None:
    for name in METHODS:
        # Python tries a subclass's reflected operator first, which would swap `plain + named`.
        # With __getitem__ in Python, torch.tensor([loss]) would take a scalar for a sequence.
        if name not in vars(cls) and not name.startswith(("__r", "__getitem__", "__setitem__")):
            setattr(cls, name, override(cls, name))


def override(cls: type[HasNames], name: str) -> Method:
    base, operation = getattr(Tensor, name), METHODS[name]
    eager = _unplanned(cls, operation, base)
    if operation.rule in (broadcast, matmul):
        eager = _binary(cls, operation, base, eager)
    elif not (operation.in_place or operation.reads_sizes):
        eager = _with_constants(cls, operation, base, eager)

    # Dynamo cannot take an Operation out of a closure, so this one holds none.
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._call_traced(name, (self, *args), kwargs)
        if type(self) is cls and subclasses_enabled():
            return eager(self, args, kwargs)
        return _through_protocol(name, (self, *args), kwargs)

    method.__name__ = name
    method.__qualname__ = f"{cls.__name__}.{name}"
    method.__doc__ = base.__doc__
    return method


def _through_protocol(name: str, args: Args, kwargs: Kwargs) -> Any:
    if METHODS[name].dim_keywords:
        with subclasses_disabled():
            args, kwargs = resolved(METHODS[name], args, kwargs)
    return getattr(Tensor, name)(*args, **kwargs)


def _unplanned(cls: type[HasNames], operation: Operation, base: Method) -> Eager:
    # On torch up to 2.12 a plain argument may hold native names, which only dispatch handles.
    harmless = _CONSTANTS | _NUMBERS | {cls, slice} | (set() if native.AVAILABLE else {Tensor})

    def is_harmless(value: Any) -> bool:
        if type(value) is tuple or type(value) is list:
            return all(map(is_harmless, value))
        return type(value) in harmless

    def call(self: Any, args: Args, kwargs: Kwargs) -> Any:
        if is_harmless((*args, *kwargs.values())):
            with subclasses_disabled():
                return run(cls, operation, base, (self, *args), kwargs)
        return _through_protocol(operation.name, (self, *args), kwargs)

    return call


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in _CONSTANTS


def _remember(plans: dict[Any, Any], key: Any, plan: Any) -> None:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan


def _with_constants(cls: type[HasNames], operation: Operation, base: Method, slow: Eager) -> Eager:
    plans: dict[Any, Any] = {}

    def call(self: Any, args: Args, kwargs: Kwargs) -> Any:
        key = (self._names, args, *kwargs.items()) if kwargs else (self._names, args)
        try:
            names, positional = plans[key]
        except TypeError:
            return slow(self, args, kwargs)
        except KeyError:
            if not _is_constant(key):
                names = None
            else:
                names, positional = plan = _plan(operation, self, args, kwargs)
                _remember(plans, key, plan)
        if names is None:
            return slow(self, args, kwargs)
        if positional:
            args, kwargs = positional
        with subclasses_disabled():
            result: Any = base(self, *args, **kwargs) if kwargs else base(self, *args)
            if result.__class__ is not Tensor or result.ndim != len(names):
                return named_result(cls, result, names, [self])
        result.__class__ = cls
        result._names = names  # type: ignore[attr-defined]
        return result

    return call


def _plan(operation: Operation, tensor: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Any]:
    """The result's names, and the arguments if names in them had to become positions."""
    with subclasses_disabled():
        if tensor._names != operand_names(tensor):
            return None, None
        new_args, new_kwargs = resolved(operation, (tensor, *args), kwargs)
        names = infer(operation, new_args, new_kwargs)
    if type(names) is not tuple or Ellipsis in names:
        return None, None
    positional = (new_args[1:], new_kwargs)
    return without_repeats(names), positional if positional != (args, kwargs) else None


def _binary(cls: type[HasNames], operation: Operation, base: Method, slow: Eager) -> Eager:
    plans: dict[Any, Any] = {}
    # Broadcasting against a number or the same names changes nothing.
    idempotent = operation.rule is broadcast

    def call(self: Any, args: Args, kwargs: Kwargs) -> Any:
        if kwargs or len(args) != 1:
            return slow(self, args, kwargs)
        other, names = args[0], self._names
        kind = type(other)
        if not (idempotent and (other._names == names if kind is cls else kind in _NUMBERS)):
            if kind is cls:
                key = (names, other._names)
            elif kind is Tensor and not native.has_names(other):
                key = (names, other.ndim)
            else:
                return slow(self, args, kwargs)
            names = plans.get(key)
            if names is None:
                with subclasses_disabled():
                    names = infer(operation, (self, other), kwargs)
                # Whether a repeated name is an error depends on sizes.
                if None in key or names is None or names != without_repeats(names):
                    return slow(self, args, kwargs)
                _remember(plans, key, names)
        with subclasses_disabled():
            result: Any = base(self, other)
        if result is NotImplemented:
            return result
        result.__class__ = cls
        result._names = names
        return result

    return call
