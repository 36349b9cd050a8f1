"""Which of a loader's options survive when Accelerate builds a stock loader from it."""

from __future__ import annotations

from typing import Any

from ..loader import NamedDataLoader
from ..plan.loader_options import KEYWORDS

# Accelerate's rebuilds have always left these out, and `upgrade` takes them again.
REAPPLIED = ("seed", "max_skipped", "worker_method")
_SPELLINGS = {name: f"{name}=" for name in KEYWORDS} | {
    "shuffles_corpus": "shuffle=",
    "tunes_workers": "num_workers='auto'",
}


def lost_in_rebuild(loader: NamedDataLoader[Any]) -> list[str]:
    """Return the options that the stock loader would lack. A new option counts unless listed."""
    # Accelerate keeps `collate_fn`, which holds the transform, and a budget's batch sampler.
    kept = [*REAPPLIED, "batch_transform", *["budget"] * (loader.batch_sampler is not None)]
    chosen = loader._loader_options.chosen()
    return [text for name, text in _SPELLINGS.items() if name in chosen and name not in kept]
