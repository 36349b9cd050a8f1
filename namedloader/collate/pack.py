"""The option that joins samples into rows of one length."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
from torch import Tensor

from ..tensor.arrays import Array
from ..tensor.names import validated
from .row_layout import RowLayout

# Attention kernels count a batch's elements in an int32.
MOST_ELEMENTS = 2**31 - 1
EXTRAS = ("positions", "offsets", "max_length", "mask")
ATTENTION_MASK = "attention_mask"


@dataclass(frozen=True)
class Pack:
    """Join samples along `dim` into rows of `length`. The loader's ``batch_size`` counts rows.

    A *segment* is what one sample has in one row, or the padding at a row's end.

    :param split: whether a sample may go on in the next row. If not, rows are padded.
    :param truncate: under ``split=False``, keep only the beginning of a sample that exceeds a row.
    :param positions: the name of an extra field with each element's place in its segment.
    :param offsets: the name of an extra int32 field with where each segment begins in the flattened
        batch, and where the last one ends, as attention kernels take for ``cu_seqlens``.
    :param max_length: the name of an extra field, a Python ``int``, with the longest segment.
    :param mask: the name of an extra bool field, true on real data.
    :param first: mirrors the sample, with what overwrites each segment's first element and fills
        that field's padding: ``{"labels": -100}``.
    :param value: what fills other padding. A number, or a structure that mirrors the sample.
    :param sizes: each sample's size along `dim`, for a map-style dataset. The loader then plans
        the epoch's rows in advance, so it has a length and ``batch_at``.
    """

    dim: str
    length: int
    _: KW_ONLY
    split: bool = True
    truncate: bool = False
    positions: str | None = None
    offsets: str | None = None
    max_length: str | None = None
    mask: str | None = None
    first: object = None
    value: object = 0
    sizes: Sequence[int] | Array | Tensor | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.dim, str):
            raise TypeError(f"Pack takes a name first, as in Pack('time', 4096), not {self.dim!r}.")
        validated([self.dim], 1, known=[self.dim])
        length = self.length
        if not isinstance(length, numbers.Integral) or not 1 <= length <= MOST_ELEMENTS:
            raise ValueError(f"Pack's length is an integer from 1 to 2**31 - 1, not {length!r}.")
        vars(self).update(length=int(length), split=bool(self.split))
        if self.truncate and self.split:
            raise ValueError("truncate= cuts samples that must stay whole. Pass split=False too.")
        if self.positions and self.mask == ATTENTION_MASK:
            raise ValueError(
                "given an attention_mask, a model from transformers ignores the boundaries in "
                "positions=, so a row's samples would attend to each other. Rename the mask."
            )
        names = [getattr(self, option) for option in EXTRAS]
        for option, name in zip(EXTRAS, names, strict=True):
            if name is not None and not isinstance(name, str):
                raise TypeError(f"{option}= takes the name of the field to add, but got {name!r}.")
            if name is not None and names.count(name) > 1:
                raise ValueError(f"two extra fields are named {name!r}. Give each its own name.")
        for option, given in {"first": self.first or 0, "value": self.value}.items():
            if not isinstance(given, (numbers.Number, Mapping, tuple, list)):
                raise TypeError(
                    f"Pack's {option}= is a number or mirrors the sample, but got {given!r}."
                )
        if self.sizes is not None:
            vars(self)["sizes"] = _checked_sizes(self.sizes)

    @functools.cached_property
    def _layout(self) -> RowLayout:
        sizes = np.asarray(self.sizes)
        kept = np.minimum(sizes, self.length) if self.truncate else sizes
        return RowLayout(kept, self.length, self.split)

    def _refuses(self, size: int) -> bool:
        return size > self.length and not (self.split or self.truncate)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_layout"}


def _checked_sizes(given: Sequence[int] | Array | Tensor) -> Array:
    sizes = np.asarray(given if hasattr(given, "__array__") else list(given))
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise ValueError(
            f"Pack's sizes= needs one integer for each sample, but has sizes {sizes.shape} of "
            f"{sizes.dtype}."
        )
    if len(wrong := np.flatnonzero((sizes < 0) | (sizes > MOST_ELEMENTS))):
        raise ValueError(
            f"Pack's sizes= gives {sizes[wrong[0]]} for sample {wrong[0]}. A size is an integer "
            "from 0 to 2**31 - 1."
        )
    return sizes.astype(np.int64)
