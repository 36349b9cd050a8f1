"""Finds the objects that a dataset can draw random numbers from: what it holds, and what its code
refers to. Looking never runs the user's code and never raises."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import torch
from torch.utils import data

from ..data.cached import Cached
from ..inspection import attributes_of, parts_of

Found = tuple[str, object]  # A path that the user can read, and the object there.

# The search is bounded, since a dataset may hold millions of records.
_MOST_OBJECTS = 2000
_ATOMS = frozenset([type(None), bool, int, float, str, bytes, np.ndarray, torch.Tensor])
# Their code refers to no generator of the user's, and following it would use up the search.
_LIBRARIES = sys.stdlib_module_names | {
    *("albumentations", "datasets", "h5py", "lightning", "monai", "namedloader", "numpy"),
    *("pandas", "PIL", "scipy", "torch", "torchvision", "transformers", "xarray"),
}
# The loader seeds these itself.
_GLOBAL_GENERATORS = [
    torch.default_generator,
    *(getattr(draw, "__self__", None) for draw in (random.random, np.random.rand)),
]


def members_of(dataset: object) -> list[Found]:
    """The datasets that a wrapper is made of, however many they are."""
    held = attributes_of(dataset)
    if issubclass(type(dataset), (data.Subset, Cached)):
        return [(".dataset", held.get("dataset"))]
    if issubclass(type(dataset), (data.ConcatDataset, data.ChainDataset, data.StackDataset)):
        members = held.get("datasets")
        if isinstance(members, (dict, list, tuple)):
            items = members.items() if isinstance(members, dict) else enumerate(members)
            return [(f".datasets[{key!r}]", member) for key, member in items]
    return []


def with_members(path: str, dataset: object, most: int | None = None) -> Iterator[Found]:
    """A dataset and all within it.

    :param most: how many members of one type are enough to know the rest by.
    """
    yield path, dataset
    counts: dict[type, int] = {}
    for step, member in members_of(dataset):
        counts[type(member)] = count = counts.get(type(member), 0) + 1
        if most is None or count <= most:
            yield from with_members(path + step, member, most)


def reachable(roots: Iterable[Found]) -> Iterator[Found]:
    """Each object once, and an outer one before those within it."""
    # The objects are kept, so that no id is used again.
    seen: dict[int, object] = {id(each): each for each in _GLOBAL_GENERATORS}
    for root in roots:
        if type(root[1]) in (list, tuple, dict):  # As a dataset, it runs no code.
            continue
        waiting, limit = deque([root]), len(seen) + _MOST_OBJECTS
        while waiting and len(seen) < limit:
            path, value = waiting.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                yield path, value
                if not members_of(value) or type(value).__module__.split(".")[0] != "torch":
                    waiting += [each for each in _within(path, value) if _may_hold(each[1])]


def _may_hold(value: object) -> bool:
    cls = type(value)
    return cls not in _ATOMS and not (cls in (dict, OrderedDict, list, tuple, set) and not value)


def _within(path: str, value: object) -> list[Found]:
    if type(value) is types.FunctionType:
        return _referred_to(value)
    if type(value) is types.MethodType:
        return [(f"{path}.__self__", value.__self__), (path, value.__func__)]
    if type(value) is types.BuiltinMethodType:
        return [(f"{path}.__self__", value.__self__)]
    if type(value) is functools.partial:
        held = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return [(f"{path}.{key}", part) for key, part in held.items()]
    if issubclass(type(value), tuple) and type(value) is not tuple:
        value = tuple(tuple.__iter__(cast("tuple[object, ...]", value)))
    found = parts_of(dict(value) if type(value) is OrderedDict else value)
    for cls in type(value).__mro__:
        if not _is_library(cls.__module__):
            members = vars(cls).items()
            found += [(f".{key}", member) for key, member in members if key != "__init__"]
    return [(path + step, part) for step, part in found]


def _referred_to(function: types.FunctionType) -> list[Found]:
    """Its closure, its defaults and the globals that it names."""
    found: list[Found] = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append((name, cell.cell_contents))
    if _is_library(function.__globals__.get("__name__")):
        return found
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    found += [(f"in the defaults of {function.__name__}()", value) for value in defaults]
    names, scope = _names_in(function.__code__), function.__globals__
    found += [(name, scope[name]) for name in names if name in scope]
    for path, module in found[:]:
        if type(module) is types.ModuleType and not _is_library(vars(module).get("__name__")):
            found += [(f"{path}.{n}", vars(module)[n]) for n in names if n in vars(module)]
    return found


def _names_in(code: types.CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.split(".")[0] in _LIBRARIES
