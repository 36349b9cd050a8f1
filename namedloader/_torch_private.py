"""Every use of a private torch API. A new torch release should need changes here only."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._utils import ExceptionWrapper as ExceptionWrapper
from torch.utils.data import DataLoader, _utils, dataloader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker

T = TypeVar("T")

# ---- tensors ----

TensorBase: Any = torch._C.TensorBase
subclasses_disabled: Any = torch._C.DisableTorchFunctionSubclass
subclasses_enabled: Callable[[], bool] = torch._C._is_torch_function_enabled
no_torch_function: Any = torch._C._disabled_torch_function_impl
pickled_state: Callable[[Any], Any] = torch._utils._get_obj_state
PARAMETER_FLAG = "_is_param"


def set_pickled_state(tensor: torch.Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, state)
    else:
        tensor.__setstate__(state)


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    """Whether instances may be wrappers, with no memory of their own."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_mapped_file(storage: torch.UntypedStorage) -> bool:
    """Whether a storage that counts as shared has no descriptor to share, as after `from_file`."""
    if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        return False
    try:
        return bool(storage._get_shared_fd() < 0)  # type: ignore[attr-defined]
    except RuntimeError:  # It was shared under the other strategy.
        return False


def needs_untyped_storage(dtype: torch.dtype) -> bool:
    """Whether torch has no storage class for `dtype`, which makes its own pickles unreadable."""
    return dtype in torch.storage._new_dtypes()


# ---- compilers and function transforms ----


def run_while_tracing(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """`torch.compiler.assume_constant_result`, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def allow_in_compiled_graphs(types: list[type]) -> None:
    """On torch 2.12 and 2.13, AOTAutograd refuses every tensor subclass not on this list."""
    if "torch._dynamo" not in sys.modules:
        return
    from torch._functorch._aot_autograd import runtime_wrappers

    handled = getattr(runtime_wrappers, "HANDLED_TYPES", None)
    if handled is not None:
        vars(runtime_wrappers)["HANDLED_TYPES"] = tuple(dict.fromkeys([*handled, *types]))


def register_function_alias(alias: Callable[..., Any], original: Callable[..., Any]) -> None:
    if not hasattr(torch.jit, "script"):
        return
    from torch.jit import _builtins

    operator = _builtins._find_builtin(original)
    if operator is not None:
        _builtins._register_builtin(alias, operator)


def inside_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def transforms_suspended() -> Any:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def mapped_dimension(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The level and hidden position of the dimension that `tensor`'s outermost wrapper maps."""
    functorch = torch._C._functorch
    if not functorch.is_batchedtensor(tensor):
        return None
    return functorch.maybe_get_level(tensor), functorch.maybe_get_bdim(tensor)


# ---- collation ----

collate_functions: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
collate_tensors = _collate.collate_tensor_fn
collate_arrays = _collate.collate_numpy_array_fn
collate_strings = _collate.collate_str_fn
COLLATE_NUMBERS = (
    _collate.collate_int_fn,
    _collate.collate_float_fn,
    _collate.collate_numpy_scalar_fn,
)


def shared_empty(shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(nbytes)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, ())


def collate_tensors_privately(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """What `default_collate` does with tensors outside a worker."""
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        return collate_tensors(batch, collate_fn_map=collate_fn_map)
    return torch.stack(batch)


def keep_collation_private() -> None:
    """Stop `default_collate` from making a shared-memory file for each field. For our workers."""
    if collate_functions.get(torch.Tensor) is collate_tensors:
        collate_functions[torch.Tensor] = collate_tensors_privately


# ---- iterators ----


def task_indices(task: Any) -> Any:
    """What the sampler gave for a task. None for a message that starts an epoch or stops."""
    return task[1] if type(task) is tuple else None


def is_batch(task: Any, result: Any) -> bool:
    return type(task) is int and not isinstance(result, _worker._IterableDatasetStopIteration)


class HookedLoader(DataLoader[T]):
    def _get_iterator(self) -> Any:
        return self._start()

    def _start(self) -> Any:
        raise NotImplementedError


class LocalIterator(dataloader._SingleProcessDataLoaderIter):
    """Torch's iterator for `num_workers=0`, with its private members under stable names."""

    def take_over_pinning(self) -> bool:
        """Stop torch from pinning, and say whether it would have."""
        pins, self._pin_memory = self._pin_memory, False
        return pins

    def _next_index(self) -> Any:
        indices = super()._next_index()  # type: ignore[no-untyped-call]
        self.note_indices(indices)
        return indices

    def _next_data(self) -> Any:
        return self.deliver(super()._next_data)

    def note_indices(self, indices: Any) -> None:
        raise NotImplementedError

    def deliver(self, fetch: Callable[[], Any]) -> Any:
        raise NotImplementedError


class NotReady(Exception):
    """The next batch has not arrived. The iterator is as it was, and can be asked again."""


class WorkerIterator(dataloader._MultiProcessingDataLoaderIter):
    """Torch's iterator over workers, with its private members under stable names."""

    _early_deadline: float | None = None
    _held_tasks = 0

    def _next_data(self) -> Any:
        while self._held_tasks:
            self._held_tasks -= 1
            self._try_put_index()
        return self.deliver(super()._next_data)

    def fetch_early(self, patience: float) -> Any:
        """Take the next batch, but leave the sampler, and its random stream, until its turn."""
        self._early_deadline = time.monotonic() + patience
        try:
            return super()._next_data()  # type: ignore[no-untyped-call]
        finally:
            self._early_deadline = None

    def _get_data(self) -> Any:
        if self._early_deadline is None:
            return super()._get_data()  # type: ignore[no-untyped-call]
        remaining = max(self._early_deadline - time.monotonic(), 0)
        arrived, data = self._try_get_data(remaining)  # type: ignore[no-untyped-call]
        if not arrived:
            raise NotReady
        return data

    def _try_put_index(self) -> None:
        if self._early_deadline is not None and self._dataset_kind == dataloader._DatasetKind.Map:
            self._held_tasks += 1
        else:
            super()._try_put_index()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._held_tasks = 0
        self.begin_epoch()
        super()._reset(loader, first_iter)

    def shut_down(self) -> None:
        self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        if _utils is None or _utils.python_exit_status is not False:
            return  # The interpreter is exiting, and multiprocessing ends the workers.
        self.stop(super()._shutdown_workers if hasattr(self, "_tasks_outstanding") else None)

    def deliver(self, fetch: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def begin_epoch(self) -> None:
        raise NotImplementedError

    def stop(self, stop_workers: Callable[[], None] | None) -> None:
        """`stop_workers` is None if the iterator failed to start."""
        raise NotImplementedError
