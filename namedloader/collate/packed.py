"""Collates the samples of a packed batch: joins them as `concat=` does, and cuts rows from that."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor.arrays import Array
from ..tensor.containers import Kind
from ..tensor.names import Names
from ..tensor.parts import TensorMetadata, plain_data
from .collator import NamedCollate, with_extras
from .column import Column, finished
from .context import CollateContext, CollateError, Destination
from .layout import Layout
from .options import Concat, as_concats, as_pads
from .pack import ATTENTION_MASK, Pack
from .plan import Branch, Field, completed
from .ragged import require_representable

_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32)


class PackedSamples(list[object]):
    """The samples of a batch in the order of its rows. The first and the last may be parts."""

    sizes: list[int]  # Of each along the packed dimension.
    filled: list[int]  # How many elements each row holds.


class Segments(NamedTuple):
    """Places are those in the flattened batch."""

    bounds: Array  # Where each segment begins, padding included, and where the last ends.
    filled: list[int]
    firsts: Array  # Where each segment of real data begins.


def _segments(samples: PackedSamples, length: int) -> Segments:
    """A batch has few segments, so Python is quicker here than NumPy."""
    bounds, firsts, sizes, rest = [], [], filter(None, samples.sizes), 0
    for row, filled in enumerate(samples.filled):
        place, end = row * length, row * length + filled
        while place < end:
            rest = rest or next(sizes)
            bounds.append(place)
            firsts.append(place)
            taken = min(rest, end - place)
            place, rest = place + taken, rest - taken
        bounds += [end] * (filled < length)
    bounds.append(len(samples.filled) * length)
    return Segments(np.array(bounds), samples.filled, np.array(firsts, np.int64))


def _is_negative(value: object) -> bool:
    return isinstance(value, numbers.Real) and value < 0


def _without_attention_mask(tree: object) -> object:
    """Given that field, a model from transformers lets a row's samples attend to each other."""
    if type(tree) is not Branch or type(mask := tree.fields.get(ATTENTION_MASK)) is not Column:
        return tree
    if not (plain_data(mask.result) == 1).all():
        raise mask.error(
            "it is not all ones, so a sample has padding of its own, which would be packed as "
            "data. Tokenize without padding.",
            next(at for at, each in enumerate(mask.tensors) if not (each == 1).all()),
        )
    if tree.kind is not Kind.MAPPING:  # A class declares its fields, so this one stays, as None.
        return Branch(tree.template, tree.kind, tree.fields | {ATTENTION_MASK: None})
    fields = {key: value for key, value in tree.fields.items() if key != ATTENTION_MASK}
    template = copy.copy(tree.template) if isinstance(tree.template, MutableMapping) else {}
    template.pop(ATTENTION_MASK, None)
    return Branch(template, tree.kind, fields)


