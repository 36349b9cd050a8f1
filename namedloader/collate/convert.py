"""With `batch_size=None`: what `default_convert` does to one sample, plus `names=` and `check=`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tensor.arrays import from_array, holds_numbers, is_data_array
from ..tensor.carriers import NATIVE, attach_names, carrier_of, named, plain_data, taken_apart
from ..tensor.containers import Kind, Path, items_of, kind_of, rebuilt
from . import checks
from .column import Column, finished
from .job import Job
from .specs import Specs, for_children, require_none


def convert(value: Any, path: Path, specs: Specs, job: Job) -> Any:
    has_specs = specs.names is not None or specs.check is not None
    if is_data_array(value) and holds_numbers(value):
        value = named(value)
    elif isinstance(value, (np.ndarray, np.generic)) and holds_numbers(value):
        is_subclass = type(value).__module__ != "numpy"  # Stock leaves those alone.
        value = value if is_subclass and not has_specs else from_array(np.asarray(value))
    if isinstance(value, Tensor):
        return _tensor(value, path, specs, job)
    if isinstance(value, (int, float)) and has_specs:
        dtype = torch.float64 if isinstance(value, float) else None
        tensor = _tensor(torch.tensor(value, dtype=dtype), path, specs, job)
        return value if specs.names is None else tensor
    kind = kind_of(value)
    if kind is None or (kind is Kind.DATACLASS and not has_specs):
        if value is not None:
            require_none(specs, value, path)
        return value
    items = items_of(value, kind)
    children = for_children(specs, kind, [key for key, _ in items], [value], path)
    fields = {
        key: convert(item, (*path, key), child, job)
        for (key, item), child in zip(items, children, strict=True)
    }
    return rebuilt(
        [] if kind is Kind.SEQUENCE and isinstance(value, tuple) else value, kind, fields
    )


def _tensor(tensor: Tensor, path: Path, specs: Specs, job: Job) -> Tensor:
    if specs.names is not None or specs.check is not None:
        column = Column([tensor], path, specs, job, batched=False)
        if specs.check is not None:
            checks.apply(specs.check, column)
        if specs.names is not None:
            view = plain_data(column.tensors[0]).as_subclass(Tensor)
            tensor = attach_names(view, column.carrier, column.names)
            vars(tensor).update({key: own[0] for key, own in column.attributes.items()})
    if job.portable and carrier_of(tensor) == NATIVE:
        data, carrier, names, attributes = taken_apart(tensor)
        return finished(data, carrier, names, job, attributes)
    return tensor
