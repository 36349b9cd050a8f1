"""What is known about the batch being collated, and how errors say where they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor

from .._torch_private import Unintercepted
from ..limits import LARGE_BYTES
from ..tensor.arrays import ADDRESS_SPACE, TORCH_DTYPES, Array
from ..tensor.containers import Attribute, Path, format_path
from .orders import Orders

Allocator = Callable[[tuple[int, ...], torch.dtype, int], Tensor]

CPU = torch.device("cpu")


class CollateError(RuntimeError):
    """Samples cannot be made into a batch. The message says which field and sample, and the fix."""

    __module__ = "namedloader"

    #: The keys and positions that lead to the field, as a tuple. None if no field is to blame.
    field: Path | None = None
    #: The sample's index in the dataset, else its position in the batch. None if none is to blame.
    index: object = None


class Destination(Enum):
    """Where a batch goes from the collator."""

    CALLER = auto()  # Perhaps a stock loader without workers, which may pin it.
    STOCK_WORKER = auto()
    OUR_LOADER = auto()
    OUR_WORKER = auto()


@dataclass(slots=True)
class CollateContext:
    destination: Destination
    allocate: Allocator | None = None
    indices: Sequence[object] | None = None
    offset: int = 0  # The position in the batch of the first of the values at hand.
    has_real_memory: bool = True  # Unless a mode or a transform is active.
    # Where samples may be skipped, all that fail a Check are listed here, by position.
    failed_checks: dict[int, Exception] | None = None
    samples: Sequence[object] | None = None  # Of the whole batch, while it is collated.
    # By a sample's position and a dimension: the labels that its fields have had so far.
    labels: dict[tuple[int, Hashable], list[object]] | None = None
    # By each dimension that is padded or joined: every sample's size in each field that has it.
    extents: dict[str, list[Sequence[int]]] | None = None
    orders: Orders | None = None  # In our loader, those of the earlier batches.

    @property
    def leaves_process(self) -> bool:
        return self.destination in (Destination.STOCK_WORKER, Destination.OUR_WORKER)

    @property
    def is_for_stock(self) -> bool:
        """Whether the batch must survive a stock loader's pickling and pinning."""
        return self.destination in (Destination.CALLER, Destination.STOCK_WORKER)

    def index(self, position: int) -> object:
        position += self.offset
        return position if self.indices is None else self.indices[position]

    def whole_sample(self, position: int) -> object:
        return None if self.samples is None else self.samples[position + self.offset]

    def sample(self, position: int) -> str:
        index = self.index(position)
        if self.indices is None:
            return f"sample {index} of the batch"
        return f"sample {index!r}" if isinstance(index, str) else f"sample {index}"

    def is_large(self, nbytes: int) -> bool:
        """Whether a field of this size is made in shared memory."""
        if self.allocate is None or not self.has_real_memory:
            return False
        # A stock worker would move even the smallest field there afterwards.
        return nbytes >= (1 if self.destination is Destination.STOCK_WORKER else LARGE_BYTES)

    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU
    ) -> Tensor:
        """Contiguous memory for a field, in the place where the batch will be read."""
        if self.allocate is not None and device == CPU:
            nbytes = math.prod(shape) * dtype.itemsize
            if self.is_large(nbytes):
                return self.allocate(shape, dtype, nbytes)
        return torch.empty(size=shape, dtype=dtype, device=device)

    def empty_array(
        self, shape: tuple[int, ...], dtype: np.dtype[np.generic]
    ) -> tuple[Tensor, Array]:
        """A new tensor, and an array to fill it through, which must not outlive it. `numpy()`
        would cost more, and forbid the tensor to be resized ever after."""
        if self.has_real_memory:
            tensor = self.empty(shape, TORCH_DTYPES[dtype])
            return tensor, np.ndarray(shape, dtype, ADDRESS_SPACE[tensor.data_ptr() :])
        with Unintercepted():
            tensor = self.empty(shape, TORCH_DTYPES[dtype])
            return tensor, np.ndarray(shape, dtype, ADDRESS_SPACE[tensor.data_ptr() :])

    def tensor_of(self, array: Array) -> Tensor:
        tensor, target = self.empty_array(array.shape, array.dtype)
        target[...] = array
        return tensor

    def error(
        self, path: Path, text: str, position: int | None, kind: type[Exception] = CollateError
    ) -> Exception:
        """About the sample at `position`."""
        error = problem(path, text, kind)
        vars(error)["index"] = None if position is None else self.index(position)
        return error

    def fail_check(self, path: Path, text: str, position: int, cause: Exception | None) -> None:
        error = self.error(path, text, position)
        error.__cause__ = cause
        if self.failed_checks is None:
            raise error
        self.failed_checks.setdefault(self.offset + position, error)


def describe_field(path: Path) -> str:
    return f"field {format_path('', path)}" if path else "the whole sample"


def describe_type(value: object) -> str:
    """A value by its type alone: its repr could be huge, or read device memory."""
    return "None" if value is None else f"a value of type {type(value).__name__}"


def problem(path: Path, text: str, kind: type[Exception] = CollateError) -> Exception:
    error = kind(f"{describe_field(path)}: {text}")
    vars(error).update(field=_plain(path), index=None)
    return error


def _plain(path: Path) -> Path:
    return tuple(str(key) if isinstance(key, Attribute) else key for key in path)


def as_list_hint(path: Path) -> str:
    spec: object = path[-1] if path else True
    for key in reversed(_plain(path[:-1])):
        spec = {key: spec}
    return f"as_list={spec!r} to get a list with one entry for each sample"


def mixed_types(
    path: Path,
    context: CollateContext,
    values: Sequence[object],
    position: int,
    kind: type[Exception],
) -> Exception:
    has_none = values[0] is None or values[position] is None
    fix = "Return a placeholder in place of None" if has_none else "Return one type for it"
    text = (
        f"{context.sample(position)} has {describe_type(values[position])}, "
        f"but {context.sample(0)} has {describe_type(values[0])}. {fix}, or pass "
        f"{as_list_hint(path)}."
    )
    return context.error(path, text, 0 if values[0] is None else position, kind)
