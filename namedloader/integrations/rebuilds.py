"""Which of a loader's options survive when Accelerate builds a stock loader from it."""

from __future__ import annotations

from typing import Any

from ..loader import NamedDataLoader
from ..plan.loader_options import KEYWORDS

# After Accelerate's `skip_first_batches`, these are given to `upgrade` again.
REAPPLIED = ("seed", "max_skipped", "worker_method", "device")
_SPELLINGS = {name: f"{name}=" for name in (*KEYWORDS, "device")} | {
    "shuffles_corpus": "shuffle=",
    "tunes_workers": "num_workers='auto'",
}


def lost_in_rebuild(loader: NamedDataLoader[Any], *reapplied: str) -> list[str]:
    """Return the options that the stock loader would lack. A new option counts unless listed."""
    # Accelerate keeps `collate_fn`, which holds the transform, and a budget's batch sampler.
    kept = [*reapplied, "batch_transform", *["budget"] * (loader.batch_sampler is not None)]
    chosen = [*loader._loader_options.chosen(), *["device"] * (loader.device is not None)]
    return [text for name, text in _SPELLINGS.items() if name in chosen and name not in kept]
