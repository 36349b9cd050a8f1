"""What Lightning is doing when it calls the loader. It passes nothing, so we read the stack."""

from __future__ import annotations

import inspect
import math
import sys
import traceback
import weakref
from collections.abc import Mapping
from typing import Any

from ..inspection import is_stateful
from ..resume.position import Resumption
from ..run.checkpoint import Moment, load_state
from ..run.history import History
from ..settings import Settings

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# Where a loader was resumed, and how many batches its Trainer had begun by then.
_resumed = weakref.WeakKeyDictionary[History, tuple[Resumption, int]]()


def _trainer_within(loop: str, method: str) -> Any:
    modules = [f"{package}.loops.{loop}" for package in _PACKAGES if package in sys.modules]
    if modules:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == method and frame.f_globals.get("__name__") in modules:
                return frame.f_locals["self"].trainer
    return None


def saving_moment() -> Moment:
    """The position that a Trainer means, if one is asking for the state. It counts batches itself,
    and does not ask past the last one."""
    trainer = _trainer_within("fit_loop", "on_save_checkpoint")
    if trainer is None:
        return "now"
    if trainer.is_last_batch:
        return "after the epoch"
    epochs = trainer.fit_loop.epoch_progress.current
    is_stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    if epochs.processed == epochs.started > 0 and not is_stopped:
        return "now"  # A stream has ended sooner than its length or the limit said.
    return "before the last batch" if _reads_ahead(trainer) else "within the epoch"


def _reads_ahead(trainer: Any) -> bool:
    """It does if all its loaders together have no length, and `limit_train_batches` is one."""
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        return False
    combined = trainer.fit_loop._combined_loader
    return math.isinf((min if combined._mode == "min_size" else max)(combined.limits))


def before_iter(loader: object, settings: Settings, history: History) -> None:
    """If a Trainer is beginning an epoch of this loader, bring the loader to that epoch."""
    setting_up = _trainer_within("fit_loop", "setup_data")
    trainer = setting_up or _trainer_within("training_epoch_loop", "on_run_start")
    combined = None if trainer is None else trainer.fit_loop._combined_loader
    if combined is None or not any(each is loader for each in combined.flattened):
        return
    history.mute("empty rest")  # The Trainer's own count tells it that the epoch is over.
    begun = trainer.fit_loop.epoch_loop.batch_progress.total.ready
    earlier, begun_then = _resumed.pop(history, (None, None))
    if history.resumption() is None:
        progress = history.current()
        if earlier and begun == begun_then and progress and progress.stats.batches:
            # The Trainer drops the iterator that it resumed, with the batch that it read ahead.
            history.load(earlier, None)
        elif setting_up and (state := _withheld_state(trainer, loader)) is not None:
            try:
                load_state(state, settings, history)
            except ValueError as error:  # Between epochs, Lightning lets a program change loaders.
                history.warn_once("unfit state", f"the loader starts afresh, since {error}")
    if (resumption := history.resumption()) is not None:
        _resumed[history] = resumption, begun
    elif trainer.reload_dataloaders_every_n_epochs:
        # A new loader would count from 0, and Lightning calls iter() twice after a reload.
        history.expect_epoch(trainer.current_epoch)


def _withheld_state(trainer: Any, loader: object) -> Mapping[str, Any] | None:
    """From a checkpoint of an epoch's end, Lightning reads the loaders' states but loads none."""
    is_reloading = _trainer_within("fit_loop", "on_advance_start") is not None
    if trainer.ckpt_path is None or is_reloading:
        return None
    states: list[Mapping[str, Any]] = trainer.fit_loop._combined_loader_states_to_load
    loaders = [each for each in trainer.fit_loop._combined_loader.flattened if is_stateful(each)]
    if len(loaders) != len(states):
        return None
    return next((s for each, s in zip(loaders, states, strict=True) if each is loader), None)
