"""What is known about the batch being collated, and how errors say where they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..tensor.containers import Path, format_path

Allocator = Callable[[tuple[int, ...], torch.dtype, int], torch.Tensor]
# Takes a key that identifies the warning across batches, and its text.
Warn = Callable[[str, str], None]

# Below this size, a field is cheaper to copy than to place in shared memory.
LARGE_BYTES = 1 << 17


class CollateError(RuntimeError):
    """Samples cannot be made into a batch. The message says which field and sample, and the fix."""

    __module__ = "namedloader"


@dataclass(slots=True)
class Job:
    batch_dim: str | None
    warn: Warn
    in_worker: bool
    # Whether the batch must survive a stock loader's pickling and pinning.
    portable: bool
    allocate: Allocator | None = None
    indices: Sequence[Any] | None = None

    def sample(self, position: int) -> str:
        if self.indices is None:
            return f"sample {position} of the batch"
        index = self.indices[position]
        return f"sample {index!r}" if isinstance(index, str) else f"sample {index}"

    def is_large(self, nbytes: int) -> bool:
        # A stock worker would move even the smallest field to shared memory afterwards.
        return self.allocate is not None and nbytes >= (1 if self.portable else LARGE_BYTES)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> torch.Tensor:
        """Contiguous memory for a field, in the place where the batch will be read."""
        nbytes = math.prod(shape) * dtype.itemsize
        if self.allocate is not None and self.is_large(nbytes) and device.type == "cpu":
            return self.allocate(shape, dtype, nbytes)
        return torch.empty(size=shape, dtype=dtype, device=device)


def field(path: Path) -> str:
    return f"field {format_path('', path)}" if path else "the whole sample"


def problem(path: Path, text: str, kind: type[Exception] = CollateError) -> Exception:
    return kind(f"{field(path)}: {text}")


def described(value: Any) -> str:
    """A value by its type alone: its repr could be huge, or read device memory."""
    return "None" if value is None else f"a value of type {type(value).__name__}"


def mixed_types(path: Path, job: Job, values: Sequence[Any], position: int, kind: Any) -> Exception:
    has_none = values[0] is None or values[position] is None
    fix = "Return a placeholder in place of None." if has_none else "Return one type for it."
    return problem(
        path,
        f"{job.sample(position)} has {described(values[position])}, "
        f"but {job.sample(0)} has {described(values[0])}. {fix}",
        kind,
    )
