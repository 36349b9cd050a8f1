"""The usual case: fields whose samples are alike, stacked with most checks left to torch.

Any other field comes back as None. The careful way then finds out what is wrong, and says so.
"""

from __future__ import annotations

import itertools
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor import native
from ..tensor.base import NAMES_ATTRIBUTE
from ..tensor.carriers import NATIVE
from ..tensor.named_tensor import NamedTensor
from .column import finished
from .job import Job
from .stack import MISMATCH, common_dtype, stacked

_attributes = attrgetter("__dict__")
_UNUSUAL = (*MISMATCH, TypeError, AttributeError)


def stack_simple(cells: Any, width: int, job: Job) -> list[Tensor | None]:
    """The batch of each of `width` fields. `cells` lists them sample by sample."""
    batches: list[Tensor | None] = [None] * width
    try:
        chosen = _bare_fields(cells, width)
    except _UNUSUAL:
        return batches
    for i in itertools.compress(range(width), chosen):
        try:
            values = cells[i::width]
            batches[i] = (_plain if type(values[0]) is Tensor else _named)(values, job)
        except _UNUSUAL:
            continue
    return batches


def _bare_fields(cells: Any, width: int) -> list[bool]:
    """Which fields are tensors with no attributes but their names, the same in every sample."""
    chosen = list(map(_is_bare, cells[:width]))
    count = chosen.count(True)
    if not count:
        return []
    # One pass in the order in which the samples were made misses the cache least.
    tensors = cells if count == width else itertools.compress(cells, itertools.cycle(chosen))
    found = list(map(_attributes, tensors))
    first = found[:count]
    are_alike = found == first * (len(found) // count) if any(first) else not any(found)
    return chosen if are_alike else []


def _is_bare(value: Any) -> bool:
    if type(value) is NamedTensor:
        return len(value.__dict__) == 1 and NAMES_ATTRIBUTE in value.__dict__
    return type(value) is Tensor and not value.__dict__


def _named(values: Any, job: Job) -> Tensor | None:
    first, batch_dim = values[0], job.batch_dim
    names = first._names
    with subclasses_disabled():
        if first.layout is not torch.strided or first.is_nested:
            return None
        batch: Any = stacked(values, 0, job)
    if (job.in_worker and batch.requires_grad) or (batch_dim is not None and batch_dim in names):
        return None
    batch.__class__ = NamedTensor
    batch._names = (batch_dim, *names)
    return batch  # type: ignore[no-any-return]


def _plain(values: Any, job: Job) -> Tensor | None:
    first = values[0]
    if first.layout is not torch.strided or first.is_nested:
        return None
    batch = _native(values, job) if native.has_names(first) else stacked(values, 0, job)
    return None if batch is None or (job.in_worker and batch.requires_grad) else batch


def _native(values: Any, job: Job) -> Tensor | None:
    first, names = values[0], native.names(values[0])
    if not native.are_alike(values) or (job.batch_dim is not None and job.batch_dim in names):
        return None
    shape = (len(values), *first.shape)
    if not 0 < first.ndim < 3:  # Here cat and stack may choose different memory formats.
        batch = stacked([native.stripped(tensor) for tensor in values], 0, job)
    elif job.is_large(first.nbytes * len(values)):
        batch = job.empty(shape, common_dtype(values), first.device)
        native.concatenated(values, batch.flatten(0, 1))
    else:
        batch = native.concatenated(values).resize_(shape)
    return finished(batch, NATIVE, (job.batch_dim, *names), job)
