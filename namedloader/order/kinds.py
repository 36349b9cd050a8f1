"""Chooses a loader's kind of order."""

from __future__ import annotations

from collections.abc import Callable

from ..resume.generators import SavedGlobalRng
from ..settings import Settings
from .base import Order
from .sampler import SamplerOrder
from .stream import StreamOrder


def order_for(
    settings: Settings, saved_rng: SavedGlobalRng, warn: Callable[[str, str], None]
) -> Order:
    return (StreamOrder if settings.recipe.is_stream else SamplerOrder)(settings, saved_rng, warn)
