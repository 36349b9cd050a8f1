"""Walks the samples of a batch in step, choosing for each field as `default_collate` would."""

from __future__ import annotations

import functools
import numbers
import pathlib
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _torch_private as stock
from ..tensor.arrays import is_data_array
from ..tensor.carriers import is_foreign
from ..tensor.containers import Kind, Path, keys_of, kind_of, rebuilt, undeclared_attributes
from ..tensor.named_tensor import NamedTensor
from . import checks
from .column import Column
from .job import CollateError, Job, described, field, mixed_types, problem
from .simple import stack_simple
from .specs import Specs, for_children, require_none
from .stack import stack

_FOR_ARRAYS = (stock.collate_tensors, stock.collate_tensors_privately, stock.collate_arrays)


class NoneAmongIntegers(CollateError, TypeError):
    """Stock raises TypeError for a None elsewhere, but RuntimeError among integers."""


class Branch:
    """A container whose fields wait for sizes that depend on the rest of the batch."""

    def __init__(self, template: Any, kind: Kind, fields: dict[Any, Any]) -> None:
        self.template, self.kind, self.fields = template, kind, fields


def completed(node: Any) -> Any:
    if type(node) is Branch:
        fields = {key: completed(child) for key, child in node.fields.items()}
        return rebuilt(node.template, node.kind, fields)
    return node.result if type(node) is Column else node


def _registered(value: Any) -> Callable[..., Any] | None:
    function = stock.collate_functions.get(type(value))
    if function is None:
        for cls, candidate in stock.collate_functions.items():
            if isinstance(value, cls):
                return candidate
    return function


def _tensors_are_ours() -> bool:
    functions = stock.collate_functions
    return functions.get(Tensor) in _FOR_ARRAYS and NamedTensor not in functions


def collate(
    values: Any, path: Path, specs: Specs | None, job: Job, waiting: list[Column] | None
) -> Any:
    """One field's batch. With `waiting`, arrays are listed there and containers are Branches."""
    first = values[0]
    function = _registered(first)
    if function in _FOR_ARRAYS or (function is None and is_data_array(first)):
        return _arrays(values, path, specs, job, waiting)
    if function in stock.COLLATE_NUMBERS:
        batch = _numbers(function, values, path, job)
        if specs is not None and specs.check is not None:
            # One at a time, since the batch has promoted them all to one dtype.
            own = [_alone(value) for value in values]
            checks.apply(specs.check, Column(own, path, specs, job))
        if specs is None or specs.names is None:
            return batch
        return _arrays(batch.unbind(), path, specs._replace(check=None), job, waiting)
    if function is not None:
        return _by_other(function, values, path, specs, job)
    kind = kind_of(first)
    if kind is None:
        return _opaque(values, path, specs, job)
    keys = keys_of(first, kind)
    cells, width = _cells(values, kind, keys, path, job), len(keys)
    children: Any = for_children(specs, kind, keys, values, path) if specs else [None] * width
    # With no options, a field of tensors skips the choices above.
    is_direct = specs is None and _tensors_are_ours()
    batches = stack_simple(cells, width, job) if is_direct else [None] * width
    fields: dict[Any, Any] = dict(zip(keys, batches, strict=True))
    # Stock collation gives a field of strings in this container.
    container = list if kind in (Kind.MAPPING, Kind.DATACLASS) else tuple
    for i, key in enumerate(keys):
        if batches[i] is None:
            column = container(cells[i::width])
            fields[key] = collate(column, (*path, key), children[i], job, waiting)
    if kind is Kind.DATACLASS:
        fields.update(undeclared_attributes(values, keys))
    template = [] if kind is Kind.SEQUENCE and isinstance(first, tuple) else first
    return rebuilt(template, kind, fields) if waiting is None else Branch(template, kind, fields)


def _arrays(
    values: Any, path: Path, specs: Specs | None, job: Job, waiting: list[Column] | None
) -> Any:
    check = specs.check if specs else None
    if waiting is None and check is None and (specs is None or specs.names is None):
        (batch,) = stack_simple(values, 1, job)
        if batch is not None:
            return batch
    column = Column(values, path, specs, job)
    if check is not None:
        checks.apply(check, column)
    if waiting is None:
        return stack(column)
    waiting.append(column)
    return column


