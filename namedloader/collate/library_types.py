"""Gives a batch the type and the metadata that its samples have from another library.

The library itself says what its metadata is, and how it is joined or split. It is asked on
*stand-ins*: tensors of one element that have the samples' type and attributes.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._torch_private import collate_functions
from ..tensor.parts import Attributes, is_tv_tensor
from ..tensor.sameness import is_same
from .column import Column
from .context import as_list_hint


def is_meta_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", ()))


def stacker_of(sample: Tensor) -> Callable[[list[Tensor]], Tensor]:
    """MONAI tells torch of its collate function only once its own loader has run."""
    if not is_meta_tensor(sample):
        return torch.stack
    collate = importlib.import_module("monai.data.utils").collate_meta_tensor_fn
    return lambda samples: collate(samples, collate_fn_map=collate_functions)


def _stand_in(library: type[Tensor], shape: Sequence[int], attributes: Attributes) -> Tensor:
    tensor = torch.zeros(shape, device="cpu").as_subclass(library)
    vars(tensor).update(attributes)
    return tensor


def keep_type(column: Column, library: type[Tensor], held: list[Attributes], ndim: int) -> None:
    """Make the column's batch a `library` tensor, with the metadata of all these samples."""
    column.library = library
    if any(held):
        stand_ins = [_stand_in(library, [1] * ndim, attributes) for attributes in held]
        try:
            made = stacker_of(stand_ins[0])(stand_ins)
        except Exception as error:
            raise column.error(
                f"the metadata of the samples' {library.__name__}s cannot be joined ({error}). "
                "Give all samples the same kind of metadata, or pass "
                f"{as_list_hint(column.naming.path)}."
            ) from error
        join_metadata(column, stand_ins[0], made)


def join_metadata(column: Column, first: Tensor, made: Tensor) -> None:
    """Replace the column's lists of attributes where the library has a way of its own.

    :param made: what the library has made of the samples.
    """
    lists, is_joined = dict(column.attributes or {}), is_meta_tensor(made)
    stacked = dict(vars(made)) if isinstance(made, type(first)) else {}
    # What a copy keeps is the type's own metadata, which the library reads as a single value.
    for key in [key for key in lists if key in stacked or key in vars(first.clone())]:
        values: list[object] = lists[key]  # type: ignore[assignment]
        lists[key] = stacked.get(key, values[0])
        other = next((i for i, value in enumerate(values) if not is_same(value, values[0])), 0)
        if other and not is_joined and is_same(lists[key], values[0]):
            raise _differing(column, first, key, values, other)
    column.attributes, column.has_own_metadata = stacked | lists, is_joined
    column.canvas = lists.get("canvas_size") if is_tv_tensor(first) else None


def _differing(
    column: Column, first: Tensor, key: str, values: list[object], other: int
) -> Exception:
    context, fix = column.context, "Give all samples the same"
    if key == "canvas_size":
        fix = "Resize or crop the samples to one size before they are batched"
    return column.error(
        f"{context.sample(other)} has the {key} {values[other]!r:.80}, but {context.sample(0)} has "
        f"{values[0]!r:.80}, and one {type(first).__name__} has room for only one. {fix}, return "
        f"x.as_subclass(torch.Tensor), or pass {as_list_hint(column.naming.path)}.",
        other,
    )


def split_metadata(
    library: type[Tensor], attributes: Attributes, count: int, ndim: int
) -> list[Attributes]:
    """Return the type's own metadata for each sample of a batch."""
    if not attributes:
        return [{}] * count
    batch = _stand_in(library, [count, *[1] * (ndim - 1)], attributes)
    shared = vars(batch.clone())
    return [shared | (vars(each) if isinstance(each, library) else {}) for each in batch.unbind(0)]
