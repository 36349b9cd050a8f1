"""Which of a loader's options survive when Accelerate makes a stock loader of it."""

from __future__ import annotations

from torch.utils.data import IterableDataset

from ..settings import RunOptions

# Accelerate's rebuilds have always left these out, and `upgrade` takes them again.
REAPPLIED = ("seed", "max_skipped", "worker_method")


def lost_in_rebuild(options: RunOptions, dataset: object) -> list[str]:
    """The options whose loss would change the batches. A new one counts without being listed."""
    # A map-style dataset's budget lives in the batch sampler, which Accelerate keeps.
    kept = REAPPLIED if isinstance(dataset, IterableDataset) else (*REAPPLIED, "budget")
    defaults = RunOptions._field_defaults
    return [n for n, value in options._asdict().items() if n not in kept and value != defaults[n]]
