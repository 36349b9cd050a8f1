"""What `pack=` needs of a loader's other arguments."""

from __future__ import annotations

from typing import Any

from torch.utils import data

from ..collate.collator import NamedCollate
from ..collate.pack import MOST_ELEMENTS, Pack
from ..collate.packed import PackCollate


def packing_for(
    loader: data.DataLoader[Any], collator: NamedCollate | None, pack: Pack
) -> PackCollate:
    if loader.batch_size is None:
        raise ValueError(
            "pack= needs batch_size, which counts its rows. Drop batch_sampler= or budget=."
        )
    if collator is None:
        raise ValueError(
            "pack= cannot be combined with a custom collate_fn. Pass names= and the other options "
            "to the loader, and your own function as batch_transform=."
        )
    if loader.batch_size * pack.length > MOST_ELEMENTS:
        raise ValueError(
            f"{loader.batch_size:,} rows of {pack.length:,} are more than the 2**31 - 1 elements "
            "that a packed batch may have. Lower batch_size, or Pack's length."
        )
    return PackCollate(collator, pack)


def is_shuffled(loader: data.DataLoader[Any]) -> bool:
    """Of a map-style dataset that is packed, whose order its lanes decide."""
    sampler = loader.sampler
    is_whole = getattr(sampler, "data_source", None) is loader.dataset
    if is_whole and type(sampler) is data.SequentialSampler:
        return False
    is_random = is_whole and type(sampler) is data.RandomSampler and not sampler.replacement
    if is_random and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        return True
    raise ValueError(
        f"pack= orders the samples itself, so it cannot follow a {type(sampler).__name__}. Pass "
        "shuffle=True or a Subset, weigh sources with a Mix, and divide them with ranks='auto'."
    )
