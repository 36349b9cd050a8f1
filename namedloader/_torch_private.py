"""Every use of a private API of torch or of Python. A new release of either should need changes
here only."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import multiprocessing
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, dataloader, get_worker_info
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import signal_handling as _signal_handling
from torch.utils.data._utils import worker as _worker

if TYPE_CHECKING:  # A build of torch may have no torch.distributed.
    Store: TypeAlias = torch._C._distributed_c10d.Store

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])
Guard = Callable[[], AbstractContextManager[None]]

# ---- tensors ----

TensorBase: Any = torch._C.TensorBase
subclasses_disabled: Guard = torch._C.DisableTorchFunctionSubclass
subclasses_enabled: Callable[[], bool] = torch._C._is_torch_function_enabled
no_torch_function: Any = torch._C._disabled_torch_function_impl
pickled_state: Callable[[Any], Any] = torch._utils._get_obj_state
PARAMETER_FLAG = "_is_param"


def enable_subclasses() -> None:
    state: Any = torch._C
    state._set_torch_function_state(state._TorchFunctionState.ENABLED)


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


def never_traced(function: F) -> F:
    """`torch.compiler.disable`, without its slow import of Dynamo or a wrapper around each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def allow_in_compiled_graphs(types: list[type]) -> None:
    """On torch 2.12 and 2.13, AOTAutograd refuses every tensor subclass not on this list."""
    if "torch._dynamo" not in sys.modules:
        return
    from torch._functorch._aot_autograd import runtime_wrappers

    handled = getattr(runtime_wrappers, "HANDLED_TYPES", None)
    if handled is not None:
        vars(runtime_wrappers)["HANDLED_TYPES"] = tuple(dict.fromkeys([*handled, *types]))


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_export_input_query(func: object) -> bool:
    """Whether non-strict `torch.export` is making a fake of the tensor that `func` was called on.

    Making a fake reads `is_mkldnn`, which little else does. Older torch sets `is_exporting()` only
    after that, so this reads what export records about the call in progress.
    """
    if func != _IS_MKLDNN or (export := sys.modules.get("torch.export._trace")) is None:
        return False
    is_running = export._EXPORT_MODULE_HIERARCHY is not None
    return is_running and "strict" not in (export._EXPORT_FLAGS or ())


_IS_MKLDNN = torch.Tensor.is_mkldnn.__get__  # type: ignore[attr-defined]


def fake_of(real: torch.Tensor) -> torch.Tensor | None:
    """The fake tensor that the active FakeTensorMode has made of `real`, if any."""
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    if mode is None:
        return None
    converter = mode.fake_tensor_converter.meta_converter
    fake: torch.Tensor | None = converter.tensor_memo.get(
        converter.describer.lookup_tensor.get(real)
    )
    return fake


def changes_geometry(func: object) -> bool:
    """Whether it is one of torch.ops that changes sizes or strides in place, as `t_` does."""
    packet: Any = getattr(func, "overloadpacket", func)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or packet.__name__ == "detach_":
        return False
    return any(torch.Tag.inplace_view in getattr(packet, n).tags for n in packet.overloads())


def register_function_alias(alias: Callable[..., Any], original: Callable[..., Any]) -> None:
    alias._op = original  # type: ignore[attr-defined]  # Where torch.fx looks for a signature.
    if not hasattr(torch.jit, "script"):
        return
    from torch.jit import _builtins

    operator = _builtins._find_builtin(original)
    if operator is not None:
        _builtins._register_builtin(alias, operator)


def inside_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled  # type: ignore[attr-defined]
_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
_function_modes: Callable[[], int] = torch._C._len_torch_function_stack
_are_transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active


def is_intercepted() -> bool:
    """Whether a mode or a transform is active, under which a new tensor may have no memory."""
    return _dispatch_modes() + _function_modes() > 0 or _are_transforms_active()


class Unintercepted:
    """Within this, torch makes real and plain tensors, whatever mode or transform is active."""

    def __enter__(self) -> None:
        self._guards: list[AbstractContextManager[None]] = []
        if is_intercepted():
            for kind in ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch"):
                self._guards.append(getattr(torch._C, kind)())
                self._guards[-1].__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def transforms_suspended() -> AbstractContextManager[object]:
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
COLLATE_NUMBERS = (
    _collate.collate_int_fn,
    _collate.collate_float_fn,
    _collate.collate_numpy_scalar_fn,
)


