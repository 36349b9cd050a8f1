"""Turns containers, one for each sample, into one sequence for each of their fields."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from operator import attrgetter, iconcat, itemgetter
from typing import Any

import torch

from ..tensor.containers import Kind, Path, keys_of, kind_of
from ..tensor.parts import has_only_names, have_same_attributes
from .context import CollateContext, as_list_hint, mixed_types
from .numbers import is_one_type
from .table import OWN_TYPES, Alike, Table


def columns_of(
    values: Sequence[Any],
    kind: Kind,
    keys: list[Any],
    optional: list[Any],
    path: Path,
    context: CollateContext,
) -> list[Sequence[Any]]:
    """A mapping that lacks an `optional` key has None there."""
    if type(values) is Table:
        return values.columns
    if optional and kind is Kind.MAPPING:
        defaults = dict.fromkeys(optional)
        values = [{**defaults, **v} if isinstance(v, Mapping) else v for v in values]
    # The fields of the first sample, then those of the second, and so on.
    cells: list[Any] = []
    width = len(keys)
    if kind is Kind.SEQUENCE or kind is Kind.NAMEDTUPLE:
        for i, value in enumerate(values) if not is_one_type(values) else ():
            if isinstance(
                value, (Mapping, str, bytes)
            ):  # Its keys or letters would pass as fields.
                raise mixed_types(path, context, values, i, TypeError)
        try:
            cells = functools.reduce(iconcat, values, cells)
            if len(cells) != width * len(values) or len(set(map(len, values))) > 1:
                raise ValueError("the samples differ in length.")
        except (TypeError, ValueError):
            _explain_lengths(values, path, context)
            raise
    else:
        getter = itemgetter if kind is Kind.MAPPING else attrgetter
        try:
            if keys:
                rows = map(getter(*keys), values)
                cells = functools.reduce(iconcat, rows, cells) if width > 1 else list(rows)
            has_more = kind is Kind.MAPPING and sum(map(len, values)) > width * len(values)
        except (LookupError, TypeError, AttributeError):
            _explain_keys(values, kind, keys, path, context)
            raise
        if has_more:
            _refuse_extra_keys(values, path, context, keys)
    alike = _alike_fields(cells, width)
    return [Alike(cells[i::width]) if alike[i] else cells[i::width] for i in range(width)]


def _alike_fields(cells: list[Any], width: int) -> list[bool]:
    """One pass over all fields, in the order in which they were made, misses the cache least."""
    first = cells[:width]
    chosen = [type(value) in OWN_TYPES and has_only_names(value) for value in first]
    expected = [tensor.__dict__ for tensor in itertools.compress(first, chosen)]
    if len(expected) > 1:
        tensors = cells if all(chosen) else itertools.compress(cells, itertools.cycle(chosen))
        with contextlib.suppress(AttributeError):  # A later sample has no tensor there.
            if have_same_attributes(tensors, expected):
                return chosen
    return [False] * width


def _explain_lengths(values: Sequence[Any], path: Path, context: CollateContext) -> None:
    for i, value in enumerate(values):
        if not hasattr(value, "__len__") or (torch.is_tensor(value) and value.ndim == 0):
            raise mixed_types(path, context, values, i, TypeError) from None
        if len(value) != len(values[0]):
            text = (
                f"{context.sample(i)} has {len(value)} items, but {context.sample(0)} has "
                f"{len(values[0])}. Each element in the batch should be of equal size: for numbers "
                "of varying length, name the dimension with names= and pass pad= or concat=. For "
                f"anything else, pass {as_list_hint(path)}."
            )
            raise context.error(path, text, i) from None


def _explain_keys(
    values: Sequence[Any], kind: Kind, keys: list[Any], path: Path, context: CollateContext
) -> None:
    for i, value in enumerate(values):
        if kind_of(value) is not kind:
            raise mixed_types(path, context, values, i, TypeError) from None
        present = keys_of(value, kind)
        for key in keys:
            if key not in present:
                text = (
                    f"{context.sample(i)} has no key {key!r}, which {context.sample(0)} has. Give "
                    f"every sample the same keys, or pass {as_list_hint((*path, key))}."
                )
                error = KeyError if kind is Kind.MAPPING else TypeError
                raise context.error(path, text, i, error) from None


def _refuse_extra_keys(
    values: Sequence[Any], path: Path, context: CollateContext, keys: list[Any]
) -> None:
    for i, value in enumerate(values):
        for key in (key for key in value if key not in keys):
            text = (
                f"{context.sample(i)} has the key {key!r}, which {context.sample(0)} lacks. Give "
                f"every sample the same keys, or pass {as_list_hint((*path, key))}."
            )
            raise context.error(path, text, i, KeyError)
