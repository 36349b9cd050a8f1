"""The one cache of plans, for methods and functions alike. It wraps `dispatch.plan`, and its key
holds all that a rule can see, so the two cannot disagree.

The cache is a tree with a level for each argument, since that is quicker than building one key.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch_private import subclasses_disabled
from . import native
from .base import HasNames
from .dispatch import Args, Kwargs, named_result, plan, run, tensors_in
from .merging import names_behind
from .names import firm, picks_one, without_repeats
from .rules import Operation
from .strictness import STATE, Mode

_MOST_BRANCHES = 32768
# By value. Python takes 1, 1.0 and True for one key, so the others go by type or as a pair.
_EXACT = frozenset(
    {str, type(None), type(Ellipsis), torch.dtype, torch.memory_format, torch.device}
)
_PLAIN = frozenset({Tensor, torch.nn.Parameter})

UNUSUAL = object()
_END = object()
_BY_ONES = object()  # Below it, plans differ by which dimensions have size one.
Branch = defaultdict[object, Any]


class _Unusual(Exception):
    """An argument that no key can stand for."""


class _Entry:
    """A plan, with what each call needs of it in slots."""

    __slots__ = ("dims", "has_plain_arguments", "names", "plan", "rest")

    def __init__(self, operation: Operation, args: Args, kwargs: Kwargs) -> None:
        self.plan = plan(operation, args, kwargs)
        self.dims, _, self.names = self.plan
        self.has_plain_arguments = Tensor in map(type, (*args, *kwargs.values()))
        # The arguments after the first, with positions for names, if the key holds their values.
        self.rest: Args = ()
        is_keyed = operation.reads_numbers and {str, int, bool}.issuperset(map(type, args[1:]))
        if self.dims is not None and not self.dims.kwargs and is_keyed:
            self.rest = self.dims.applied(args, kwargs)[0][1:]


class _Size:
    branches = 0


def _branch() -> Branch:
    _Size.branches += 1
    if _Size.branches > _MOST_BRANCHES:
        _Size.branches = 0
        for root in _ROOTS.values():
            root.clear()
    return defaultdict(_branch)


_ROOTS: dict[Mode, Branch] = {mode: defaultdict(_branch) for mode in get_args(Mode)}


def call(
    cls: type[HasNames], operation: Operation, func: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Returns UNUSUAL, having done nothing, if the call needs `dispatch`."""
    with subclasses_disabled():
        branch = root = _ROOTS[STATE.mode][operation]
        try:
            for value in args:
                kind = type(value)
                if (
                    kind is cls
                    and (names := value._names)
                    and (operation.reads_only_names or (operation.is_subscript and branch is root))
                ):
                    branch = branch[names]
                elif kind is int:
                    branch = branch[value if operation.reads_numbers else int]
                elif kind is str:
                    branch = branch[value]
                elif kind is float:
                    branch = branch[float]
                else:
                    branch = _descend(branch, cls, operation, value, branch is root)
            if kwargs:
                for key, value in kwargs.items():
                    branch = _descend(branch[_END, key], cls, operation, value, False)
        except (_Unusual, TypeError):  # A symbolic size has no hash.
            return UNUSUAL
        entry = branch.get(_END) or _planned(branch, operation, args, kwargs)
        names = entry.names
        if names is None:
            return run(cls, operation, func, args, kwargs, entry.plan)
        if entry.dims is not None:
            if entry.rest:
                args = (args[0],) + entry.rest
            else:
                args, kwargs = entry.dims.applied(args, kwargs)
        result = func(*args, **kwargs) if kwargs else func(*args)
        if (
            type(result) is not Tensor
            or result.ndim != len(names)
            # With nothing to do, an operation may return an argument.
            or (entry.has_plain_arguments and id(result) in map(id, (*args, *kwargs.values())))
        ):
            return named_result(cls, result, names, tensors_in(args, kwargs))
    result.__class__ = cls
    result._names = names  # type: ignore[attr-defined]
    return result


def _descend(
    branch: Branch, cls: type[HasNames], operation: Operation, value: Any, is_first: bool
) -> Any:
    """Each kind of argument takes steps that no other kind's begin with."""
    kind = type(value)
    names = value._names if kind is cls else None
    if kind is cls or kind in _PLAIN:
        if native.AVAILABLE and kind is not cls and native.has_names(value):
            raise _Unusual
        # As a subscript or a dimension, a tensor counts by its dtype or its value.
        if not is_first and (
            operation.is_subscript or (operation.reads_numbers and not value.ndim)
        ):
            raise _Unusual
        branch = branch[kind][names]
        if not operation.reads_sizes:
            return branch[value.ndim]
        if value.is_nested:
            raise _Unusual
        return branch[value.shape][value.dtype]
    if kind is torch.Size and operation.reads_sizes and not is_compiling():
        return branch[kind][value][names_behind(value)]
    if kind is tuple or kind is list or kind is torch.Size:
        if operation.is_subscript and kind is not tuple:
            raise _Unusual
        branch = branch[kind][len(value)]
        for item in value:
            if type(item) is slice:
                branch = branch[slice][picks_one(item)]
            elif type(item) is cls and item._names and operation.reads_only_names:
                branch = branch[item._names]
            else:
                branch = _descend(branch, cls, operation, item, is_first)
        return branch
    if kind is int or kind is bool:
        return branch[kind][value] if operation.reads_numbers else branch[kind]
    if kind is slice:
        return branch[slice][picks_one(value)]
    if kind is float or kind is complex:
        return branch[kind]
    if kind in _EXACT:
        return branch[value]
    raise _Unusual


def _planned(branch: Branch, operation: Operation, args: Args, kwargs: Kwargs) -> _Entry:
    tensors = tensors_in(args, kwargs)
    if _BY_ONES in branch or (not operation.reads_sizes and _depends_on_ones(tensors)):
        branch = branch[_BY_ONES]
        for shape in [tensor.shape for tensor in tensors]:
            branch = branch[tuple([size == 1 for size in shape]) if 1 in shape else ()]
    if _END not in branch:
        branch[_END] = _Entry(operation, args, kwargs)
    entry: _Entry = branch[_END]
    return entry


def _depends_on_ones(tensors: list[Tensor]) -> bool:
    """In broadcasting, a name that gives way does so if its dimension is stretched. And a name may
    stand in two places, if one of them is."""
    all_names = [t._names or () for t in tensors if isinstance(t, HasNames)]
    places = {(name, len(own) - i) for own in all_names for i, name in enumerate(own) if name}
    names = tuple(name for name, _ in places)
    is_shared = len(tensors) > 1 and not any(tensor.is_nested for tensor in tensors)
    return is_shared and (firm(names) != names or without_repeats(names) != names)
