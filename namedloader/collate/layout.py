"""Decides the common sizes for `pad=` and `concat=` across fields, and makes the extra fields."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor.names import Names
from . import ragged
from .column import Column, finished
from .job import CollateError, Job, field
from .options import Concat, Pad, size_rules
from .stack import stack


class Extent(NamedTuple):
    """One field's size along a dimension, in each sample."""

    column: Column
    sizes: tuple[int, ...]


class Layout:
    def __init__(self, pads: list[Pad], concats: list[Concat]) -> None:
        self.pads, self.concats = pads, concats
        self.rules = {
            dim: (number, *rule)
            for number, pad in enumerate(pads)
            for dim, rule in zip(pad.dims, size_rules(pad), strict=True)
        }
        self.joined = [concat.dim for concat in concats]

    def arrange(self, columns: list[Column], job: Job) -> dict[str, Tensor]:
        """Set each column's `result`, and return the extra fields."""
        extents: dict[Any, list[Extent]] = {dim: [] for dim in [*self.rules, *self.joined]}
        even, uneven = [], []
        for column in columns:
            if extents.keys().isdisjoint(column.names):
                even.append(column)
                continue
            with subclasses_disabled():
                uneven.append(ragged.Ragged(column))
            for name, lengths in zip(column.names, uneven[-1].sizes, strict=True):
                if name in extents:
                    extents[name].append(Extent(column, lengths))
        for name, found in extents.items():
            if not found:
                raise _no_such_dimension(name, "pad" if name in self.rules else "concat", columns)
        for column in even:
            column.result = stack(column)
        sizes = {dim: self._common_size(dim, extents[dim], job) for dim in self.rules}
        extras = self._extras(extents, sizes, job)
        with subclasses_disabled():
            for each in uneven:
                column = each.column
                column.result = each.write(self._paddings(column, sizes), self._joined_at(column))
        return extras

    def _common_size(self, dim: str, extents: list[Extent], job: Job) -> int:
        _, step, size = self.rules[dim]
        column, sizes = max(extents, key=lambda extent: max(extent.sizes))
        longest = max(sizes)
        if size is None:
            return -(-longest // step) * step if step else longest
        if longest > size:
            raise column.error(
                f"dimension {dim!r} has size {longest} in {job.sample(sizes.index(longest))}, "
                f"more than Pad's to={size}. Raise to=, or shorten the sample in the dataset."
            )
        return size

    def _paddings(self, column: Column, sizes: dict[str, int]) -> list[ragged.Padding]:
        paddings = []
        for dim, name in enumerate(column.names):
            if name is not None and name in sizes:
                number = self.rules[name][0]
                left, value = self.pads[number].side == "left", column.fills[number]
                paddings.append(
                    ragged.Padding(dim, sizes[name], left, 0 if value is None else value)
                )
        return paddings

    def _joined_at(self, column: Column) -> int | None:
        places = [dim for dim, name in enumerate(column.names) if name in self.joined]
        if len(places) > 1:
            raise column.error(
                f"its names {column.names} include more than one of concat={self.joined}. "
                "A field can be joined along one dimension only; pad the others."
            )
        if places and column.batch_at is not None:
            raise column.error(
                f"it is joined along {column.names[places[0]]!r}, so it gets no batch dimension. "
                f"Remove {column.job.batch_dim!r} from its names=."
            )
        return places[0] if places else None

    def _extras(
        self, extents: dict[Any, list[Extent]], sizes: dict[str, int], job: Job
    ) -> dict[str, Tensor]:
        extras = {}
        for pad in self.pads:
            if pad.lengths is None and pad.mask is None:
                continue
            lengths = np.array([_agreed(dim, extents[dim], job) for dim in pad.dims], np.int64)
            like = extents[pad.dims[0]][0].column
            if pad.lengths is not None:
                table = lengths[0] if len(pad.dims) == 1 else lengths.T
                names = (job.batch_dim, None)[: table.ndim]
                extras[pad.lengths] = _extra(torch.tensor(table.copy(), device="cpu"), like, names)
            if pad.mask is not None:
                mask = _mask(lengths, [sizes[dim] for dim in pad.dims], pad.side == "left", job)
                extras[pad.mask] = _extra(mask, like, (job.batch_dim, *pad.dims))
        for concat in self.concats:
            counts = _agreed(concat.dim, extents[concat.dim], job)
            if concat.index is not None:
                index = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
                extras[concat.index] = _extra(index, extents[concat.dim][0].column, (concat.dim,))
        return extras


def _no_such_dimension(name: str, option: str, columns: list[Column]) -> CollateError:
    known = sorted({other for column in columns for other in column.names if other})
    return CollateError(
        f"{option}= lists {name!r}, but no field has that dimension; the samples' names are "
        f"{known}. Name it with named() or names=, outside any type that has its own function in "
        "torch's default_collate_fn_map."
    )


def _agreed(dim: str, extents: list[Extent], job: Job) -> tuple[int, ...]:
    first = extents[0]
    for column, sizes in extents[1:]:
        if sizes != first.sizes:
            i = next(i for i, size in enumerate(sizes) if size != first.sizes[i])
            raise column.error(
                f"dimension {dim!r} has size {sizes[i]} in {job.sample(i)}, but {first.sizes[i]} "
                f"in {field(first.column.path)} of that sample. Make them equal, or give the "
                "dimensions different names."
            )
    return first.sizes


def _extra(data: Tensor, like: Column, names: Names) -> Tensor:
    with subclasses_disabled():
        device = like.tensors[0].device
    return finished(
        data if device.type == "cpu" else data.to(device), like.carrier, names, like.job
    )


_CPU = torch.device("cpu")


@functools.lru_cache(maxsize=16)
def _rows_by_length(size: int, left: bool) -> Any:
    """Row `n` is the mask of a sample of length `n`. The rows overlap, in `2 * size` bytes."""
    ramp = np.repeat([not left, left], size)
    return np.ndarray((size + 1, size), bool, ramp, 0 if left else size, (1 if left else -1, 1))


def _mask(lengths: Any, sizes: list[int], left: bool, job: Job) -> Tensor:
    mask = job.empty((lengths.shape[1], *sizes), torch.bool, _CPU)
    real: Any = None
    for dim, size in enumerate(sizes):
        shape = [size if other == dim else 1 for other in range(len(sizes))]
        along = _rows_by_length(size, left)[lengths[dim]].reshape(len(mask), *shape)
        real = along if real is None else real & along
    mask.copy_(torch.from_numpy(real))  # Writing through numpy() would freeze the mask's storage.
    return mask
