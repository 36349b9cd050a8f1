"""One array field across the samples of a batch, brought to the same names and order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor import native
from ..tensor.arrays import from_array, holds_numbers, is_data_array
from ..tensor.base import NAMES_ATTRIBUTE
from ..tensor.carriers import (
    NATIVE,
    Carrier,
    attach_names,
    attributes_of,
    carrier_of,
    is_foreign,
    named,
    names_of,
    plain_data,
)
from ..tensor.containers import Path
from ..tensor.named_tensor import NamedTensor
from ..tensor.names import Names, NamingError, blank, inserted, removed, validated
from ..tensor.pickling import portable
from .job import Job, mixed_types, problem
from .specs import Specs

_attributes = attrgetter("__dict__")  # Faster than vars().


def is_array(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) or is_data_array(value)


def finished(
    batch: Tensor, carrier: Carrier, names: Names, job: Job, attributes: Any = None
) -> Tensor:
    batch = attach_names(batch, carrier, names)
    if attributes:
        vars(batch).update(attributes)
    if job.portable and (carrier == NATIVE or (attributes and type(batch) is Tensor)):
        return portable(batch)
    return batch


def have_same_attributes(tensors: Iterable[Any], expected: list[dict[str, Any]]) -> bool:
    """`expected` has an entry for each tensor of a sample. `tensors` goes sample by sample."""
    if not any(expected):
        return not any(map(_attributes, tensors))
    found = list(map(_attributes, tensors))
    return found == expected * (len(found) // len(expected))


def attribute_lists(tensors: Sequence[Tensor]) -> dict[str, list[Any]]:
    own = [attributes_of(tensor) for tensor in tensors]
    keys = dict.fromkeys(key for attributes in own for key in attributes)
    return {key: [attributes.get(key) for attributes in own] for key in keys}


class Column:
    """Unless `foreign`, work on `tensors` with subclasses disabled: they may be NamedTensors."""

    tensors: list[Tensor]
    names: Names
    carrier: Carrier
    result: Tensor

    def __init__(
        self, values: Sequence[Any], path: Path, specs: Specs | None, job: Job, batched: bool = True
    ) -> None:
        self.path, self.job = path, job
        self.fills = specs.fills if specs else ()
        self.batch_at: int | None = None  # Set if names= places the batch dimension.
        self.attributes: dict[str, list[Any]] = {}
        self.foreign = False
        wanted = self._wanted(specs.names if specs else None, batched)
        if not self._take_uniform(values, wanted):
            self._take_each([self._as_tensor(values, i) for i in range(len(values))], wanted)
        if batched and job.batch_dim is not None and job.batch_dim in self.names:
            raise self.error(
                f"{job.sample(0)} has names {self.names}, which include the batch dimension's. "
                "Rename that dimension, or choose another batch_dim=."
            )

    def error(self, text: str) -> Exception:
        return problem(self.path, text)

    def batch_names(self) -> Names:
        return inserted(self.names, self.batch_at or 0, self.job.batch_dim)

    def finish(self, batch: Tensor, names: Names) -> Tensor:
        return finished(batch, self.carrier, names, self.job, self.attributes)

    def _wanted(self, spec: Any, batched: bool) -> Names | None:
        if spec is None:
            return None
        if not isinstance(spec, (str, tuple, list)):
            raise self.error(f"it is an array, so names= needs a tuple of names, not {spec!r}.")
        listed = (spec,) if isinstance(spec, str) else tuple(spec)
        try:
            names = validated(listed, len(listed))
        except (NamingError, TypeError) as error:
            raise self.error(f"in names=, {error}") from None
        if batched and self.job.batch_dim is not None and self.job.batch_dim in names:
            self.batch_at = names.index(self.job.batch_dim)
            return removed(names, [self.batch_at])
        return names

    def _take_uniform(self, values: Sequence[Any], wanted: Names | None) -> bool:
        """The usual case, found without a Python step for each sample."""
        first = values[0]
        cls = type(first)
        if cls not in (Tensor, NamedTensor) or set(map(type, values)) != {cls}:
            return False
        if cls is NamedTensor:
            names = first.names
            if wanted not in (None, names):
                return False
            if not have_same_attributes(values, [{NAMES_ATTRIBUTE: names}]):
                return False
        else:
            names = blank(first.ndim) if wanted is None else wanted
            if not have_same_attributes(values, [{}]) or native.any_has_names(values):
                return False
            if wanted is not None and set(map(Tensor.dim, values)) != {len(wanted)}:
                return False
        self.tensors, self.names = list(values), names
        self.carrier = None if cls is Tensor and wanted is None else NamedTensor
        return True

    def _as_tensor(self, values: Sequence[Any], position: int) -> Tensor:
        value = values[position]
        if isinstance(value, Tensor):
            return value
        sample = self.job.sample(position)
        if is_array(value):
            if not holds_numbers(value):
                text = f"{sample} is an array of {value.dtype}, which no tensor can hold."
                raise problem(self.path, f"{text} Return numbers, or a list.", TypeError)
            try:
                return from_array(value) if isinstance(value, np.ndarray) else named(value)
            except (NamingError, TypeError) as error:
                raise problem(self.path, f"in {sample}, {error}", type(error)) from None
        try:
            if value is not None and isinstance(values[0], np.ndarray):
                return torch.as_tensor(value)  # Stock does so after a first array.
        except (TypeError, ValueError, RuntimeError):
            pass
        raise mixed_types(self.path, self.job, values, position, TypeError)

    def _take_each(self, tensors: list[Tensor], wanted: Names | None) -> None:
        carriers = [carrier for carrier in map(carrier_of, tensors) if carrier is not None]
        self.attributes = attribute_lists(tensors)
        strangers = [i for i, tensor in enumerate(tensors) if is_foreign(tensor)]
        if strangers and (wanted is not None or carriers):
            raise self.error(
                f"{self.job.sample(strangers[0])} is a {type(tensors[strangers[0]]).__name__}, "
                "whose own metadata would be lost if it were named. Leave the field unnamed, or "
                "convert it with .as_subclass(torch.Tensor)."
            )
        self.foreign = bool(strangers)
        self.carrier = carriers[0] if carriers else None if wanted is None else NamedTensor
        self.names = names_of(tensors[0]) if wanted is None else wanted
        self.tensors = tensors
        if self.carrier is not None:
            given = wanted is not None
            self.tensors = [self._aligned(t, i, given) for i, t in enumerate(tensors)]

    def _aligned(self, tensor: Tensor, position: int, given: bool) -> Tensor:
        own, names = names_of(tensor), self.names
        data = tensor if isinstance(tensor, NamedTensor) else plain_data(tensor)
        if own == names:
            return data
        if len(own) == len(names):
            if given and all(a is None or a == b for a, b in zip(own, names, strict=True)):
                return data
            if None not in own and set(own) == set(names):
                with subclasses_disabled():
                    return Tensor.permute(data, [own.index(name) for name in names])
        sample = self.job.sample(position)
        if not given:
            raise self.error(
                f"{sample} has names {own}, but {self.job.sample(0)} has {names}. "
                "Give every sample the same names; their order may differ."
            )
        if len(own) != len(names):
            raise self.error(
                f"names= gives {len(names)} names {names}, but {sample} has {len(own)} dimensions, "
                f"of sizes {tuple(tensor.shape)}. Give one name for each."
            )
        raise self.error(
            f"{sample} has names {own}, but names= gives {names}. It can name unnamed dimensions "
            "or reorder named ones; to change a name, use rename() in the dataset."
        )
