"""Which of a loader's options survive when a framework builds it again."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from ..settings import RunOptions

# Accelerate's rebuilds have always left these out, and `upgrade` takes them again.
REAPPLIED = ("seed", "max_skipped", "worker_method")


def chosen(options: RunOptions) -> dict[str, Any]:
    """Those that are not at their defaults."""
    defaults = RunOptions._field_defaults
    return {name: value for name, value in options._asdict().items() if value != defaults[name]}


def lost_in_rebuild(options: RunOptions, dataset: object) -> list[str]:
    """The options that Accelerate's stock loader would lack. A new one counts unless listed."""
    # Accelerate keeps `collate_fn`, which holds the transform, and a budget's batch sampler.
    kept = [*REAPPLIED, "batch_transform"]
    if not isinstance(dataset, IterableDataset):
        kept.append("budget")
    return [name for name in chosen(options) if name not in kept]
