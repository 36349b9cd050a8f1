"""The fields that `Pad` and `Concat` add to a batch, and the indices that `Concat` shifts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..tensor.arrays import Array
from ..tensor.names import Names
from ..tensor.parts import Attributes, TensorMetadata
from .column import Column, finished
from .context import CPU, CollateError
from .options import Concat, Pad, shifted_paths
from .ragged import Ragged, masks_of

# The attribute by which a shifted field says which dimension it indexes, for `uncollate`.
INDEXES = "_indexes"
# That by which Pad's lengths say what they measure: the dimensions, their padded sizes, the side,
# and the lengths' sum, which tells whether they have been changed in place since.
PADDED = "_padded"


def _extra(
    array: Array, like: Ragged, names: Names, attributes: Attributes | None = None
) -> Tensor:
    """With the carrier and the device of the data that it describes."""
    column = like.column
    data = column.context.tensor_of(array)
    data = data if like.device == CPU else data.to(like.device)
    return finished(
        data, TensorMetadata(column.naming.sample.cls, names, attributes), column.context
    )


def of_pad(
    pad: Pad, lengths: list[Sequence[int]], sizes: list[int], like: Ragged
) -> dict[str, Tensor]:
    made, batch_dim = {}, like.column.naming.specs.batch_dim
    if pad.lengths is not None:
        table = np.array(
            lengths[0] if len(pad.dims) == 1 else list(zip(*lengths, strict=True)), np.int64
        )
        note = pad.dims, tuple(sizes), pad.side, sum(map(sum, lengths))
        made[pad.lengths] = _extra(table, like, (batch_dim, None)[: table.ndim], {PADDED: note})
    if pad.mask is not None:
        mask = masks_of(tuple(lengths[0]), sizes[0], pad.side == "left")
        for own, size in zip(lengths[1:], sizes[1:], strict=True):
            along = masks_of(tuple(own), size, pad.side == "left")
            mask = mask[..., None] & along.reshape(len(own), *[1] * (mask.ndim - 1), size)
        made[pad.mask] = _extra(mask, like, (batch_dim, *pad.dims))
    return made


def of_concat(concat: Concat, counts: Sequence[int], like: Ragged) -> dict[str, Tensor]:
    made, lengths = {}, np.array(counts, np.int64)
    offsets = np.concatenate([[0], lengths.cumsum()])
    if concat.index is not None:
        made[concat.index] = _extra(np.arange(len(lengths)).repeat(lengths), like, (concat.dim,))
    if concat.lengths is not None:
        made[concat.lengths] = _extra(lengths, like, (like.column.naming.specs.batch_dim,))
    if concat.offsets is not None:
        if offsets[-1] > np.iinfo(np.int32).max:
            raise like.column.error(f"its {offsets[-1]:,} rows are too many for int32 offsets.")
        made[concat.offsets] = _extra(offsets.astype(np.int32), like, (None,))
    if concat.positions is not None:
        positions = np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)
        made[concat.positions] = _extra(positions, like, (concat.dim,))
    return made


def shift(concat: Concat, counts: Sequence[int], columns: list[Column]) -> None:
    """Call with subclasses disabled."""
    for path in shifted_paths(concat):
        found = [column for column in columns if column.naming.path[-len(path) :] == path]
        if not found:
            known = [column.naming.path for column in columns]
            raise CollateError(
                f"Concat's shift= lists {path[0] if len(path) == 1 else path!r}, which is no array "
                f"of the samples. Use one of {[p[0] if len(p) == 1 else p for p in known]}."
            )
        for column in found:
            _shift(column, concat.dim, counts)


def _shift(column: Column, dim: str, counts: Sequence[int]) -> None:
    shifted, offset = [], 0
    for i, (tensor, count) in enumerate(zip(column.tensors, counts, strict=True)):
        if tensor.numel():
            sample, dtype = column.context.sample(i), tensor.dtype
            if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
                text = f"shift= is for indices, but {sample} has dtype {dtype}. Return integers."
                raise column.error(text, i)
            least, most = map(int, torch.aminmax(tensor))
            if least < 0 or most >= count:
                raise column.error(
                    f"{sample} holds the index {least if least < 0 else most}, but has {count} "
                    f"along {dim!r}. Once shifted it would point into another sample.",
                    i,
                )
            if most + offset > torch.iinfo(dtype).max:
                text = f"its dtype {dtype} cannot hold the shifted index {most + offset}."
                raise column.error(f"{text} Convert it to int64 in the dataset.", i)
            tensor = torch.add(tensor, offset)
        shifted.append(tensor)
        offset += count
    column.replace(shifted)
    column.attributes = {**(column.attributes or {}), INDEXES: dim}
