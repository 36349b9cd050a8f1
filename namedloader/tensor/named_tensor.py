"""The NamedTensor class: reading and changing names, and its place in torch's protocols."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import PARAMETER_FLAG, subclasses_disabled
from . import autograd, methods, native
from .base import HasNames, adopt, alias, as_named, operand_names
from .dispatch import Native, dispatch
from .merging import RECENT
from .names import (
    Name,
    Names,
    NamingError,
    all_wrapped,
    blank,
    dispute,
    ellipsis_position,
    firm,
    position,
    replaced,
    settled,
    validated,
    visible,
    with_ellipsis_filled,
    wrapped,
)
from .parts import transformed
from .plans import CALLERS, UNUSUAL
from .signatures import TakesNames

Self = TypeVar("Self", bound="NamedTensor")

_unflatten: Any = torch.unflatten  # Dynamo cannot trace the method.
_REPR: Any = Tensor.__repr__
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]


class NamedTensor(TakesNames):
    """A tensor whose dimensions have names. Make one with :func:`named`.

    Its methods take a name wherever they take a dimension. Operations keep the names they are
    sure of and drop the rest.
    """

    __module__ = "namedloader"

    @property
    def names(self) -> Names:
        """One name for each dimension, ``None`` for an unnamed one. Can be assigned."""
        return visible(self._own_names())

    @names.setter
    def names(self, names: Sequence[Name] | None) -> None:
        self.rename_(*([None] if names is None else validated(names, self.ndim, self.names)))

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each named dimension."""
        pairs = zip(self.names, self.shape, strict=True)
        return {name: size for name, size in pairs if name is not None}

    def has_names(self) -> bool:
        """Whether any dimension has a name."""
        return any(name is not None for name in self.names)

    def axis(self, name: str) -> int:
        """The position of a dimension, for ``torch.*`` functions."""
        return position(self.names, name)

    def axes(self, *names: str) -> tuple[int, ...]:
        """The positions of several dimensions."""
        return tuple([self.axis(name) for name in names])

    def rename(self: Self, /, *names: Any, **mapping: Name) -> Self:
        """A renamed view: ``rename("a", ...)``, ``rename(old="new")`` or ``rename(None)``."""
        if self._becomes_plain(names):
            with subclasses_disabled():
                return alias(self)  # type: ignore[return-value]
        return self._with_names(self._renamed(names, mapping))

    def rename_(self: Self, /, *names: Any, **mapping: Name) -> Self:
        """:meth:`rename`, in place."""
        self._names = self._renamed(names, mapping)
        if self._becomes_plain(names):
            del self._names
            is_parameter = vars(self).pop(PARAMETER_FLAG, False)
            self.__class__ = torch.nn.Parameter if is_parameter else Tensor  # type: ignore[assignment]
        return self

    def refine_names(self: Self, *names: Any) -> Self:
        """A view in which unnamed dimensions get names. Existing names must be repeated."""
        current = self._own_names()
        given = settled(with_ellipsis_filled(names, current), current, len(current))
        for old, new in zip(firm(current), given, strict=True):
            if old is not None and old != new:
                dispute(
                    f"cannot refine {visible(current)} to {tuple(names)}: {old!r} would become "
                    f"{new!r}. Use rename() to change a name, or align_to() to reorder."
                )
        return self._with_names(given)

    def align_to(self: Self, *names: Any) -> Self:
        """A view in the order of `names`. A new name or ``None`` adds a dimension of size one,
        and ``...`` stands for those not listed."""
        return self._aligned(names, ())

    def _aligned(self: Self, names: tuple[Any, ...], known: Names) -> Self:
        own = self._own_names()
        current, at = visible(own), ellipsis_position(names)
        listed = names if at is None else replaced(names, at)
        if None in validated(listed, len(listed), current + known) and at is not None:
            raise NamingError(f"cannot align to {names}: '...' already stands for unnamed ones.")
        rest = [i for i, name in enumerate(current) if name is None or name not in listed]
        if rest and at is None:
            raise NamingError(
                f"cannot align {current} to {names}: every dimension must be named and listed. "
                "Add the missing names or '...', or name dimensions with refine_names()."
            )
        split = len(listed) if at is None else at
        sources = [current.index(name) if name and name in current else None for name in listed]
        sources = [*sources[:split], *rest, *sources[split:]]
        view = self.permute([source for source in sources if source is not None])
        for i, source in enumerate(sources):
            if source is None:
                view = view.unsqueeze(i)
        kept = tuple([own[i] for i in rest])
        aligned: Self = view._with_names(listed[:split] + kept + listed[split:])
        return aligned

    def align_as(self: Self, other: Tensor) -> Self:
        """:meth:`align_to` the names of `other`."""
        with subclasses_disabled():
            names = operand_names(other)
            if not is_dynamo_compiling() and native.has_names(other):
                names = native.names(other)
        return self._aligned(visible(names), visible(names))

    def flatten(self: Self, *args: Any, **kwargs: Any) -> Self:
        """Torch's ``flatten``, also as ``flatten(["height", "width"], "pixel")`` and
        ``flatten("height", "width", "pixel")``."""
        flat: Self
        if "dims" in kwargs or (args and isinstance(args[0], (tuple, list))):
            flat = self._flatten_listed(*args, **kwargs)
        elif "out_dim" in kwargs or len(args) == 3:
            flat = self._flatten_range(*args, **kwargs)
        else:
            flat = _flatten(self, *args, **kwargs)
        return flat

    def unflatten(self: Self, dim: int | str, sizes: Any) -> Self:
        """Torch's ``unflatten``, also as ``unflatten("pixel", [("height", 8), ("width", 8)])``."""
        pairs = list(sizes.items() if isinstance(sizes, Mapping) else sizes)
        result: Self
        if not pairs or not isinstance(pairs[0], (tuple, list)):
            result = _unflatten(self, self._position(dim), sizes)
            return result
        at = wrapped(self._position(dim), self.ndim)
        names = replaced(self._own_names(), at, *[name for name, _ in pairs])
        result = _unflatten(self, at, [size for _, size in pairs])
        result = result._with_names(settled(names, self._own_names(), len(names)))
        return result

    def diagonal(self: Self, *args: Any, outdim: Name = None, **kwargs: Any) -> Self:
        """Torch's ``diagonal``. `outdim` names the new dimension."""
        result: Self = _diagonal(self, *args, **kwargs)
        return result if outdim is None else result.refine_names(..., outdim)

    def size(self, dim: int | str | None = None) -> Any:
        """Torch's ``size``, also by name."""
        if dim is None:
            return self.shape
        with subclasses_disabled():
            return self.shape[self._position(dim)]

    def stride(self, dim: int | str | None = None) -> Any:
        """Torch's ``stride``, also by name."""
        with subclasses_disabled():
            strides = alias(self).stride() if is_dynamo_compiling() else Tensor.stride(self)
        return strides if dim is None else strides[self._position(dim)]

    def numpy(self, **options: bool) -> Any:
        """Torch's ``numpy``. The array has no names."""
        if is_dynamo_compiling():
            with subclasses_disabled():
                return alias(self).numpy(**options)
        if type(self) is not NamedTensor:
            return Tensor.numpy(self, **options)
        with subclasses_disabled():  # `__torch_function__` would cost more than the call.
            return Tensor.numpy(self, **options)

    def pin_memory(self, *args: Any, **kwargs: Any) -> Any:
        """Torch's ``pin_memory``, keeping attributes too, since a stock loader pins this way."""
        return transformed(self, lambda data: data.pin_memory(*args, **kwargs))

    def set_(self: Self, *args: Any, **kwargs: Any) -> Self:
        """Torch's ``set_``. It takes the names of a tensor that it is given whole, or none."""
        with subclasses_disabled():
            Tensor.set_(self, *args, **kwargs)
            given = [*args, *kwargs.values()]
            is_whole = len(given) == 1 and isinstance(given[0], Tensor)
            self._names = operand_names(given[0]) if is_whole else blank(self.ndim)
        return self

    def _own_names(self) -> Names:
        """The weak names keep their marks."""
        with subclasses_disabled():
            return operand_names(self)

    def _becomes_plain(self, names: tuple[Any, ...]) -> bool:
        return Native.is_imitated and names == (None,) and type(self) is NamedTensor

    def _position(self, dim: int | str) -> int:
        return self.axis(dim) if isinstance(dim, str) else dim

    def _with_names(self: Self, names: Names) -> Self:
        with subclasses_disabled():
            view: Self = as_named(self._own_class(), self, names)
        return view

    @classmethod
    def _own_class(cls: type[Self]) -> type[Self]:
        """`type(self)` in a form that Dynamo accepts as the argument of as_subclass."""
        return cls

    @classmethod
    def _call_traced(cls, method: str, args: Any, kwargs: Any) -> Any:
        return dispatch(cls, getattr(Tensor, method), (cls,), args, kwargs)

    def _renamed(self, names: tuple[Any, ...], mapping: dict[str, Name]) -> Names:
        current = self._own_names()
        if names and mapping:
            raise NamingError("rename takes names by position or by keyword, not both.")
        if mapping:
            changes = {position(current, old): new for old, new in mapping.items()}
            names = tuple([changes.get(i, name) for i, name in enumerate(current)])
        elif names == (None,):
            return blank(len(current))
        return settled(with_ellipsis_filled(names, current), current, len(current))

    def _flatten_listed(self, dims: Any, out_dim: Name) -> Any:
        places = all_wrapped([self._position(dim) for dim in dims], self.ndim)
        if not places or places != list(range(places[0], places[0] + len(places))):
            raise NamingError(
                f"cannot flatten {tuple(dims)} of {self.names}: the dimensions must be adjacent "
                "and in order. Call align_to() first."
            )
        return self._flatten_range(places[0], places[-1], out_dim)

    def _flatten_range(self, start_dim: Any, end_dim: Any, out_dim: Name) -> Any:
        start, end = all_wrapped([self._position(start_dim), self._position(end_dim)], self.ndim)
        flat = _flatten(self, start, end)
        own = self._own_names()
        return flat._with_names(settled(own[:start] + (out_dim,) + own[end + 1 :], own, flat.ndim))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return dispatch(cls, func, types, args, kwargs or {})
        if call := CALLERS.get(func):
            result = call(cls, args, kwargs or {})
            if result is not UNUSUAL:
                return result
        elif func in _RUN_AS_PLAIN:
            with subclasses_disabled():
                result = func(*args, **(kwargs or {}))
            if type(result) is torch.Size:
                RECENT.shapes.appendleft((result, args[0]._names))
            return result
        elif func in _SPECIAL:
            return _SPECIAL[func](*args, **(kwargs or {}))
        return dispatch(cls, func, types, args, kwargs or {})

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        with subclasses_disabled():
            text: str = _REPR(self, **options)
        # Up to 2.12, torch adds the names itself.
        return text if "names=(" in text else f"{text[:-1]}, names={self.names})"

    def __format__(self, format_spec: str) -> str:
        if self.ndim == 0 and not self.is_meta:
            return format(self.detach().item(), format_spec)
        return object.__format__(self, format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with subclasses_disabled():
            if not self.is_leaf:
                raise RuntimeError("only leaf tensors can be deep-copied. Call detach() first.")
            # Through the memo, copies share memory wherever their originals do.
            data = copy.deepcopy(Tensor.detach(self), memo)
            data.requires_grad_(self.requires_grad)
            data.grad = copy.deepcopy(self.grad, memo)
        result = memo[id(self)] = adopt(type(self), data, self._own_names())
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result


def _set_data(tensor: Tensor, data: Tensor) -> None:
    with subclasses_disabled():
        _SET_DATA(tensor, data)
        if isinstance(tensor, HasNames):
            given = operand_names(data)
            # Module.to() assigns named data. Plain data leaves a parameter's names alone.
            keep = PARAMETER_FLAG in vars(tensor) and not any(given)
            tensor._names = operand_names(tensor) if keep else given


def _set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    with subclasses_disabled():
        _SET_GRAD(tensor, alias(grad) if isinstance(grad, HasNames) else grad)


def _equal(input: Tensor, other: Tensor) -> bool:
    with subclasses_disabled():
        differ = Native.is_imitated and firm(operand_names(input)) != firm(operand_names(other))
        return not differ and torch.equal(input, other)


_SPECIAL: dict[Any, Any] = {
    torch.equal: _equal,
    Tensor.equal: _equal,
    _SET_DATA: _set_data,
    _SET_GRAD: _set_grad,
    Tensor.backward: autograd.backward,
    torch.autograd.backward: autograd.backward,
    torch.autograd.grad: autograd.grad,
}
_RUN_AS_PLAIN = frozenset(
    # Frequent calls that return no tensor, and so need no rule.
    [
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "requires_grad")
    ]
    + [Tensor.dim, Tensor.numel, Tensor.item, Tensor.data_ptr, Tensor.__len__, Tensor.numpy]
    # Traced code drops the class with this op, and torch 2.8 runs its graph on the subclass.
    + [torch.ops.aten.alias.default]
)
_flatten = methods.override(NamedTensor, "flatten")
_diagonal = methods.override(NamedTensor, "diagonal")
methods.install(NamedTensor)
