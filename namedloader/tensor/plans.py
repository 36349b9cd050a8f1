"""The one cache of plans, for methods and functions alike. It wraps `dispatch.plan`, and its key
holds all that a rule can see, so the two cannot disagree.

The cache is a tree with a level for each argument. Walking it is quicker than building one key
for `lru_cache`. A tree has no oldest entry, so a full one is cleared.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch_private import never_traced, no_torch_function, subclasses_disabled
from . import native
from .base import HasNames
from .dispatch import Args, Kwargs, named_result, plan, run, tensors_in
from .merging import names_behind
from .names import NamingError, firm, picks_one, without_repeats
from .rules import OPERATIONS, Operation
from .strictness import STATE, checking

_MOST_BRANCHES = 32768
# By value. Python takes 1, 1.0 and True for one key, so the others go by type or as a pair.
_EXACT = frozenset(
    {str, type(None), type(Ellipsis), torch.dtype, torch.memory_format, torch.device}
)
_PLAIN = frozenset({Tensor, torch.nn.Parameter})

UNUSUAL = object()
_END = object()
_BY_ONES = object()  # Below it, plans differ by which dimensions have size one.
_BY_MODE = object()  # Below it are the plans that "strict" refuses, by mode.
_OPEN, _CLOSE = object(), object()  # Around the items of a sequence.
_SLICE_OF_ONE = object()
Call = Callable[[type[HasNames], Args, Kwargs], Any]
Branch = defaultdict[object, Any]


class _Unusual(Exception):
    """An argument that no key can stand for."""


class _Entry:
    """A plan, with what each call needs of it in slots."""

    __slots__ = ("dims", "has_plain_arguments", "names", "ndim", "plan", "rest")

    def __init__(self, operation: Operation, args: Args, kwargs: Kwargs) -> None:
        self.plan = plan(operation, args, kwargs)
        self.dims, _, self.names = self.plan
        # What the result must have. That of an operator follows from the key, and needs no check.
        self.ndim = None if operation.name.startswith("__") else len(self.names or ())
        self.has_plain_arguments = Tensor in map(type, (*args, *kwargs.values()))
        # The arguments after the first, with positions for names, if the key holds their values.
        self.rest: Args = ()
        is_keyed = operation.reads_numbers and {str, int, bool}.issuperset(map(type, args[1:]))
        if self.dims is not None and not self.dims.kwargs and is_keyed:
            self.rest = self.dims.applied(args, kwargs)[0][1:]


class _Size:
    """How many branches have been made since the tree was last cleared."""

    branches = 0


def _branch() -> Branch:
    _Size.branches += 1
    if _Size.branches > _MOST_BRANCHES:
        _Size.branches = 0
        for root in list(_ROOTS.values()):
            root.clear()
    return defaultdict(_branch, {_END: None})


_ROOTS: dict[Operation, Branch] = {}


def caller(operation: Operation, func: Callable[..., Any]) -> Call:
    """What runs `func` by its plan. That returns UNUSUAL, having done nothing, if the call needs
    `dispatch`."""
    root = _ROOTS.setdefault(operation, defaultdict(_branch))

    @never_traced
    def call(cls: type[HasNames], args: Args, kwargs: Kwargs) -> Any:
        branch = root
        try:
            for value in args:
                kind = type(value)
                if (
                    kind is cls
                    and (names := value._names)
                    and (operation.reads_only_names or (branch is root and operation.is_subscript))
                ):
                    branch = branch[names]
                elif kind is int:
                    branch = branch[value if operation.reads_numbers else int]
                elif kind is str:
                    branch = branch[value]
                elif kind is float:
                    branch = branch[float]
                elif kind is tuple:
                    branch = _descend_items(branch, cls, operation, value, branch is root)
                else:
                    branch = _descend(branch, cls, operation, value, branch is root)
            if kwargs:
                for key, value in kwargs.items():
                    branch = _descend(branch[_END, key], cls, operation, value, False)
        except (_Unusual, TypeError):  # A symbolic size has no hash.
            return UNUSUAL
        entry = (
            branch[_END]
            or branch[_BY_MODE].get(STATE.mode)
            or _planned(branch, operation, args, kwargs)
        )
        names = entry.names
        if names is None:
            with subclasses_disabled():
                return run(cls, operation, func, args, kwargs, entry.plan)
        if entry.dims is not None:
            if entry.rest:
                args = (args[0],) + entry.rest
            else:
                args, kwargs = entry.dims.applied(args, kwargs)
        # This costs less than entering `subclasses_disabled`, and does the same.
        if kwargs:
            result = no_torch_function(func, (), args, kwargs)
        else:
            result = no_torch_function(func, (), args)
        if (
            type(result) is not Tensor
            or (entry.ndim is not None and result.ndim != entry.ndim)
            # With nothing to do, an operation may return an argument.
            or (entry.has_plain_arguments and id(result) in map(id, (*args, *kwargs.values())))
        ):
            with subclasses_disabled():
                return named_result(cls, result, names, tensors_in(args, kwargs))
        result.__class__ = cls
        result._names = names  # type: ignore[attr-defined]
        return result

    return call


CALLERS = {func: caller(operation, func) for func, operation in OPERATIONS.items()}


def _descend(
    branch: Branch, cls: type[HasNames], operation: Operation, value: Any, is_first: bool
) -> Any:
    """Each kind of argument takes steps that no other kind's begin with."""
    kind = type(value)
    if kind is cls or kind in _PLAIN:
        if native.AVAILABLE and kind is not cls and native.has_names(value):
            raise _Unusual
        if kind is cls:
            with subclasses_disabled():
                return _descend_tensor(branch[kind][value._names], operation, value, is_first)
        return _descend_tensor(branch[kind], operation, value, is_first)
    if kind is torch.Size and operation.reads_sizes and not is_compiling():
        return branch[kind][value][names_behind(value)]
    if kind is tuple or kind is list or kind is torch.Size:
        if operation.is_subscript and kind is not tuple:
            raise _Unusual
        return _descend_items(branch[kind], cls, operation, value, is_first)
    if kind is int or kind is bool:
        return branch[kind][value] if operation.reads_numbers else branch[kind]
    if kind is slice:
        return branch[_SLICE_OF_ONE if picks_one(value) else slice]
    if kind is float or kind is complex:
        return branch[kind]
    if kind in _EXACT:
        return branch[value]
    raise _Unusual


