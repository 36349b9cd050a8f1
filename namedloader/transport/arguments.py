"""Pickles a worker's dataset and functions for spawn and forkserver, names and attributes too.

What the worker can import goes by its name, as with plain pickle. Lambdas, local functions, and
whatever a notebook or `python -c` defined go by value, through cloudpickle.
"""

from __future__ import annotations

import copyreg
import io
import os
import pickle
import sys
import types
from collections import ChainMap
from collections.abc import Callable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Generic, TypeGuard, TypeVar

import cloudpickle
import torch
from torch import UntypedStorage

from .._torch_private import PROCESS_REDUCERS, is_mapped_file
from ..tensor.arrays import ADDRESS_SPACE
from ..tensor.containers import (
    Attribute,
    Path,
    attributes_of,
    format_path,
    is_tensor,
    optional_attribute,
)
from ..tensor.parts import PLAIN_TYPES
from ..tensor.pickling import is_lazy, needs_our_reducer, reduce_tensor

T = TypeVar("T")

# Torch moves a dataset's tensors to shared memory to get them into a worker. Samples cut from them
# must still be copied, as under fork, or a buffer that is refilled would change delivered batches.
_SHARED_BY_PICKLING = "_shared_by_pickling"
_STANDARD_CONTEXTS = ("builtins", "multiprocessing.context")  # The default one is a module.
# Cloudpickle would read an open text file whole, and hand each worker a copy in its place.
_CLOUD_REDUCERS = {
    cls: reducer
    for cls, reducer in cloudpickle.Pickler.dispatch_table.maps[0].items()
    if cls is not io.TextIOWrapper
}
_DEEPEST_SEARCH = 8
# Each shared storage takes a descriptor, and a forkserver passes on fewer than 256 of those.
_MOST_SHARED_BY_FORKSERVER = 240


def is_shared_on_purpose(storage: UntypedStorage) -> bool:
    return (
        storage.is_shared()
        and _SHARED_BY_PICKLING not in vars(storage)
        and not is_mapped_file(storage)
    )


def _marked(rebuild: Callable[..., UntypedStorage], args: tuple[object, ...]) -> UntypedStorage:
    # On torch 2.8 a tensor over the rebuilt storage has another Python object for it.
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(rebuild(*args)).untyped_storage()
    vars(storage)[_SHARED_BY_PICKLING] = True
    return storage


def _storage_of(data: bytearray) -> UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()


def _workers_import_main() -> bool:
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    if spec is not None:  # Multiprocessing does not run a package's __main__ again.
        return not spec.name.endswith("__main__")
    return os.path.isfile(getattr(main, "__file__", ""))


def _is_definition(value: object) -> TypeGuard[type | types.FunctionType]:
    return issubclass(type(value), (type, types.FunctionType))


def _is_found_by_name(definition: type | types.FunctionType) -> bool:
    found: object = sys.modules.get(definition.__module__)
    for key in definition.__qualname__.split("."):
        found = optional_attribute(found, key)
    return found is definition


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = ChainMap(PROCESS_REDUCERS, copyreg.dispatch_table, _CLOUD_REDUCERS)  # noqa: RUF012

    def __init__(self, file: io.BytesIO, most_shared: int = sys.maxsize) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._left_to_share = most_shared
        self.from_main: dict[str, object] = {}

    def reducer_override(self, value: object) -> Any:
        if is_tensor(value):
            if needs_our_reducer(value) or (type(value) in PLAIN_TYPES and is_lazy(value)):
                return reduce_tensor(value)
        elif type(value) is UntypedStorage:
            return self._reduce_storage(value)
        elif _is_definition(value):
            if not _is_found_by_name(value):
                return super().reducer_override(value)
            if value.__module__ == "__main__" and not _workers_import_main():
                name = value.__qualname__.partition(".")[0]
                self.from_main[name] = getattr(sys.modules["__main__"], name)
                return super().reducer_override(value)
        return NotImplemented

    def _reduce_storage(self, storage: UntypedStorage) -> object:
        self._left_to_share -= 1
        if is_shared_on_purpose(storage):
            return NotImplemented
        start, nbytes = storage.data_ptr(), storage.nbytes()
        if self._left_to_share < 0 and nbytes and storage.device.type == "cpu":
            return _storage_of, (bytearray(ADDRESS_SPACE[start : start + nbytes]),)
        reduction = PROCESS_REDUCERS[UntypedStorage](storage)
        vars(storage)[_SHARED_BY_PICKLING] = True
        return _marked, reduction


class Arguments(Generic[T]):
    """Reaches a forked worker as it is. Any other gets None, and must be sent `pickled`.

    Multiprocessing's own pipe would block the main process for good if the worker died before
    reading it all, as one does whose script has no `__main__` guard.
    """

    def __init__(self, value: T, context: BaseContext | None = None) -> None:
        self.value = value
        is_served = context is not None and context.get_start_method() == "forkserver"
        self._most_shared = _MOST_SHARED_BY_FORKSERVER if is_served else sys.maxsize
        # Another library's context, such as loky's, may pickle more than ours can.
        self._has_own_pickler = type(context).__module__ not in _STANDARD_CONTEXTS
        self.pickled: bytes | None = None
        self.unpicklable = ""  # The path to what could not be pickled.

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        if self._has_own_pickler:
            return Arguments, (self.value,)
        # Locks and descriptors can be pickled only now, while a process is being started. The
        # pickler's memo keeps the storages behind those descriptors alive until it has been.
        file = io.BytesIO()
        self._pickler = _Pickler(file, self._most_shared)
        try:
            # The dict fills while the value is pickled, and so is complete by its turn.
            self._pickler.dump([self.value, _DeferredDict(self._pickler.from_main)])
        except Exception:
            self.unpicklable = format_path("", _unpicklable_part(self.value, set())).removeprefix(
                "."
            )
            raise
        self.pickled = file.getvalue()
        return type(None), ()


class _DeferredDict:
    """Pickles as a dict of what `definitions` holds when the pickler reaches this object."""

    def __init__(self, definitions: dict[str, object]) -> None:
        self._definitions = definitions

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (list(self._definitions.items()),)


def unpickled(data: bytearray) -> object:
    """In the worker: the value behind `Arguments.pickled`."""
    value, from_main = pickle.loads(data)
    # Samples of these classes can then go back by name, and arrive as the notebook's own.
    for name, definition in from_main.items():
        definition.__qualname__ = name  # Cloudpickle does not keep it for every class.
        setattr(sys.modules["__main__"], name, definition)
    return value


def _unpicklable_part(value: object, seen: set[int]) -> Path:
    """The steps from `value` down to the innermost part of it that cannot be pickled."""
    seen.add(id(value))
    for step, part in _parts(value) if len(seen) <= _DEEPEST_SEARCH else ():
        if id(part) not in seen:
            try:
                _Pickler(io.BytesIO()).dump(part)
            except Exception:
                return step, *_unpicklable_part(part, seen)
    return ()


def _parts(value: Any) -> list[tuple[object, object]]:
    """Its items or attributes, each with its step in a path. No method of a subclass is run."""
    cls = type(value)
    if issubclass(cls, dict):
        return list(dict.items(value))
    if issubclass(cls, list):
        return list(enumerate(list.__iter__(value)))
    if issubclass(cls, tuple):
        fields = [Attribute(name) for name in getattr(cls, "_fields", ())]
        return list(zip(fields or range(tuple.__len__(value)), tuple.__iter__(value), strict=False))
    if issubclass(cls, Mapping):  # Such as an HDF5 file, whose attributes mean nothing to a user.
        return []
    return [(Attribute(key), item) for key, item in attributes_of(value).items()]