def shared_empty(shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(nbytes)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, ())


def collate_tensors_privately(batch: list[torch.Tensor], *, collate_fn_map: Any = None) -> object:
    """What `default_collate` does with tensors outside a worker."""
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        return collate_tensors(batch, collate_fn_map=collate_fn_map)
    return torch.stack(batch)


# ---- workers ----


class _PipelineWorkerInfo(_worker.WorkerInfo):  # type: ignore[misc, unused-ignore]
    """What `get_worker_info()` returns in a worker of ours."""

    def __getattribute__(self, name: str) -> Any:
        if name == "id":
            _asked[:] = [True]
        return super().__getattribute__(name)


_asked: list[bool] = []


def has_asked_for_worker() -> bool:
    """Whether any code has read the worker's `id` since `forget_asking`."""
    return bool(_asked)


def forget_asking() -> None:
    _asked.clear()


def register_list_type(cls: type[list[Any]]) -> None:
    """Make code that walks a batch, such as torchvision's transforms, look inside such a list."""
    _pytree.register_pytree_node(
        cls, lambda items: (list(items), None), lambda items, _: cls(items)
    )


def in_stock_worker() -> bool:
    info = get_worker_info()
    return info is not None and type(info) is not _PipelineWorkerInfo


@contextlib.contextmanager
def hidden_worker_info() -> Iterator[None]:
    """Make `get_worker_info()` return None for a while."""
    info, _worker._worker_info = _worker._worker_info, None
    try:
        yield
    finally:
        _worker._worker_info = info


def become_worker(number: int, count: int, base_seed: int, dataset: Any) -> None:
    """Give this process the signal handlers, threads, seeds and identity of a stock worker."""
    _signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
    name_thread("pt_data_worker")
    torch.set_num_threads(1)
    seed = base_seed + number
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(_worker._generate_state(base_seed, number))
    _worker._worker_info = _PipelineWorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )
    # In a worker, default_collate makes a shared-memory file for each field, which we do not need.
    if collate_functions.get(torch.Tensor) is collate_tensors:
        collate_functions[torch.Tensor] = collate_tensors_privately


def name_thread(name: str) -> None:
    torch.multiprocessing._set_thread_name(name)


def shard_data_pipe(world_size: int, rank: int, worker: int) -> None:
    """Call in a worker, whose `get_worker_info()` holds the pipe."""
    dataloader._sharding_worker_init_fn(None, world_size, rank, worker)


def drawn_seed(generator: torch.Generator | None) -> int:
    """Draw a seed as stock draws its workers' base seed."""
    with Unintercepted():
        device = "cpu" if generator is None else generator.device
        return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def seed_shared_by_ranks(generator: torch.Generator | None, group: object) -> int:
    return int(dataloader._share_dist_seed(generator, group))


# ---- distributed ----


def store_under(prefix: str) -> Store:
    """Return the default process group's store, with a prefix before every key."""
    c10d: Any = torch.distributed.distributed_c10d
    return cast("Store", c10d.PrefixStore(prefix, c10d._get_default_store()))


def _with_default(group: Any) -> list[Any]:
    return [group, torch.distributed.group.WORLD]


def timeout_of(group: Any) -> datetime.timedelta:
    """A group with the "fake" backend has no timeout of its own, so it gets the default group's."""
    for each in _with_default(group):
        with contextlib.suppress(AttributeError, RuntimeError, IndexError):
            timeout: datetime.timedelta = each._get_backend(each._device_types[0]).options._timeout
            return timeout
    return torch.distributed.constants.default_pg_timeout


def collectives_so_far(group: Any) -> str:
    """Return how many collectives the group and the default group have issued, if they count
    them."""
    counts = []
    for each in _with_default(group):
        with contextlib.suppress(RuntimeError):
            counts.append(each._get_sequence_number_for_group())
    return repr(counts)


