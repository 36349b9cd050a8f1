"""Puts the loaders of the Hugging Face Trainer on our pipeline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..collate.collator import DEFAULTS, collator_behind
from ..foreign.inspection import length_of
from ..foreign.wrappers import layers_of
from ..loader import NamedDataLoader
from ..sources.corpus_dataset import corpus_of
from .accelerate import (
    batches_after,
    is_prepared,
    prepare,
    refuses_rebuild,
    skip_first_batches,
    upgrade,
    upgrade_like,
)
from .adapter import require_equal_steps
from .gathering import holds_filler
from .rebuilds import REAPPLIED
from .trainer_resume import ResumingTrainer

# These would leave samples out of an evaluation, reorder them, or describe the training data.
_TRAINING_ONLY = ("shuffle", "uneven", "drop_last", "budget", "sampler", "batch_sampler")


class TrainerMixin(ResumingTrainer):
    """Upgrades each loader of a Hugging Face ``Trainer``, or of a subclass. List it first:
    ``class FastTrainer(TrainerMixin, Trainer)``."""

    #: Further arguments for each :class:`NamedDataLoader`, such as ``seed=`` or ``max_skipped=``.
    loader_options: Mapping[str, Any] = {}
    #: Those that differ in ``evaluate``, such as a ``budget=`` with the sizes of its dataset.
    eval_loader_options: Mapping[str, Any] = {}

    accelerator: Any
    data_collator: Any
    gather_function: Callable[[Any], Any]
    __loss_rows: int | None = None  # Of the batch whose loss is the next thing to be gathered.

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        make = functools.partial(super().get_train_dataloader, *args, **kwargs)  # type: ignore[misc]
        loader = _loader(self, make, dict(self.loader_options))
        if isinstance(base := getattr(loader, "base_dataloader", loader), NamedDataLoader):
            require_equal_steps(base, "training")
        return loader

    def get_resumed_dataloader(
        self, dataloader: Any, num_batches: int, *args: Any, **kw: Any
    ) -> Any:
        if self._loaded_place is not None:
            return dataloader
        base = getattr(dataloader, "base_dataloader", dataloader)
        if not refuses_rebuild(base, *REAPPLIED):
            resumed = super().get_resumed_dataloader(dataloader, num_batches, *args, **kw)  # type: ignore[misc]
            self._epoch_loader = upgrade_like(dataloader, resumed)
        elif is_prepared(dataloader) and length_of(dataloader) is None:
            # Without a length, the Trainer takes all its steps so far for those of epoch 0.
            return batches_after(dataloader, num_batches, self.args.gradient_accumulation_steps)
        else:
            self._epoch_loader = skip_first_batches(dataloader, num_batches)
        return self._epoch_loader

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        make = functools.partial(super().get_eval_dataloader, *args, **kwargs)  # type: ignore[misc]
        options = _without(self.loader_options, *_TRAINING_ONLY) | dict(self.eval_loader_options)
        return _loader(self, make, options)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        make = functools.partial(super().get_test_dataloader, *args, **kwargs)  # type: ignore[misc]
        # A prediction is matched to its sample by its place, so none is skipped or packed.
        packing = () if self.loader_options.get("pack") is None else ("pack", *DEFAULTS)
        options = _without(self.loader_options, *_TRAINING_ONLY, "max_skipped", *packing)
        return _loader(self, make, options)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if holds_filler(dataloader) is not None:
            self.gather_function = self.__gathered
        return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        from transformers.trainer_pt_utils import find_batch_size

        rows = find_batch_size(inputs)
        outputs = super().prediction_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        loss = outputs[0]
        self.__loss_rows = rows if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None
        return outputs

    def __gathered(self, data: Any) -> Any:
        rows, self.__loss_rows = self.__loss_rows, None
        if rows is not None:  # The Trainer has repeated the loss for a full batch, whatever it had.
            data = data[:1].repeat(rows)
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)


def _without(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _loader(trainer: TrainerMixin, make: Callable[[], Any], options: dict[str, Any]) -> Any:
    accelerator = trainer.accelerator
    if options.get("budget") is not None:
        options = {"batch_size": 1, "drop_last": False} | options
    if "shuffle" in options:
        options = {"sampler": None} | options
    if options.get("pack") is not None or not options.keys().isdisjoint(DEFAULTS):
        options = _collation(trainer.data_collator) | options
    # The Trainer makes a loader and prepares it in one call, so we step in between the two.
    vars(accelerator)["prepare_data_loader"] = functools.partial(_prepared, trainer, options)
    try:
        loader = make()
    finally:
        vars(accelerator).pop("prepare_data_loader", None)
    is_ours = isinstance(getattr(loader, "base_dataloader", loader), NamedDataLoader)
    loader = upgrade(loader, **({} if is_ours else options))
    is_bare = not is_prepared(loader) and isinstance(loader, NamedDataLoader)
    is_divided = is_bare and loader._loader_plan().ordering.divides
    return prepare(accelerator, loader) if is_divided else loader


def _collation(collator: object) -> dict[str, Any]:
    """Ours in place of the Trainer's default, and without its wrapper that removes columns."""
    from transformers import DataCollatorWithPadding, default_data_collator

    if collator is default_data_collator or type(collator) is DataCollatorWithPadding:
        return {"collate_fn": None}
    return {} if collator_behind(collator) is None else {"collate_fn": collator}


def _prepared(
    trainer: TrainerMixin, options: dict[str, Any], loader: DataLoader[Any], *args: Any, **kw: Any
) -> Any:
    """Let `ranks=` divide the data where the options call for that, and Accelerate otherwise."""
    accelerator = trainer.accelerator
    if not is_prepared(loader):
        if refuses_rebuild(loader):
            return prepare(accelerator, loader)  # type: ignore[arg-type]
        is_stock = not isinstance(loader, NamedDataLoader)
        is_called_for = options or corpus_of(loader.dataset) is not None
        if is_stock and is_called_for and options.get("ranks", "auto") is not None:
            ours = upgrade(loader, **_defaults(trainer.args, options) | options)
            if isinstance(ours, NamedDataLoader) and ("ranks" in options or _can_be_dealt(ours)):
                return prepare(accelerator, ours)
    return type(accelerator).prepare_data_loader(accelerator, loader, *args, **kw)


def _can_be_dealt(loader: NamedDataLoader[Any]) -> bool:
    """Whether every rank has the whole epoch. The Trainer has a sampler that divides it too."""
    plan = loader._loader_plan()
    is_share = any(hasattr(sampler, "rank") for sampler in layers_of(plan.ordering.sampler))
    return not (is_share or plan.source.divides_itself)


def _defaults(args: Any, options: dict[str, Any]) -> dict[str, Any]:
    seed = args.seed if args.data_seed is None else args.data_seed
    return {"ranks": "auto", "seed": None if options.get("worker_method") == "thread" else seed}
