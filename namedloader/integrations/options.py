"""Which of a loader's options survive when a framework builds it again."""

from __future__ import annotations

from typing import Any, Protocol

from torch.utils.data import IterableDataset

from ..settings import RunOptions

# Accelerate's rebuilds have always left these out, and `upgrade` takes them again.
REAPPLIED = ("seed", "max_skipped", "worker_method")


class HasOptions(Protocol):
    """A NamedDataLoader, whose module imports this one."""

    @property
    def dataset(self) -> object: ...

    def _run_options(self) -> RunOptions: ...

    def _is_tuned(self) -> bool: ...


def chosen(options: RunOptions) -> dict[str, Any]:
    """Those that are not at their defaults."""
    defaults = RunOptions._field_defaults
    return {name: value for name, value in options._asdict().items() if value != defaults[name]}


def lost_in_rebuild(loader: HasOptions) -> list[str]:
    """The options that Accelerate's stock loader would lack. A new one counts unless listed."""
    # Accelerate keeps `collate_fn`, which holds the transform, and a budget's batch sampler.
    kept = [*REAPPLIED, "batch_transform"]
    if not isinstance(loader.dataset, IterableDataset):
        kept.append("budget")
    lost = [f"{name}=" for name in chosen(loader._run_options()) if name not in kept]
    others = {
        "shuffle=": "_shuffles_stream" in vars(loader),
        "num_workers='auto'": loader._is_tuned(),
    }
    return lost + [name for name, is_given in others.items() if is_given]
