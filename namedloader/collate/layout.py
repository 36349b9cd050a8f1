"""Decides the common sizes for `pad=` and `concat=` across fields, and writes those fields."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..limits import memory_limit
from ..tensor.containers import Path, format_path
from . import extras
from .column import Column
from .context import CollateContext, CollateError, describe_field
from .options import Concat, Pad, size_rules
from .ragged import Padding, Placement, Ragged
from .stack import stack


class Extent(NamedTuple):
    """One field's place along a dimension that is padded or joined."""

    ragged: Ragged
    dim: int

    @property
    def column(self) -> Column:
        return self.ragged.column

    @property
    def sizes(self) -> Sequence[int]:
        return self.ragged.sizes[self.dim]


class _Rule(NamedTuple):
    number: int  # Of its Pad.
    step: int | None
    size: int | None


class Layout:
    def __init__(self, pads: list[Pad], concats: list[Concat]) -> None:
        self.pads, self.concats = pads, concats
        self.rules = {
            dim: _Rule(number, *rule)
            for number, pad in enumerate(pads)
            for dim, rule in zip(pad.dims, size_rules(pad), strict=True)
        }
        self.joined = [concat.dim for concat in concats]

    def arrange(self, columns: list[Column], context: CollateContext) -> dict[str, Tensor]:
        """Set each column's `result`, and return the extra fields."""
        with subclasses_disabled():
            uneven = [Ragged(column) for column in columns if column.naming.is_ragged]
            extents: dict[str, list[Extent]] = {dim: [] for dim in [*self.rules, *self.joined]}
            for ragged in uneven:
                for at, name in enumerate(ragged.column.naming.names):
                    if name is not None and name in extents:
                        extents[name].append(Extent(ragged, at))
            for dim, found in extents.items():
                if not found:
                    raise _no_such_dimension(dim, "pad" if dim in self.rules else "concat", columns)
            for concat in self.concats:
                if concat.shift is not None:
                    extras.shift(concat, _agreed(concat.dim, extents[concat.dim]), columns)
                    for ragged in uneven:
                        ragged.measure()
            sizes = {dim: self._common_size(dim, extents[dim], context) for dim in self.rules}
            plans = [
                r.placed(self._paddings(r.column, sizes), self._joined_at(r.column)) for r in uneven
            ]
            self._require_room(plans, sizes)
            made = self._extras(extents, sizes)
            for plan in plans:
                plan.ragged.column.result = plan.ragged.write(plan)
        for column in columns:
            if not column.naming.is_ragged:
                column.result = stack(column)
        return made

    def padded_size(self, dim: str, longest: int) -> int:
        _, step, size = self.rules[dim]
        return size if size is not None else -(-longest // step) * step if step else longest

    def _common_size(self, dim: str, extents: list[Extent], context: CollateContext) -> int:
        pad = self.pads[self.rules[dim].number]
        longest = max([max(extent.sizes) for extent in extents])
        size = self.padded_size(dim, longest)
        if longest > size and not pad.truncate:
            widest = next(extent for extent in extents if longest in extent.sizes)
            position = widest.sizes.index(longest)
            raise widest.column.error(
                f"dimension {dim!r} has size {longest} in {context.sample(position)}, more than "
                f"Pad's to={size}. Raise to=, or pass truncate=True.",
                position,
            )
        for extent in extents:
            if extent.column.is_class_mask and min(extent.sizes) < size:
                _warn_of_class_zero(pad, self.rules[dim].number, extent.ragged, context)
        if len(extents) > 1:
            _warn_of_filled_masks(pad, extents, context)
            if pad.lengths is None and pad.mask is None and (found := _difference(dim, extents)):
                context.warn(f"sizes of {dim}", str(found))
        for extent in extents if longest > size else ():
            extent.ragged.cut(extent.dim, size, pad.side == "left")
        return size

    def _paddings(self, column: Column, sizes: dict[str, int]) -> list[Padding]:
        paddings = []
        for dim, name in enumerate(column.naming.names):
            if name is not None and name in sizes:
                number = self.rules[name].number
                left, value = self.pads[number].side == "left", column.naming.specs.fills[number]
                paddings.append(Padding(dim, sizes[name], left, 0 if value is None else value))
        return paddings

    def _joined_at(self, column: Column) -> int | None:
        names, batch_dim = column.naming.names, column.naming.specs.batch_dim
        places = [dim for dim, name in enumerate(names) if name in self.joined]
        if len(places) > 1:
            raise column.error(
                f"its names {names} include more than one of concat={self.joined}. "
                "A field can be joined along one dimension only; pad the others."
            )
        if places and column.naming.batch_at is not None:
            raise column.error(
                f"it is joined along {names[places[0]]!r}, so it gets no batch dimension. "
                f"Remove {batch_dim!r} from its names=."
            )
        return places[0] if places else None

    def _require_room(self, plans: list[Placement], sizes: dict[str, int]) -> None:
        """Before anything is allocated: the system would give pages until it had none left."""
        needs = [math.prod(plan.shape) * plan.ragged.dtype.itemsize for plan in plans]
        count = len(plans[0].ragged.sizes[0])
        masks = [count * math.prod(map(sizes.__getitem__, p.dims)) for p in self.pads if p.mask]
        total = sum(needs) + sum(masks)
        if total > memory_limit() and plans[0].ragged.device.type == "cpu":
            largest = needs.index(max(needs))
            raise plans[largest].ragged.column.error(
                f"padded to sizes {plans[largest].shape}, it brings the batch to {total:,} bytes, "
                f"but this process may use {memory_limit():,} in all. Lower Pad's to= or "
                "multiple_of=, or the batch size."
            )

    def _extras(self, extents: dict[str, list[Extent]], sizes: dict[str, int]) -> dict[str, Tensor]:
        made: dict[str, Tensor] = {}
        for pad in self.pads:
            if pad.lengths is not None or pad.mask is not None:
                lengths = [_agreed(dim, extents[dim]) for dim in pad.dims]
                padded = [sizes[dim] for dim in pad.dims]
                made |= extras.of_pad(pad, lengths, padded, extents[pad.dims[0]][0].ragged)
        for concat in self.concats:
            counts = _agreed(concat.dim, extents[concat.dim])
            made |= extras.of_concat(concat, counts, extents[concat.dim][0].ragged)
        return made


def _no_such_dimension(name: str, option: str, columns: list[Column]) -> CollateError:
    known = sorted({other for column in columns for other in column.naming.names if other})
    return CollateError(
        f"{option}= lists {name!r}, but no field has that dimension; the samples' names are "
        f"{known}. Name it with named() or names=, outside as_list= and any type that has its own "
        "function in torch's default_collate_fn_map."
    )


def _difference(dim: str, extents: list[Extent]) -> Exception | None:
    """What to say if two fields of one sample differ in a size that has one name."""
    first = extents[0]
    expected = list(first.sizes)
    for other in extents[1:]:
        if list(other.sizes) != expected:
            i = next(i for i, size in enumerate(other.sizes) if size != expected[i])
            return other.column.error(
                f"dimension {dim!r} has size {other.sizes[i]} in {other.column.context.sample(i)}, "
                f"but {expected[i]} in {describe_field(first.column.naming.path)} of that sample. "
                "Make them equal, or give the dimensions different names.",
                i,
            )
    return None


def _agreed(dim: str, extents: list[Extent]) -> Sequence[int]:
    if (difference := _difference(dim, extents)) is not None:
        raise difference
    return extents[0].sizes


def _mirrored(path: Path, value: object) -> object:
    for key in reversed(path):
        value = {str(key) if isinstance(key, str) else key: value}
    return value


def _warn_of_class_zero(pad: Pad, number: int, ragged: Ragged, context: CollateContext) -> None:
    naming = ragged.column.naming
    is_chosen = pad.has_value and naming.specs.fills[number] is not None
    if not is_chosen and ragged.dtype is not torch.bool:
        field = describe_field(naming.path)
        context.warn(
            f"class 0 in {field}",
            f"{field} is a Mask, and is padded with 0, which a loss takes for a real class. Give "
            f"Pad the loss's ignore_index, as in value={_mirrored(naming.path, 255)!r}, or "
            f"value={_mirrored(naming.path, 0)!r} if you mean that class.",
        )


def _warn_of_filled_masks(pad: Pad, extents: list[Extent], context: CollateContext) -> None:
    """One number for every field also fills an attention mask, which then hides nothing."""
    if not isinstance(pad.value, numbers.Number) or not pad.value:
        return
    masks = [e.column.naming.path for e in extents if _is_like_a_mask(e.ragged)]
    others = [e.column.naming.path for e in extents if e.column.naming.path not in masks]
    if masks and others:
        spec = _mirrored(others[0], pad.value)
        filled, meant = (", ".join(format_path("", p) for p in each) for each in (masks, others))
        context.warn(
            f"value of {pad.dims}",
            f"Pad's value={pad.value!r} fills not only {meant} but also {filled}, which looks like "
            f"a mask and should be padded with 0. Give a value for each key: value={spec!r}.",
        )


def _is_like_a_mask(ragged: Ragged) -> bool:
    column = ragged.column
    if ragged.dtype is torch.bool or "mask" in format_path("", column.naming.path).lower():
        return True
    if ragged.dtype.is_floating_point or ragged.dtype.is_complex:
        return False
    first = column.tensors[0] if column.rows is None else column.rows.array
    return {0, 1}.issuperset(values := first.reshape(-1)[:256].tolist()) and 1 in values