def _alone(number: Any) -> Tensor:
    return torch.as_tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def _numbers(function: Any, values: Any, path: Path, job: Job) -> Any:
    try:
        return function(values)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        kind = CollateError if type(error) is RuntimeError else type(error)
        for i, value in enumerate(values):
            if not isinstance(value, (numbers.Number, np.bool_)):
                if value is None and kind is CollateError:
                    kind = NoneAmongIntegers
                raise mixed_types(path, job, values, i, kind) from None
            try:
                function([values[0], value])
            except type(error):
                text = f"no tensor can hold the {value!r} of {job.sample(i)} ({error})."
                raise problem(path, f"{text} Return it as a float or a str.", kind) from None
        raise problem(path, str(error), kind) from error


def _by_other(function: Any, values: Any, path: Path, specs: Specs | None, job: Job) -> Any:
    """Strings, and types that a library or the user put in torch's `default_collate_fn_map`."""
    first = values[0]
    if specs and isinstance(first, Tensor) and (specs.names is None or is_foreign(first)):
        column = Column(values, path, specs, job)
        if specs.check is not None:
            checks.apply(specs.check, column)
    else:
        require_none(specs, first, path)
    try:
        return function(values, collate_fn_map=stock.collate_functions)
    except Exception as error:
        if hasattr(error, "add_note"):
            error.add_note(f"Raised while collating {field(path)}.")
        raise


def _opaque(values: Any, path: Path, specs: Specs | None, job: Job) -> Any:
    first = values[0]
    if first is not None and not isinstance(first, pathlib.PurePath):
        raise problem(
            path,
            f"{job.sample(0)} has {described(first)}, which cannot be collated. Return tensors, "
            "arrays, numbers, strings or containers of them, or add the type to torch's "
            "default_collate_fn_map.",
            TypeError,
        )
    for i, value in enumerate(values):
        if not (value is None if first is None else isinstance(value, (pathlib.PurePath, str))):
            raise mixed_types(path, job, values, i, TypeError)
    if first is None:
        return None
    require_none(specs, first, path)
    return list(values)


def _cells(values: Any, kind: Kind, keys: list[Any], path: Path, job: Job) -> list[Any]:
    """The fields of the first sample, then those of the second, and so on."""
    cells: list[Any] = []
    if kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE):
        try:
            for sample, value in enumerate(values, 1):
                cells.extend(value)
                if len(cells) != sample * len(keys):
                    raise ValueError("the samples differ in length.")
            return cells
        except (TypeError, ValueError):
            _explain_lengths(values, path, job)
            raise
    getter = itemgetter if kind is Kind.MAPPING else attrgetter
    try:
        if keys:
            rows = map(getter(*keys), values)
            cells = functools.reduce(list.__iadd__, rows, cells) if len(keys) > 1 else list(rows)
        if kind is Kind.MAPPING and sum(map(len, values)) > len(keys) * len(values):
            _warn_of_extra_keys(values, path, job)
    except (LookupError, TypeError, AttributeError):
        _explain_keys(values, kind, keys, path, job)
        raise
    return cells


def _explain_lengths(values: Sequence[Any], path: Path, job: Job) -> None:
    for i, value in enumerate(values):
        if not hasattr(value, "__len__") or (torch.is_tensor(value) and value.ndim == 0):
            raise mixed_types(path, job, values, i, TypeError) from None
        if len(value) != len(values[0]):
            raise problem(
                path,
                f"{job.sample(i)} has {len(value)} items, but {job.sample(0)} has "
                f"{len(values[0])}. Each element in the batch should be of equal size: for data of "
                "varying length, return a named tensor and pass pad= or concat=.",
            ) from None


def _explain_keys(values: Sequence[Any], kind: Kind, keys: list[Any], path: Path, job: Job) -> None:
    for i, value in enumerate(values):
        if kind_of(value) is not kind:
            raise mixed_types(path, job, values, i, TypeError) from None
        present = keys_of(value, kind)
        for key in keys:
            if key not in present:
                text = (
                    f"{job.sample(i)} has no key {key!r}, which {job.sample(0)} has. "
                    "Give every sample the same keys."
                )
                raise problem(path, text, KeyError if kind is Kind.MAPPING else TypeError) from None


def _warn_of_extra_keys(values: Sequence[Any], path: Path, job: Job) -> None:
    holders = {key: i for i, value in enumerate(values) for key in value if key not in values[0]}
    for key, i in holders.items():
        name = field((*path, key))
        # Python shows a warning once for each text, so a position in the batch stays out of it.
        holder = "a later sample" if job.indices is None else job.sample(i)
        job.warn(
            name,
            f"{name} is dropped: {holder} has it, but the first sample of its batch does not. "
            "Give every sample the same keys.",
        )
