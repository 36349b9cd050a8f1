"""Puts the loaders that Accelerate and the Hugging Face Trainer make on our pipeline."""

from __future__ import annotations

import inspect
import sys
import warnings
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    default_collate,
    default_convert,
)

from ..loader import NamedDataLoader

_ORDER = ("self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_COPIED = [name for name in inspect.signature(DataLoader.__init__).parameters if name not in _ORDER]
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"


def upgrade(loader: DataLoader[Any], **options: Any) -> Any:
    """Return a loader that gives the same batches as `loader`, through our pipeline.

    One that Accelerate has prepared is changed in place and returned; upgrade it again after
    ``skip_first_batches``. One that cannot be upgraded is returned as it is, with a warning.

    :param options: further arguments for :class:`NamedDataLoader`, such as ``max_skipped=``.
        Accelerate's ``prepare`` keeps only those of ``DataLoader``, and collation's.
    """
    # Accelerate's wrappers pose as what they wrap, so isinstance() would not tell.
    is_prepared = any(cls.__module__.startswith("accelerate.") for cls in type(loader).__mro__)
    if not is_prepared:
        if not isinstance(loader, DataLoader):
            raise TypeError(f"upgrade() takes a DataLoader, not a {type(loader).__name__}.")
        return _upgraded(loader, options)
    base = vars(loader).get("base_dataloader")
    if not isinstance(base, DataLoader):
        _warn_of("this version of Accelerate keeps its loader in a place that we do not know")
        return loader
    upgraded = vars(loader)["base_dataloader"] = _upgraded(base, options)
    if upgraded is not base:
        vars(loader)["dl_state_dict"] = upgraded.state_dict()  # What its own state_dict() returns.
    return loader


def _warn_of(reason: str) -> None:
    warnings.warn(f"{reason}, so the stock loader is used as it is.", stacklevel=3)


def _upgraded(loader: DataLoader[Any], options: dict[str, Any]) -> Any:
    if isinstance(loader, NamedDataLoader):
        if options:
            raise ValueError("the loader is a NamedDataLoader already. Pass the options to that.")
        return loader
    known = (DataLoader, getattr(sys.modules.get(_TORCHDATA), "StatefulDataLoader", DataLoader))
    for method in ("__iter__", "_get_iterator", "__len__"):
        if not any(getattr(type(loader), method) is getattr(cls, method) for cls in known):
            _warn_of(f"{type(loader).__name__} has a {method} of its own")
            return loader
    arguments = {name: getattr(loader, name) for name in _COPIED}
    is_batched = loader.batch_sampler is not None
    if loader.collate_fn is (default_collate if is_batched else default_convert):
        arguments["collate_fn"] = None
    if isinstance(loader.dataset, IterableDataset):
        arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif not is_batched or (loader.batch_size and type(loader.batch_sampler) is BatchSampler):
        # Accelerate may have put another sampler inside the batch sampler.
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        arguments["sampler"] = sampler
    else:
        arguments["batch_sampler"] = loader.batch_sampler
    return NamedDataLoader(loader.dataset, **arguments | options)


class TrainerMixin:
    """Upgrades each loader of a Hugging Face ``Trainer``, or of a subclass. List it first:
    ``class FastTrainer(TrainerMixin, Trainer)``."""

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return upgrade(super().get_train_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return upgrade(super().get_resumed_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return upgrade(super().get_eval_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return upgrade(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]