class PackCollate(NamedCollate):
    """A loader's collator, together with its `Pack`."""

    layout: Layout

    def __init__(self, collator: NamedCollate, pack: Pack) -> None:
        self.pack = pack
        self._configure(collator._options)

    def _configure(self, options: dict[str, Any]) -> None:
        pack, pads, concats = self.pack, as_pads(options["pad"]), as_concats(options["concat"])
        others = [
            options["batch_dim"],
            *(d for p in pads for d in p.dims),
            *(c.dim for c in concats),
        ]
        if pack.dim in others:
            raise ValueError(
                f"{pack.dim!r} is packed, so it cannot be in batch_dim=, pad= or concat= too. Pack "
                "pads its rows itself."
            )
        super()._configure(options | {"concat": [*concats, Concat(pack.dim)]})
        self._options = options
        specs = self._specs._replace(fills=(*self._specs.fills, pack.value, pack.first))
        # A sample is checked whole and alone, before it has a place in a row.
        self._specs, self._plan_of_one = specs._replace(check=None), Field((), specs)
        self._plan, self.has_checks = Field((), self._specs), specs.check is not None

    def __getstate__(self) -> dict[str, object]:
        return {"pack": self.pack, "_options": self._options}

    @property
    def signature(self) -> list[object]:
        """What decides the rows, for a stored state."""
        return [self.pack.dim, self.pack.length, self.pack.split]

    def packed_columns(self, sample: object, index: object) -> list[Column]:
        """One sample's fields that have the packed dimension."""
        context = CollateContext(Destination.OUR_LOADER, indices=[index])
        columns, dim = list[Column](), self.pack.dim
        self._plan_of_one.collate([sample], context, columns)
        if packed := [column for column in columns if dim in column.naming.names]:
            return packed
        error = CollateError(
            f"pack= joins along {dim!r}, but sample {index} has no such dimension. Name it with "
            "named() or names=."
        )
        error.index = index
        raise error

    def _collate(self, samples: Sequence[object], context: CollateContext) -> object:
        assert isinstance(samples, PackedSamples)
        # What is only joined on the way to its rows need not be in shared memory.
        private = dataclasses.replace(context, destination=Destination.OUR_LOADER, allocate=None)
        columns: list[Column] = []
        tree = self._plan.collate(list(samples), private, columns)
        extras: dict[str, object] = dict(self.layout.arrange(columns, private))
        packed = [column for column in columns if self.pack.dim in column.naming.names]
        segments = _segments(samples, self.pack.length)
        with subclasses_disabled():
            tree = _without_attention_mask(tree)
            for column in packed:
                column.result = self._rows(column, segments, context)
            extras |= self._extras(packed[0], segments, context)
        return completed(with_extras(tree, extras) if extras else tree)

    def _rows(self, column: Column, segments: Segments, context: CollateContext) -> Tensor:
        joined, length, filled = plain_data(column.result), self.pack.length, segments.filled
        axis, (*_, value, first) = (
            column.naming.names.index(self.pack.dim),
            column.naming.specs.fills,
        )
        if value is None or (first is not None and isinstance(self.pack.value, numbers.Number)):
            value = first or 0
        if joined.dtype in _UNSIGNED and any(_is_negative(each) for each in (value, first)):
            joined = joined.to(torch.int64)
        for each in (value, first or 0):
            require_representable(column, each, joined.dtype, "Pack")
        shape = (len(filled), *joined.shape[:axis], length, *joined.shape[axis + 1 :])
        out = context.empty(shape, joined.dtype, joined.device)
        rows, joined = out.movedim(axis + 1, 1), joined.movedim(axis, 0)
        if len(joined) == len(filled) * length:
            rows.copy_(joined.unflatten(0, (len(filled), length)))
        else:
            for row, part in zip(rows, joined.split(filled), strict=True):
                row[: len(part)], row[len(part) :] = part, value
        is_tokens = (
            context.has_real_memory and out.is_cpu and out.dtype is torch.int64 and out.ndim == 2
        )
        if first is not None and is_tokens:
            out.numpy().reshape(-1)[segments.firsts] = first
        elif first is not None:
            rows[np.divmod(segments.firsts, length)] = first
        return column.finish(out, column.naming.batch)

    def _extras(
        self, like: Column, segments: Segments, context: CollateContext
    ) -> dict[str, object]:
        pack, (bounds, filled, _) = self.pack, segments
        sizes, names = np.diff(bounds), (self._specs.batch_dim, pack.dim)

        def field(array: Array, names: Names) -> Tensor:
            data = context.tensor_of(array).to(like.result.device)
            return finished(data, TensorMetadata(like.naming.sample.cls, names), context)

        made: dict[str, object] = {}
        if pack.positions is not None:
            positions = np.arange(bounds[-1]) - bounds[:-1].repeat(sizes)
            made[pack.positions] = field(positions.reshape(-1, pack.length), names)
        if pack.offsets is not None:
            made[pack.offsets] = field(bounds.astype(np.int32), (None,))
        if pack.max_length is not None:
            made[pack.max_length] = int(sizes.max())
        if pack.mask is not None:
            made[pack.mask] = field(np.arange(pack.length) < np.array(filled)[:, None], names)
        return made
