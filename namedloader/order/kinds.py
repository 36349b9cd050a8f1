"""Chooses a loader's kind of order."""

from __future__ import annotations

from collections.abc import Callable

from ..resume.generators import SavedGlobalRng
from ..settings import Settings
from .base import Order
from .lanes import LaneOrder
from .permutation import PermutationOrder, is_plain
from .sampler import SamplerOrder
from .share import SamplerShare
from .stream import StreamOrder


def order_for(
    settings: Settings, saved_rng: SavedGlobalRng, warn: Callable[[str, str], None]
) -> Order:
    kind: type[Order] = SamplerOrder
    if settings.recipe.corpus is not None:
        kind = LaneOrder
    elif settings.recipe.is_stream:
        kind = StreamOrder
    elif settings.divides:
        kind = PermutationOrder if is_plain(settings.sampler) else SamplerShare
    return kind(settings, saved_rng, warn)
