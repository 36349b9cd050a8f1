"""Puts the loaders of the Hugging Face Trainer on our pipeline."""

from __future__ import annotations

from typing import Any

from ..loader import NamedDataLoader
from .accelerate import upgrade

_RUN = ("seed", "max_skipped", "worker_method", "device")


class TrainerMixin:
    """Upgrades each loader of a Hugging Face ``Trainer``, or of a subclass. List it first:
    ``class FastTrainer(TrainerMixin, Trainer)``."""

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return upgrade(super().get_train_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        resumed = super().get_resumed_dataloader(dataloader, *args, **kwargs)  # type: ignore[misc]
        before, after = (getattr(each, "base_dataloader", each) for each in (dataloader, resumed))
        # Skipping makes a stock loader, which has lost the options of the one that it resumes.
        is_lost = isinstance(before, NamedDataLoader) and not isinstance(after, NamedDataLoader)
        return upgrade(resumed, **{name: getattr(before, name) for name in _RUN if is_lost})

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return upgrade(super().get_eval_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return upgrade(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]
