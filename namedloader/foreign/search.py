"""The one search of a user's objects, for random generators, counters, transforms and open files.

The search never runs the user's code and never raises. It is bounded, since a dataset may hold
millions of records.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..rng.accessors import is_generator
from ..tensor.containers import attributes_of
from .inspection import Found
from .wrappers import members_of

_DEEPEST = 5
_LARGEST_CONTAINER = 64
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


def reachable(
    roots: Iterable[Found],
    skips: Callable[[object], bool] = lambda _: False,
    *,
    through_code: bool = False,
) -> Iterator[Found]:
    """Yield the roots and the objects in their attributes and small containers, outer ones first.

    :param through_code: also follow classes, closures and the globals that a function names, to any
        depth. The caller must then give the members of torch's wrappers as roots of their own.
    """
    # The objects are kept, so that no id is used again.
    seen: dict[int, object] = {id(each): each for each in _GLOBAL_GENERATORS if through_code}
    for root in roots:
        if through_code and type(root[1]) in (list, tuple, dict):  # Such a dataset runs no code.
            continue
        waiting, limit = deque([(1, *root)]), len(seen) + _MOST_OBJECTS
        while waiting and len(seen) < limit:
            depth, path, value = waiting.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                yield path, value
                if through_code or depth < _DEEPEST:
                    parts = (_used_by if through_code else _held_by)(path, value)
                    waiting += [
                        (depth + 1, *p) for p in parts if _may_hold(p[1]) and not skips(p[1])
                    ]


def _may_hold(value: object) -> bool:
    cls = type(value)
    return cls not in _ATOMS and not (cls in (dict, OrderedDict, list, tuple, set) and not value)


def _held_by(path: str, value: Any) -> list[Found]:
    """Return an object's attributes, or the items of a small container."""
    cls = type(value)
    if cls in (dict, OrderedDict) and _is_searched(value.values()):
        with contextlib.suppress(Exception):  # A key's repr may raise.
            return [(f"{path}[{key!r}]", item) for key, item in dict(value).items()]
    items = tuple(tuple.__iter__(value)) if issubclass(cls, tuple) and cls is not tuple else value
    if type(items) in (list, tuple) and _is_searched(items):
        return [(f"{path}[{i}]", item) for i, item in enumerate(items)]
    return [(f"{path}.{key}", item) for key, item in attributes_of(value).items()]


def _is_searched(items: Collection[object]) -> bool:
    """A long container is searched only if it holds generators, such as one for each class."""
    if len(items) <= _LARGEST_CONTAINER:
        return True
    return len(items) <= _MOST_OBJECTS and is_generator(next(iter(items)))


def _used_by(path: str, value: object) -> list[Found]:
    """Return what an object holds, and what its code refers to."""
    module = type(value).__module__
    if not isinstance(module, str):  # It is a function that Cython has compiled.
        return []
    if module.partition(".")[0] == "torch" and members_of(value):
        return []
    if type(value) is types.FunctionType:
        return _referred_to(value)
    if type(value) is types.MethodType:
        return [(f"{path}.__self__", value.__self__), (path, value.__func__)]
    if type(value) is types.BuiltinMethodType:
        return [(f"{path}.__self__", value.__self__)]
    if type(value) is functools.partial:
        held = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return [(f"{path}.{key}", part) for key, part in held.items()]
    found = _held_by(path, value)
    for cls in type(value).__mro__:
        if not _is_library(cls.__module__):
            found += [(f"{path}.{key}", v) for key, v in vars(cls).items() if key != "__init__"]
    return found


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
