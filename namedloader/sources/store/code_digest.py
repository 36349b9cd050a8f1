"""A digest of what a callable would do, which is the same in every run of an unchanged program.

The digest covers the code, the defaults, the closure and the globals that the code names, and goes
on through the user's own functions, classes and modules. An installed library counts by its name
and version, and any other object by what pickling would save. Comments and line numbers do not
count. A pickle would not do: it holds only the name of a function, and a set in any order.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

_ATOMS = (type(None), bool, int, float, complex, str)
# Attributes that a class is given, which change with its line, its address or its use.
_INCIDENTAL = {
    *("__annotate_func__", "__annotations__", "__annotations_cache__", "__dataclass_fields__"),
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__"),
    *("_abc_impl", "__pydantic_core_schema__", "__pydantic_serializer__", "__pydantic_validator__"),
}
_SCRIPT = ("__main__", "__mp_main__")  # A spawned process has the second name for the script.


def digest_of_code(function: object) -> str:
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    return _Digester(getattr(inner, "__module__", None)).digest(function).hex()


class _Digester:
    """:param home: the module of the callable, whose code counts even if it is installed."""

    def __init__(self, home: str | None) -> None:
        self._home = home
        # The objects are kept, so that no id is used again.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def digest(self, value: object) -> bytes:
        if type(value) in _ATOMS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"a cycle"
            self._seen[id(value)] = value, self._of_compound(value)
        return self._seen[id(value)][1]

    def _of_compound(self, value: object) -> bytes:
        total = hashlib.sha256(type(value).__qualname__.encode())
        if isinstance(value, (bytes, bytearray)):
            total.update(value)
        elif isinstance(value, (set, frozenset)):
            total.update(b"".join(sorted(map(self.digest, value))))
        else:
            for part in self._parts(value):
                total.update(self.digest(part))
        return total.digest()

    def _parts(self, value: object) -> Iterable[object]:
        if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
            return value
        if (
            isinstance(value, (dict, types.MappingProxyType))
            and type(value).__module__ == "builtins"
        ):
            return list(value.items())
        if isinstance(value, types.ModuleType):
            return _named(value.__name__)
        if isinstance(value, (type, types.FunctionType)) and self._is_library(value.__module__):
            # A function that a library has made on request holds the user's arguments.
            held = _closure_of(value) if isinstance(value, types.FunctionType) else []
            return *_named(value.__module__), value.__qualname__, held
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            own = {key: part for key, part in vars(value).items() if key not in _INCIDENTAL}
            return value.__qualname__, value.__bases__, own
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, (types.MethodType, staticmethod, classmethod)):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, torch.Tensor):  # Its pickle holds an address.
            data = torch.Tensor.as_subclass(value, torch.Tensor).detach().cpu().to_dense()
            flat = data.contiguous().view(-1).view(torch.uint8)
            return str(data.dtype), tuple(data.shape), hashlib.sha256(flat.numpy().data).digest()
        return type(value), inspect.getattr_static(value, "__wrapped__", None), _saved(value)

    def _of_function(self, function: types.FunctionType) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        yield from (code, function.__defaults__, function.__kwdefaults__)
        # A module that the function itself imports may not be loaded yet, so its text counts.
        yield from map(_source_of, _names_in(code, "IMPORT_NAME"))
        named = [name for name in _names_in(code, "LOAD_GLOBAL", "LOAD_NAME") if name != "__name__"]
        used = _closure_of(function) + [scope[name] for name in named if name in scope]
        names = _names_in(code, "LOAD_ATTR", "LOAD_METHOD")
        modules = set()
        for value in used:  # The list grows by what the code names in the user's modules.
            yield value
            if isinstance(value, types.ModuleType) and value not in modules:
                modules.add(value)
                if not self._is_library(value.__name__):
                    used += [vars(value)[name] for name in names if name in vars(value)]

    def _is_library(self, module: str | None) -> bool:
        if not isinstance(module, str) or module in _SCRIPT:
            return False
        if module.partition(".")[0] in sys.stdlib_module_names:
            return True
        path = getattr(sys.modules.get(module), "__file__", None) or ""
        return module != self._home and _is_installed(path)


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _named(module: str) -> tuple[str, str]:
    package = sys.modules.get(module.partition(".")[0])
    return module, str(getattr(package, "__dict__", {}).get("__version__"))


def _closure_of(function: types.FunctionType) -> list[object]:
    held = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents)
    return held


def _names_in(code: types.CodeType, *operations: str) -> list[str]:
    """The names that these operations take, in the code and in the functions that it defines."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.update(_names_in(constant, *operations))
    return sorted(names)


def _source_of(module: str) -> bytes | None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        spec = importlib.util.find_spec(module)
        if spec is not None and spec.origin is not None:
            return Path(spec.origin).read_bytes()
    return None


def _saved(value: object) -> object:
    """What pickling would save of an object. Of a lock, a connection or an open file, which cannot
    be pickled, only the name counts."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        saved = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return getattr(value, "__dict__", None) or str(getattr(value, "name", None))
    if isinstance(saved, str):
        return saved
    return [list(part) if isinstance(part, Iterator) else part for part in saved]
