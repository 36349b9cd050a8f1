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
from .context import CollateContext, CollateError, as_list_hint, describe_field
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
            sizes = {dim: self._common_size(dim, extents[dim], columns) for dim in self.rules}
            plans = [
                r.placed(self._paddings(r.column, sizes), self._joined_at(r.column)) for r in uneven
            ]
            self._require_room(plans, sizes)
            context.extents = {
                dim: [each.sizes for each in found] for dim, found in extents.items()
            }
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

    def _common_size(self, dim: str, extents: list[Extent], columns: list[Column]) -> int:
        context, pad = extents[0].column.context, self.pads[self.rules[dim].number]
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
        number = self.rules[dim].number
        for extent in extents:
            if extent.column.library is not None and set(extent.sizes) != {size}:
                _require_true_metadata(pad, number, extent, columns)
        if len(extents) > 1:
            _require_unfilled_masks(pad, extents)
            _agreed(dim, extents)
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
        if places and column.has_own_metadata:
            raise column.error(
                "its type has metadata for each sample of a batch, so the samples cannot be joined "
                f"along {names[places[0]]!r}. Return x.as_subclass(torch.Tensor), or use pad=."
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


def _agreed(dim: str, extents: list[Extent]) -> Sequence[int]:
    """Return each sample's size, in which all of its fields must agree."""
    first = extents[0]
    expected = list(first.sizes)
    for other in extents[1:]:
        if list(other.sizes) != expected:
            i = next(i for i, size in enumerate(other.sizes) if size != expected[i])
            raise other.column.error(
                f"dimension {dim!r} has size {other.sizes[i]} in {other.column.context.sample(i)}, "
                f"but {expected[i]} in {describe_field(first.column.naming.path)} of that sample. "
                "Make them equal, or give the dimensions different names.",
                i,
            )
    return first.sizes


def _mirrored(path: Path, value: object) -> object:
    for key in reversed(path):
        value = {str(key) if isinstance(key, str) else key: value}
    return value


def _require_true_metadata(pad: Pad, number: int, extent: Extent, columns: list[Column]) -> None:
    """The extent's field has another library's type, and is about to be padded or cut."""
    column, path = extent.column, extent.column.naming.path
    is_chosen = pad.has_value and column.naming.specs.fills[number] is not None
    if column.is_class_mask and not is_chosen and extent.ragged.dtype is not torch.bool:
        raise column.error(
            "it is a Mask, and a loss would take padding of 0 for a real class. Give Pad the "
            f"loss's ignore_index, as in value={_mirrored(path, 255)!r}, or "
            f"value={_mirrored(path, 0)!r} if you mean that class."
        )
    if column.has_own_metadata and pad.side == "left":
        raise column.error(
            "padding on the left would move its data away from where its metadata places it. Pad "
            "on the right, or with that library's own transforms."
        )
    is_picture = column.canvas is None and extent.dim >= len(column.naming.names) - 2
    for boxes in columns if is_picture else ():
        if boxes.canvas == tuple(sizes[0] for sizes in extent.ragged.sizes[-2:]):
            raise boxes.error(
                f"its canvas_size {boxes.canvas} would no longer be the size of "
                f"{describe_field(path)}, which is padded. Pad the samples with torchvision's "
                f"transforms instead, or pass {as_list_hint(boxes.naming.path)}."
            )


def _require_unfilled_masks(pad: Pad, extents: list[Extent]) -> None:
    """One number for every field would also fill an attention mask, which then hides nothing."""
    if not isinstance(pad.value, numbers.Number) or not pad.value:
        return
    masks = [extent.column for extent in extents if _is_like_a_mask(extent.ragged)]
    others = [extent.column for extent in extents if extent.column not in masks]
    if masks and others:
        raise masks[0].error(
            f"it looks like a mask, and Pad's value={pad.value!r} would fill it as well as "
            f"{describe_field(others[0].naming.path)}. Give a value for each key, as in "
            f"value={_mirrored(others[0].naming.path, pad.value)!r}. The other fields then get 0."
        )


def _is_like_a_mask(ragged: Ragged) -> bool:
    column = ragged.column
    is_called_so = "mask" in format_path("", column.naming.path).lower()
    return not column.is_class_mask and (ragged.dtype is torch.bool or is_called_so)
