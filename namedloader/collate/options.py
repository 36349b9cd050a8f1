"""The option classes, which reject what they can before any data is seen."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from ..tensor.names import validated

Sizes = int | tuple[int, ...] | None


class _DefaultZero(int):
    """Tells a value that was left out from a 0 that was chosen."""


_DEFAULT_ZERO: object = _DefaultZero()


def _dimension_names(owner: str, dims: tuple[object, ...]) -> None:
    if not dims or not all(isinstance(dim, str) for dim in dims):
        raise TypeError(f"{owner} takes dimension names, as in {owner}('time'), but got {dims}.")
    validated(dims, len(dims), known=dims)


def _field_name(option: str, name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{option}= takes the name of the field to add, but got {name!r}.")


def _per_dimension(option: str, sizes: object, count: int, least: int) -> list[int | None]:
    listed: list[Any] = list(sizes) if isinstance(sizes, (tuple, list)) else [sizes] * count
    if len(listed) != count or not all(
        size is None or (isinstance(size, numbers.Integral) and int(size) >= least)
        for size in listed
    ):
        raise ValueError(
            f"Pad's {option}= takes an integer of at least {least}, or one for each of its "
            f"{count} dimensions, but got {sizes!r}."
        )
    return [None if size is None else int(size) for size in listed]


@dataclass(frozen=True, init=False)
class Pad:
    """Pad every field that has one of `dims` to a common size.

    :param value: a number, or a structure that mirrors the sample: ``{"labels": -100}``. Fields
        left out get 0.
    :param side: where the padding goes, ``"right"`` or ``"left"``.
    :param multiple_of: round the size up to a multiple of this. One number, or one for each of
        `dims`.
    :param to: a fixed size, given the same way. A longer sample is an error.
    :param truncate: with `to`, cut a longer sample instead, on the side where padding goes.
    :param lengths: the name of an extra field with each sample's size: ``(batch,)``, or
        ``(batch, len(dims))`` for several dimensions.
    :param mask: the name of an extra bool field, named ``(batch, *dims)``, true on real data.
    """

    dims: tuple[str, ...]
    value: object
    side: Literal["left", "right"]
    multiple_of: Sizes
    to: Sizes
    lengths: str | None
    mask: str | None
    truncate: bool = False  # The default serves pickles from before there was this option.
    has_value = True  # Whether value= was given. Not a field: Pad('h') == Pad('h', value=0).

    def __init__(
        self,
        *dims: str,
        value: object = _DEFAULT_ZERO,
        side: Literal["left", "right"] = "right",
        multiple_of: Sizes = None,
        to: Sizes = None,
        lengths: str | None = None,
        mask: str | None = None,
        truncate: bool = False,
    ) -> None:
        _dimension_names("Pad", dims)
        _field_name("lengths", lengths)
        _field_name("mask", mask)
        if side not in ("left", "right"):
            raise ValueError(f"Pad's side= is 'left' or 'right', not {side!r}.")
        if not isinstance(value, (numbers.Number, Mapping, tuple, list)):
            raise TypeError(f"Pad's value= is a number or mirrors the sample, but got {value!r}.")
        if value is _DEFAULT_ZERO:
            vars(self)["has_value"], value = False, 0
        vars(self).update(dims=dims, value=value, side=side, lengths=lengths, mask=mask)
        vars(self).update(multiple_of=multiple_of, to=to, truncate=truncate)
        if truncate and all(size is None for _, size in size_rules(self)):
            raise ValueError("Pad's truncate=True needs the size to cut at. Pass to= as well.")
        for step, size in size_rules(self):
            if step and size and size % step:
                raise ValueError(f"Pad's to={size} is not a multiple of {step}. Drop one of them.")


def size_rules(pad: Pad) -> list[tuple[int | None, int | None]]:
    """`multiple_of` and `to` for each of the dimensions."""
    steps = _per_dimension("multiple_of", pad.multiple_of, len(pad.dims), 1)
    return list(zip(steps, _per_dimension("to", pad.to, len(pad.dims), 0), strict=True))


@dataclass(frozen=True)
class Concat:
    """Join the fields that have `dim` along it, instead of stacking them.

    :param index: the name of an extra field with each row's position in the batch.
    :param lengths: the name of an extra field with each sample's size.
    :param offsets: the name of an extra int32 field with the running totals of those sizes, from
        0, as attention kernels take for ``cu_seqlens``.
    :param positions: the name of an extra field with each row's place in its sample.
    :param shift: the fields that index `dim`, such as ``"edge_index"``. Each gets its sample's
        offset added. Give a key, or a list of keys; a tuple in the list is a path.
    """

    dim: str
    index: str | None = None  # type: ignore[assignment, unused-ignore]
    _: KW_ONLY
    lengths: str | None = None
    offsets: str | None = None
    positions: str | None = None
    shift: Hashable | Sequence[Hashable] = None

    def __post_init__(self) -> None:
        _dimension_names("Concat", (self.dim,))
        for option in CONCAT_EXTRAS:
            _field_name(option, getattr(self, option))


CONCAT_EXTRAS = ("index", "lengths", "offsets", "positions")


def shifted_paths(concat: Concat) -> list[tuple[object, ...]]:
    shift = concat.shift
    listed = [] if shift is None else shift if isinstance(shift, (list, tuple)) else [shift]
    return [entry if isinstance(entry, tuple) else (entry,) for entry in listed]


@dataclass(frozen=True)
class Check:
    """What one array of each sample must satisfy, before any padding.

    :param dtype: its exact dtype.
    :param sizes: sizes by name or position, as in ``{"channel": 3}``.
    :param finite: reject NaN and infinity.
    :param low: the least value allowed. NaN fails any bound.
    :param high: the greatest value allowed.
    :param ignore: a value that `low` and `high` pass over, such as a label of -100.
    :param test: a function of the tensor, with its names, that returns true for good data.
    """

    _: KW_ONLY
    dtype: torch.dtype | None = None
    sizes: Mapping[Any, int] | None = None
    finite: bool = False
    low: float | None = None
    high: float | None = None
    test: Callable[[Any], object] | None = None
    ignore: float | None = None

    def __post_init__(self) -> None:
        for option, kind, example in (
            ("dtype", torch.dtype, "torch.float32"),
            ("sizes", Mapping, "{'channel': 3}"),
            ("low", numbers.Real, "0"),
            ("high", numbers.Real, "9"),
            ("ignore", numbers.Real, "-100"),
            ("test", Callable, "a function"),
        ):
            value = getattr(self, option)
            if value is not None and not isinstance(value, kind):  # type: ignore[arg-type]
                raise TypeError(f"Check's {option}= takes a value like {example}, not {value!r}.")
        if self.low is not None and self.high is not None and not self.low <= self.high:
            raise ValueError(f"Check's low={self.low} is above its high={self.high}.")


PadOption = str | Pad | Sequence[str | tuple[str, ...] | Pad] | None
ConcatOption = str | Concat | Sequence[str | Concat] | None


def as_pads(pad: Any) -> list[Pad]:
    if not isinstance(pad, (tuple, list)):
        pad = [] if pad is None else [pad]
    elif pad and all(isinstance(item, str) for item in pad):
        return [Pad(*pad)]
    return [
        item if isinstance(item, Pad) else Pad(*item) if isinstance(item, tuple) else Pad(item)
        for item in pad
    ]


def as_concats(concat: Any) -> list[Concat]:
    listed = [] if concat is None else concat if isinstance(concat, (tuple, list)) else [concat]
    return [item if isinstance(item, Concat) else Concat(item) for item in listed]


def require_compatible(batch_dim: str | None, pads: list[Pad], concats: list[Concat]) -> None:
    dims = [batch_dim, *(dim for pad in pads for dim in pad.dims), *(c.dim for c in concats)]
    for dim in dims:
        if dims.count(dim) > 1:
            raise ValueError(
                f"{dim!r} appears more than once among batch_dim=, pad= and concat=. "
                "Give each dimension one role."
            )
    extras = [name for pad in pads for name in (pad.lengths, pad.mask)]
    extras += [getattr(concat, option) for concat in concats for option in CONCAT_EXTRAS]
    for name in extras:
        if name is not None and extras.count(name) > 1:
            raise ValueError(f"two extra fields are named {name!r}. Give each its own name.")
