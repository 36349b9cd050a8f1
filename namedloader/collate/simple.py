"""The usual case: fields whose samples are alike, stacked with most checks left to torch.

Any other field comes back as None. The careful way then finds out what is wrong, and says so.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor import native
from ..tensor.base import NAMES_ATTRIBUTE
from ..tensor.carriers import NATIVE
from ..tensor.dispatch import adopt
from ..tensor.named_tensor import NamedTensor
from .column import finished, have_same_attributes
from .job import Job
from .stack import MISMATCH, common_dtype, stacked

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
    first = cells[:width]
    chosen = list(map(_is_bare, first))
    expected = [tensor.__dict__ for tensor in itertools.compress(first, chosen)]
    if not expected:
        return []
    # One pass in the order in which the samples were made misses the cache least.
    tensors = cells if all(chosen) else itertools.compress(cells, itertools.cycle(chosen))
    return chosen if have_same_attributes(tensors, expected) else []


def _is_bare(value: Any) -> bool:
    if type(value) is NamedTensor:
        return len(value.__dict__) == 1 and NAMES_ATTRIBUTE in value.__dict__
    return type(value) is Tensor and not value.__dict__


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _named(values: Any, job: Job) -> Tensor | None:
    first, batch_dim = values[0], job.batch_dim
    names = first._names
    with subclasses_disabled():
        if not _is_dense(first):
            return None
        batch = stacked(values, 0, job)
    if (job.in_worker and batch.requires_grad) or (batch_dim is not None and batch_dim in names):
        return None
    return adopt(NamedTensor, batch, (batch_dim, *names))  # type: ignore[no-any-return]


def _plain(values: Any, job: Job) -> Tensor | None:
    first = values[0]
    if not _is_dense(first):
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
