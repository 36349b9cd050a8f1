"""Pickles a worker's dataset and functions for spawn and forkserver, names and attributes too."""

from __future__ import annotations

import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._torch_private import is_mapped_file
from ..tensor.carriers import PLAIN_TYPES
from ..tensor.pickling import needs_our_reducer, reduce_tensor

# Torch moves a dataset's tensors to shared memory to get them into a worker. Samples cut from them
# must still be copied, as under fork, or a buffer that is refilled would change delivered batches.
_SHARED_BY_PICKLING = "_shared_by_pickling"
_STANDARD_CONTEXTS = ("builtins", "multiprocessing.context")  # The default one is a module.


def is_shared_on_purpose(storage: UntypedStorage) -> bool:
    return (
        storage.is_shared()
        and _SHARED_BY_PICKLING not in vars(storage)
        and not is_mapped_file(storage)
    )


def _marked(rebuild: Any, args: tuple[Any, ...]) -> Any:
    # On torch 2.8 a tensor over the rebuilt storage has another Python object for it.
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(rebuild(*args)).untyped_storage()
    vars(storage)[_SHARED_BY_PICKLING] = True
    return storage


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if needs_our_reducer(value) or (type(value) in PLAIN_TYPES and _is_lazy(value)):
                return reduce_tensor(value)
        elif type(value) is UntypedStorage and not is_shared_on_purpose(value):
            reduction = self.dispatch_table[UntypedStorage](value)
            vars(value)[_SHARED_BY_PICKLING] = True
            return _marked, reduction
        return NotImplemented


def _is_lazy(tensor: Tensor) -> bool:
    """Whether it has a pending conjugation or negation, which torch's reducer would drop."""
    return tensor.layout is torch.strided and (tensor.is_conj() or tensor.is_neg())


class Arguments:
    """Reaches a forked worker as it is. Any other gets None, and must be sent `pickled`.

    Multiprocessing's own pipe would block the main process for good if the worker died before
    reading it all, as one does whose script has no `__main__` guard.
    """

    def __init__(self, value: Any, context: Any = None) -> None:
        self.value = value
        # Another library's context, such as loky's, may pickle more than ours can.
        self._has_own_pickler = type(context).__module__ not in _STANDARD_CONTEXTS
        self.pickled: bytes | None = None

    def __reduce__(self) -> Any:
        if self._has_own_pickler:
            return Arguments, (self.value,)
        # Locks and descriptors can be pickled only now, while a process is being started. The
        # pickler's memo keeps the storages behind those descriptors alive until it has been.
        file = io.BytesIO()
        self._pickler = _Pickler(file)
        self._pickler.dump(self.value)
        self.pickled = file.getvalue()
        return type(None), ()
