"""Reads the lengths and masks that `uncollate` is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tensor.carriers import names_of
from ..tensor.containers import Path, format_path
from ..tensor.names import Names
from ..tensor.parts import plain_data
from .context import CollateError
from .extras import PADDED


class Extents(NamedTuple):
    """Where along one dimension each sample's data is, were it padded."""

    places: list[range | list[int]]
    padded_size: int | None = None  # Unknown for lengths that are not as Pad made them.
    is_mask: bool = False

    def require_size(self, dim: str, size: int, path: Path) -> None:
        padded = self.padded_size
        if padded is not None and size != padded:
            is_multiple = padded > 0 and size % padded == 0
            scaled = f"* {size // padded}" if is_multiple else f"* {size} // {padded}"
            error = CollateError(
                f"{format_path('batch', path)} has size {size} along {dim!r}, but {dim}= is for "
                f"the padded size {padded}, so cutting by it would lose data or keep padding. If "
                f"the dimension was resized, pass lengths {scaled}, or a mask of the new size. "
                "Fields of different sizes need different names, or a call each."
            )
            error.field = path
            raise error
        # Without the padded size, only the share that would be cut off tells of upsampling.
        if padded is None and 0 < 2 * (longest := max(map(len, self.places), default=0)) <= size:
            error = CollateError(
                f"{format_path('batch', path)} has size {size} along {dim!r}, but the longest of "
                f"{dim}= is {longest}. If the dimension was upsampled, scale the lengths too. If "
                "all the rest is padding, pass a mask, or Pad's lengths as they came."
            )
            error.field = path
            raise error


def extents_of(
    given: Mapping[str, object], batch_dim: str, fields: list[Names]
) -> dict[str, Extents]:
    """:param fields: the names of each tensor that is to be split."""
    data = {dim: _as_tensor(value) for dim, value in given.items()}
    tables = [dim for dim in given if _is_table(data[dim], given[dim])]
    found = {}
    for dim, value in given.items():
        note = getattr(value, PADDED, None)
        dims, sizes, side, total = note or ((), (), "right", None)
        lengths, at = data[dim], 0
        if dim in tables:
            at = _column(dim, dims, tables, lengths.shape[1], fields)
            lengths = lengths[:, at]
        if lengths.ndim != 1 or not _holds_integers(lengths):
            found[dim] = _of_mask(dim, value, data[dim], batch_dim)
            continue
        if bool((lengths < 0).any()):
            raise CollateError(f"{dim}= holds a negative length.")
        size = sizes[at] if total == int(data[dim].sum()) else None
        if side == "left" and size is not None and bool((lengths < size).any()):
            raise CollateError(
                f"{dim!r} was padded on the left, so its lengths would keep the padding. Pass "
                "the mask that Pad's mask= makes."
            )
        found[dim] = Extents([range(length) for length in lengths.tolist()], size)
    return found


def _as_tensor(given: object) -> Tensor:
    return plain_data(given).cpu() if isinstance(given, Tensor) else torch.as_tensor(given)


def _holds_integers(data: Tensor) -> bool:
    return not (data.is_floating_point() or data.dtype is torch.bool)


def _is_binary(data: Tensor) -> bool:
    return bool(((data == 0) | (data == 1)).all())


def _is_table(data: Tensor, given: object) -> bool:
    """Whether it has a column of lengths for each of several dimensions."""
    is_shaped = data.ndim == 2 and _holds_integers(data)
    return is_shaped and (hasattr(given, PADDED) or not _is_binary(data))


def _column(
    dim: str, padded: tuple[str, ...], tables: list[str], count: int, fields: list[Names]
) -> int:
    if dim in padded:
        return padded.index(dim)
    # Arithmetic has dropped Pad's note. The keywords' order tells, unless a field contradicts it.
    orders = [[name for name in names if name in tables] for names in fields]
    is_plain = all(order == [name for name in tables if name in order] for order in orders)
    if len(tables) != count or not is_plain or set(tables) & set(padded):
        raise CollateError(
            f"{dim}= takes one length for each sample, or a mask of zeros and ones, but got "
            f"{count} columns of lengths, and cannot tell which is for {dim!r}. Pass that column, "
            f"as in {dim}=lengths[:, 0]."
        )
    return tables.index(dim)


def _of_mask(dim: str, given: object, data: Tensor, batch_dim: str) -> Extents:
    names = names_of(given) if isinstance(given, Tensor) else ()
    if data.ndim < 2 or not _is_binary(data) or (data.ndim > 2 and dim not in names):
        raise CollateError(
            f"{dim}= takes one length for each sample, or a mask of zeros and ones that has this "
            f"dimension, but got sizes {tuple(data.shape)} of {data.dtype}."
        )
    first = names.index(batch_dim) if batch_dim in names else 0
    mask = data.movedim((first, names.index(dim) if dim in names else 1 - first), (0, 1)).bool()
    rows = mask.flatten(2).any(2) if mask.ndim > 2 else mask
    found: list[list[int]] = [np.flatnonzero(row).tolist() for row in rows.numpy()]
    runs = [range(at[0], at[-1] + 1) if at else range(0) for at in found]
    pairs = zip(runs, found, strict=True)
    places = [run if len(run) == len(at) else at for run, at in pairs]
    return Extents(places, rows.shape[1], is_mask=True)
