"""A batch, or a model's output, back to its samples."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import register_list_type
from ..tensor.carriers import names_of
from ..tensor.containers import (
    Kind,
    Path,
    format_path,
    is_opaque,
    is_tensor,
    items_of,
    kind_of,
    leaves,
    rebuilt,
)
from ..tensor.names import Names, removed, replaced
from ..tensor.parts import can_be_named, library_class, metadata_of, plain_data, with_metadata
from .context import CollateError
from .extents import Extents, extents_of
from .extras import INDEXES, PADDED
from .library_types import split_metadata


class Entries(list[object]):
    """A list with an entry for each sample, where a plain one could be taken for fields."""

    def __reduce__(self) -> tuple[type, tuple[()], None, Iterator[object]]:
        return Entries, (), None, iter(self)


torch.serialization.add_safe_globals([Entries])
register_list_type(Entries)


def as_entries(entries: list[object], is_alone: bool = False) -> list[object]:
    """:param is_alone: whether no stacked field will tell the number of samples."""
    counts = {len(entries), *itertools.islice(_sizes_in(entries), is_alone)}
    is_doubtful = any(_may_hold_fields(entries, count, None) for count in counts)
    return Entries(entries) if is_doubtful else entries


def _may_hold_fields(value: object, count: int, marks: set[str | None] | None) -> bool:
    """Whether each item of this container could be a field of a batch of `count` samples.

    :param marks: the names by which a field that is joined can be known.
    """
    kind = kind_of(value)
    items = [] if kind is None else [item for _, item in items_of(value, kind)]
    fields = [item for item in items if item is not None]
    return bool(fields) and all(_may_be_field(item, count, marks) for item in fields)


def _may_be_field(value: object, count: int, marks: set[str | None] | None) -> bool:
    if is_opaque(value):
        return False
    if isinstance(value, Tensor):
        # Without marks, any name could turn out to be that of a joined dimension.
        names = set(names_of(value)) - {None}
        is_marked = bool(names if marks is None else names & marks)
        return is_marked or (not value.is_nested and value.shape[:1] == (count,))
    if isinstance(value, (list, tuple)) and len(value) == count:
        return True
    return _may_hold_fields(value, count, marks)


def uncollate(batch: Any, /, *, batch_dim: str | None = None, **extents: object) -> list[Any]:
    """Return the list of samples in a batch, or in a model's output.

    :param batch_dim: the name of the batch dimension, if it is not ``"batch"`` and not first.
    :param extents: for a dimension, each sample's length or a mask, as in ``time=batch["mask"]``.
        Padding is removed, and a joined dimension is split. Padding on the left needs the mask.
        The lengths of a :class:`Pad` of several dimensions are given whole, once for each.
    """
    tensors = [leaf for _, leaf in leaves(batch) if is_tensor(leaf)]
    for dim in extents:
        if not any(dim in names_of(tensor) for tensor in tensors):
            raise CollateError(
                f"uncollate() was given {dim}=, but no field has that dimension. Name it first, "
                "with refine_names() or named()."
            )
    batch_dim = batch_dim or _batch_dim_of(tensors, extents)
    found = extents_of(extents, batch_dim, list(map(names_of, tensors)))
    counts = {len(each.places) for each in found.values()}
    if len(counts) > 1:
        raise CollateError(f"{' and '.join(extents)} are for different numbers of samples.")
    padded = {n for tensor in tensors if batch_dim in names_of(tensor) for n in names_of(tensor)}
    padded |= {dim for dim, each in found.items() if each.is_mask}
    splitter = _Splitter(batch_dim, found, padded)
    splitter.count = counts.pop() if counts else splitter.count_in(batch, tensors)
    splitter.batch_places = {n.index(batch_dim) for n in map(names_of, tensors) if batch_dim in n}
    return splitter.split(batch, ())


def _batch_dim_of(tensors: list[Tensor], extents: dict[str, object]) -> str:
    if not any("batch" in names_of(tensor) for tensor in tensors):
        given = [value for value in extents.values() if isinstance(value, Tensor)]
        firsts = [names_of(tensor)[0] for tensor in given or tensors if tensor.ndim]
        return next((name for name in firsts if name and name not in extents), "batch")
    return "batch"


class _Splitter:
    count: int
    batch_places: set[int]  # Where the named fields have their batch dimension.

    def __init__(
        self, batch_dim: str, extents: dict[str, Extents], padded: set[str | None]
    ) -> None:
        self._extents, places = extents, {dim: each.places for dim, each in extents.items()}
        self._batch_dim, self._places, self._padded = batch_dim, places, padded
        self._marks: set[str | None] = {batch_dim, *places}

    def count_in(self, batch: object, tensors: list[Tensor]) -> int:
        for tensor in tensors:
            if self._batch_dim in names_of(tensor):
                return tensor.shape[names_of(tensor).index(self._batch_dim)]
        guesses = list(_sizes_in(batch))
        fitting = [count for count in guesses if _may_hold_fields(batch, count, self._marks)]
        if type(batch) is Entries or (isinstance(batch, (list, tuple)) and not fitting):
            return len(batch)
        if not guesses:
            raise CollateError("uncollate() found no tensor or list with an entry for each sample.")
        return [*fitting, *guesses][0]

    def split(self, value: Any, path: Path) -> list[Any]:
        if is_opaque(value):
            return [value] * self.count
        if isinstance(value, Tensor):
            return self._split_tensor(value, path)
        kind = kind_of(value)
        if isinstance(value, np.ndarray) and value.shape[:1] == (self.count,):
            return list(value)
        if kind is None:  # Such as None, or a model's cache.
            return [value] * self.count
        has_one_for_each = kind is Kind.SEQUENCE and len(value) == self.count
        if has_one_for_each and (type(value) is Entries or not self._holds_fields(value)):
            return list(value)
        fields = {key: self.split(item, (*path, key)) for key, item in items_of(value, kind)}
        samples = [{key: each[i] for key, each in fields.items()} for i in range(self.count)]
        return [_like(value, kind, sample) for sample in samples]

    def _holds_fields(self, value: Sequence[object]) -> bool:
        # A loss or the offsets may stand beside the fields, and then one that is named tells.
        tensors = [item for item in value if is_tensor(item)]
        is_marked = any(self._marks.intersection(names_of(tensor)) for tensor in tensors)
        return is_marked or _may_hold_fields(value, self.count, self._marks)

    def _split_tensor(self, tensor: Tensor, path: Path) -> list[Tensor]:
        metadata, names, data = (
            metadata_of(tensor).of_a_result(),
            names_of(tensor),
            plain_data(tensor),
        )
        library = library_class(tensor) if can_be_named(tensor) else None
        data = data if library is None else data.as_subclass(Tensor)
        attributes = dict(metadata.attributes or {})
        indexed = attributes.pop(INDEXES, None)
        attributes.pop(PADDED, None)
        joined = self._joined_at(data, names, indexed is not None)
        own = metadata.names
        if joined is not None:
            lengths = list(map(len, self._places[str(names[joined])]))
            self._compare_sizes(replaced(names, joined, None), data, path)
            parts = list(data.split(lengths, joined))
        else:
            at = names.index(self._batch_dim) if self._batch_dim in names else 0
            if not data.ndim or (data.dtype is torch.int32 and data.shape == (self.count + 1,)):
                return [tensor] * self.count  # A loss, or the offsets: no sample's own.
            if data.shape[at] != self.count or names[at] not in (None, self._batch_dim):
                raise self._unsplittable(path, names, data, at)
            others = [place for place in self.batch_places if 0 < place < data.ndim]
            if self._batch_dim not in names and self.count in [data.shape[n] for n in others]:
                raise CollateError(
                    f"{format_path('batch', path)} has sizes {tuple(data.shape)}, of which several "
                    f"could count the {self.count} samples. Name that dimension "
                    f"{self._batch_dim!r}."
                )
            self._compare_sizes(names, data, path)
            parts, names = list(data.unbind(at)), removed(names, [at])
            own = None if own is None else removed(own, [at])
        parts = [self._cut(part, names, joined, i, path) for i, part in enumerate(parts)]
        if isinstance(indexed, str) and indexed in self._places:
            offsets = itertools.accumulate(map(len, self._places[indexed]), initial=0)
            parts = [part - offset for part, offset in zip(parts, offsets, strict=False)]
        held = [self._own(attributes, i) for i in range(len(parts))]
        if library is not None:
            theirs = split_metadata(library, attributes, len(parts), data.ndim)
            held = [each | other for each, other in zip(held, theirs, strict=True)]
        return [
            with_metadata(part, metadata._replace(names=own, attributes=each))
            for part, each in zip(parts, held, strict=True)
        ]

    def _compare_sizes(self, names: Names, data: Tensor, path: Path) -> None:
        for name, size in zip(names, data.shape, strict=True):
            if name is not None and name in self._extents:
                self._extents[name].require_size(name, size, path)

    def _own(self, attributes: dict[str, object], position: int) -> dict[str, object]:
        return {
            key: value[position] if isinstance(value, list) and len(value) == self.count else value
            for key, value in attributes.items()
        }

    def _joined_at(self, data: Tensor, names: Names, is_shifted: bool) -> int | None:
        for at, name in enumerate(names) if self._batch_dim not in names else ():
            if name is not None and name in self._places and name not in self._padded:
                adds_up = data.shape[at] == sum(map(len, self._places[name]))
                # A model may have dropped the name of the batch dimension.
                may_be_padded = at > 0 and names[0] is None and data.shape[0] == self.count
                if adds_up and (is_shifted or not (may_be_padded and data.is_floating_point())):
                    return at
        return None

    def _cut(self, part: Tensor, names: Names, joined: int | None, i: int, path: Path) -> Tensor:
        for at, name in enumerate(names):
            if name is not None and name in self._places and at != joined:
                place = self._places[name][i]
                if place and place[-1] >= part.shape[at]:
                    raise CollateError(
                        f"{name}= reaches to {place[-1] + 1} in sample {i}, but "
                        f"{format_path('batch', path)} has size {part.shape[at]} there."
                    )
                if isinstance(place, range):
                    part = part.narrow(at, place.start, len(place))
                else:
                    part = part.index_select(at, torch.tensor(place, device=part.device))
        return part

    def _unsplittable(self, path: Path, names: Names, data: Tensor, at: int) -> CollateError:
        fix = f"pass its lengths as {names[at]}=" if names[at] else "name it and pass its lengths"
        error = CollateError(
            f"{format_path('batch', path)} has names {names} and sizes {tuple(data.shape)}, with "
            f"no dimension for the {self.count} samples. If it is joined, {fix}; they must add up."
        )
        error.field = path
        return error


def _sizes_in(value: object) -> Iterator[int]:
    """Every size that could be the number of samples, the likeliest first."""
    if is_opaque(value):
        return
    if type(value) is Entries:
        yield len(value)
    elif isinstance(value, (Tensor, np.ndarray)):
        yield from value.shape[:1]
    elif (kind := kind_of(value)) is not None:
        items = [item for _, item in items_of(value, kind)]
        for item in sorted(items, key=lambda item: not issubclass(type(item), (Tensor, Entries))):
            yield from _sizes_in(item)
        if isinstance(value, (list, tuple)):
            yield len(value)


def _like(template: object, kind: Kind, fields: dict[Any, object]) -> object:
    if isinstance(template, MutableMapping):  # A model's output may forbid update().
        clone = copy.copy(template)
        for key, value in fields.items():
            clone[key] = value
        return clone
    return rebuilt(template, kind, fields)