def keys_being_loaded() -> list[str]:
    """If `torch.distributed.checkpoint.load` is asking an object for its `state_dict()`, return the
    keys that the checkpoint has for that object. Torch passes nothing, so they come from the
    stack."""
    loading = getattr(
        sys.modules.get("torch.distributed.checkpoint.state_dict_loader"), "__dict__", None
    )
    for frame, _ in traceback.walk_stack(sys._getframe()) if loading else ():
        if frame.f_globals is loading and frame.f_code.co_name == "load":
            with contextlib.suppress(Exception):  # The load itself reports a missing checkpoint.
                stored = frame.f_locals["storage_reader"].read_metadata().state_dict_metadata
                return [key for key in stored if key.startswith(f"{frame.f_locals['key']}.")]
    return []


def separate_gloo_group(group: Any, store: object) -> Any:
    """Make a gloo group of the same ranks, with the same timeout.

    Unlike `new_group`, this needs no call on the ranks outside `group`, and changes the name of no
    later group.
    """
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.ProcessGroupGloo(store, group.rank(), group.size(), timeout_of(group))


# ---- loaders and their iterators ----


class HookedLoader(DataLoader[T]):
    """A loader whose iterators come from `_start`."""

    @never_traced
    def _get_iterator(self) -> Any:
        return self._start()

    def _start(self) -> Iterator[object]:
        raise NotImplementedError


def index_sampler(loader: DataLoader[T]) -> Iterable[Any]:
    """What gives the indices for each batch, or each index if there is no batching."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def length_reported(loader: DataLoader[T]) -> int | None:
    """The length that a stream gave when `len(loader)` was last called."""
    length: int | None = loader._IterableDataset_len_called
    return length


class HookedIterator(Generic[T]):
    """The private members of torch's iterators that torch and frameworks reach for."""

    @never_traced
    def _reset(self, loader: T) -> None:
        self.start_epoch(loader)

    def _shutdown_workers(self) -> None:
        self.close()

    @property
    def _workers(self) -> list[multiprocessing.process.BaseProcess]:
        return self.processes()

    def start_epoch(self, loader: T) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def processes(self) -> list[multiprocessing.process.BaseProcess]:
        raise NotImplementedError


def profiler_label(has_workers: bool) -> str:
    """The one that stock uses, by which tools find the time spent loading."""
    kind = "_MultiProcessingDataLoaderIter" if has_workers else "_SingleProcessDataLoaderIter"
    return f"enumerate(DataLoader)#{kind}.__next__"


# ---- multiprocessing ----

# The live table. Each ForkingPickler copies it, which is too slow to do for every batch.
PROCESS_REDUCERS: dict[type, Callable[[Any], Any]] = vars(ForkingPickler)["_extra_reducers"]


def send_to_child_processes(key: str, value: object) -> None:
    """Each Process copies this dict, and a spawned one unpickles it before its arguments."""
    multiprocessing.current_process()._config[key] = value  # type: ignore[attr-defined]


def is_starting_process() -> bool:
    """Whether this thread is pickling the arguments of a new process."""
    return multiprocessing.context.get_spawning_popen() is not None


def descriptor_for_child(descriptor: int) -> Any:
    """What gives a new process the descriptor by `detach()`. None if none is being started."""
    return multiprocessing.reduction.DupFd(descriptor) if is_starting_process() else None


def posix_shared_memory() -> ModuleType:
    """Has shm_open and shm_unlink. `shared_memory` would add two descriptors to each block."""
    return importlib.import_module("_posixshmem")


# ---- random ----

PYTHON_GENERATOR: Any = random._inst
_C_RANDOM: Any = random.Random.__mro__[1]
seed_python_twister: Callable[[int], None] = _C_RANDOM.seed.__get__(PYTHON_GENERATOR)
# The addresses of all that it holds in C: a position of 4 bytes, and then the 624 words.
PYTHON_TWISTER = slice(
    id(PYTHON_GENERATOR) + object.__basicsize__, id(PYTHON_GENERATOR) + _C_RANDOM.__basicsize__
)
# A part of the memory of torch's global generator, which any draw changes. It has the twister's
# position and first words, and lies well within the object, whose twister alone has 2,500 bytes.
_TORCH_GENERATOR: Any = torch.default_generator
TORCH_TWISTER_HEAD = slice(_TORCH_GENERATOR._cdata + 64, _TORCH_GENERATOR._cdata + 256)