def _descend_tensor(branch: Branch, operation: Operation, tensor: Tensor, is_first: bool) -> Any:
    # As a subscript or a dimension, a tensor counts by its dtype or its value.
    if not is_first and (operation.is_subscript or (operation.reads_numbers and not tensor.ndim)):
        raise _Unusual
    if not operation.reads_sizes:
        return branch[tensor.ndim]
    if tensor.is_nested:
        raise _Unusual
    return branch[tensor.shape][tensor.dtype]


def _descend_items(
    branch: Branch, cls: type[HasNames], operation: Operation, items: Any, is_first: bool
) -> Any:
    branch = branch[_OPEN]
    for item in items:
        if type(item) is slice:
            branch = branch[_SLICE_OF_ONE if picks_one(item) else slice]
        elif type(item) is cls and item._names and operation.reads_only_names:
            branch = branch[item._names]
        else:
            branch = _descend(branch, cls, operation, item, is_first)
    return branch[_CLOSE]


def _planned(branch: Branch, operation: Operation, args: Args, kwargs: Kwargs) -> _Entry:
    with subclasses_disabled():
        tensors = tensors_in(args, kwargs)
        if _BY_ONES in branch or (not operation.reads_sizes and _depends_on_ones(tensors)):
            branch = branch[_BY_ONES]
            for shape in [tensor.shape for tensor in tensors]:
                branch = branch[tuple([size == 1 for size in shape]) if 1 in shape else ()]
        entry: _Entry | None = branch[_END] or branch[_BY_MODE].get(STATE.mode)
        if entry is None:
            # The modes differ only in what they refuse, so a plan that "strict" allows is for all.
            with contextlib.suppress(NamingError), checking("strict"):
                entry = branch[_END] = _Entry(operation, args, kwargs)
        if entry is None:
            entry = branch[_BY_MODE][STATE.mode] = _Entry(operation, args, kwargs)
        return entry


def _depends_on_ones(tensors: list[Tensor]) -> bool:
    """In broadcasting, a weak name is dropped if its dimension is stretched. And a name may
    stand in two places, if one of them is."""
    all_names = [t._names or () for t in tensors if isinstance(t, HasNames)]
    places = {(name, len(own) - i) for own in all_names for i, name in enumerate(own) if name}
    names = tuple(name for name, _ in places)
    is_shared = len(tensors) > 1 and not any(tensor.is_nested for tensor in tensors)
    return is_shared and (firm(names) != names or without_repeats(names) != names)
