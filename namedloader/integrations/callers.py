"""What a framework is doing when it calls the loader. It passes nothing, so we read the stack.

No other file's behaviour depends on the stack.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
import traceback
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from torch.utils.data import DistributedSampler

from ..foreign.inspection import is_stateful, length_of
from ..foreign.wrappers import layers_of
from ..loader import NamedDataLoader
from ..plan.loader_plan import Plan
from ..run.checkpoint import SaveReason, load_state
from ..run.history import History
from ..state.position import Resumption
from .accelerator_state import drop_waiting_state
from .collected_states import with_all_ranks
from .gathering import gather_exactly
from .misfits import load_unless_replaced
from .rebuilds import REAPPLIED, lost_in_rebuild

T = TypeVar("T")

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_AFRESH = (
    "To resume without the loader's state, delete "
    "checkpoint['loops']['fit_loop']['state_dict']['combined_loader'] in on_load_checkpoint."
)

# Where a loader was resumed, and how many batches its Trainer had begun by then.
_resumed = weakref.WeakKeyDictionary[History, tuple[Resumption, int]]()


def _locals_within(module: str, *functions: str) -> Mapping[str, Any] | None:
    if module in sys.modules:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
                return frame.f_locals
    return None


def before_iter(loader: NamedDataLoader[Any], plan: Plan, history: History) -> None:
    """Mute the warnings that a framework makes false, and refuse what it would get wrong."""
    _mute_false_alarms(history)
    _require_true_indices(plan)
    _average_exactly(plan)
    _follow_lightning(loader, plan, history)
    if loader._loader_options.is_read_ahead:
        # Accelerate has prepared it, and means the ranks that it does not divide to read alike.
        _mute_alike(history)
    else:
        _require_gatherable(loader, plan)


def _mute_alike(history: History) -> None:
    history.mute("same indices")
    history.mute("undivided corpus")


# ---- Lightning ----


def _trainer_within(loop: str, *methods: str) -> Any:
    found = (_locals_within(f"{package}.loops.{loop}", *methods) for package in _PACKAGES)
    return next((each["self"].trainer for each in found if each is not None), None)


def original_of(loader: T) -> T | None:
    """The loader from which Lightning is building this one, if it is."""
    for package in (*_PACKAGES, "lightning.fabric", "lightning_fabric"):
        rebuilding = _locals_within(f"{package}.utilities.data", "_update_dataloader")
        if rebuilding is not None and type(rebuilding["dataloader"]) is type(loader):
            return rebuilding["dataloader"]
    return None


def state_for_caller(loader: NamedDataLoader[Any]) -> dict[str, Any]:
    trainer = _trainer_within("fit_loop", "on_save_checkpoint")
    if trainer is None:
        return loader._state_at("now")
    loop, reason = trainer.fit_loop, _save_reason(trainer)
    name = str([each is loader for each in loop._combined_loader.flattened])
    moment = reason, trainer.current_epoch, loop.epoch_loop.batch_progress.total.ready
    return with_all_ranks(loader._state_at(reason), name, moment)


def _save_reason(trainer: Any) -> SaveReason:
    """The position that a Trainer means. It counts batches itself, and does not ask past the last
    one."""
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
    return math.isinf(_steps_in_epoch(trainer))


def _steps_in_epoch(trainer: Any) -> float:
    combined = trainer.fit_loop._combined_loader
    return float((min if combined._mode == "min_size" else max)(combined.limits))


def _follow_lightning(loader: object, plan: Plan, history: History) -> None:
    """If a Trainer is beginning an epoch of this loader, bring the loader to that epoch."""
    setting_up = _trainer_within("fit_loop", "setup_data")
    trainer = setting_up or _trainer_within("training_epoch_loop", "on_run_start")
    combined = None if trainer is None else trainer.fit_loop._combined_loader
    is_fitted = combined is not None and any(each is loader for each in combined.flattened)
    history.frees_peeks = not is_fitted  # With limit_train_batches=1, an epoch is one batch.
    if combined is None or not is_fitted:
        return
    if setting_up and _trainer_within("fit_loop", "run") is None:
        # estimated_stepping_batches starts the loaders before any checkpoint has been loaded.
        loop = trainer.fit_loop
        vars(loop)["on_load_checkpoint"] = functools.partial(_load_and_set_up_again, loop)
    history.mute("empty rest")  # The Trainer's own count tells it that the epoch is over.
    begun = trainer.fit_loop.epoch_loop.batch_progress.total.ready
    earlier, begun_then = _resumed.pop(history, (None, None))
    if history.resumption() is None:
        progress = history.current()
        if earlier and begun == begun_then and progress and progress.stats.batches:
            # The Trainer drops the iterator that it resumed, with the batch that it read ahead.
            history.load(earlier)
        elif setting_up and (state := _withheld_state(trainer, loader)) is not None:
            try:
                load_unless_replaced(lambda given: load_state(given, plan, history), state, _AFRESH)
            except ValueError:
                trainer.fit_loop._data_fetcher = None  # Its teardown would fail, and hide this.
                raise
    if (resumption := history.resumption()) is not None:
        _resumed[history] = resumption, begun
        if setting_up and plan.ordering.divides:
            schedule, steps = (
                plan.schedule(history.saved_rng, history.refuse),
                _steps_in_epoch(trainer),
            )
            if trainer.is_last_batch:
                _recount(trainer, 0)
            elif resumption.position.phase == "during" and length_of(loader) == steps:
                _recount(trainer, schedule.count_left(resumption.position))
        return
    # One that is cycled goes through several epochs in each of the Trainer's.
    is_cycled = combined._mode == "max_size_cycle" and len(combined.flattened) > 1
    if trainer.reload_dataloaders_every_n_epochs or (plan.ordering.divides and not is_cycled):
        # A new loader would count from 0, and Lightning calls iter() twice after a reload. And
        # ranks that have looked at a batch beforehand must be in the same epoch as the others.
        history.expect_epoch(trainer.current_epoch)


def _mute_false_alarms(history: History) -> None:
    trainer = _trainer_within("fit_loop", "run", "setup_data") or _trainer_within(
        "evaluation_loop", "run"
    )
    if trainer is not None:
        # It sets the sampler's epoch itself, and may validate or cycle several times in one.
        history.mute("same order")
        if (trainer.distributed_sampler_kwargs or {}).get("num_replicas") == 1:
            _mute_alike(history)  # The ranks hold parts of one model.


def _average_exactly(plan: Plan) -> None:
    """Under `sync_dist=True`, Lightning divides by the ranks' mean count of samples, and rounds
    that down if the counts are integers. The ranks' shares may differ, so we count in floats."""
    if plan.ordering.divides and plan.ordering.ranks.world_size > 1:
        trainer = _trainer_within("evaluation_loop", "run") or _trainer_within(
            "fit_loop", "run", "setup_data"
        )
        if trainer is not None and (results := trainer._results) is not None:
            vars(results)["_extract_batch_size"] = functools.partial(_rows_as_float, results)


def _rows_as_float(results: Any, *args: Any) -> float:
    return float(type(results)._extract_batch_size(results, *args))


def _require_true_indices(plan: Plan) -> None:
    """Lightning takes `batch_indices` from the sampler, which gives the batches of all ranks."""
    if (
        plan.ordering.divides
        and plan.ordering.ranks.world_size > 1
        and plan.batching.index_key is None
    ):
        trainer = _trainer_within("prediction_loop", "run")
        callbacks = [] if trainer is None else trainer.callbacks
        if any(hasattr(callback, "write_on_batch_end") for callback in callbacks):
            raise ValueError(
                "under ranks=, the batch_indices that Lightning gives a prediction writer are not "
                "this rank's. Pass index='id' to the loader, and use that field in their place."
            )


def _load_and_set_up_again(loop: Any, state_dict: dict[str, Any]) -> None:
    """Lightning loads the loaders' states only as it sets them up, so make it do that again."""
    del vars(loop)["on_load_checkpoint"]
    loop.on_load_checkpoint(state_dict)
    if loop._combined_loader is not None:
        loop._combined_loader.reset()
        loop._combined_loader = None


def _recount(trainer: Any, left: int | None) -> None:
    """The Trainer ends an epoch by its own count of steps, which another number of ranks, or
    another batch size, makes wrong."""
    steps = _steps_in_epoch(trainer)
    if left is None or math.isinf(steps):
        return
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    shift = int(steps) - left - counts.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + shift)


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


# ---- Accelerate, and the Hugging Face Trainer ----


def before_rebuild(loader: NamedDataLoader[Any]) -> None:
    """If Accelerate is copying a loader's arguments into a stock one, refuse to lose any."""
    for function, call, reapplied in (
        ("prepare_data_loader", "prepare(accelerator, loader)", ()),
        ("skip_first_batches", "skip_first_batches(loader, count)", REAPPLIED),
    ):
        lost = lost_in_rebuild(loader, *reapplied)
        if lost and _locals_within("accelerate.data_loader", function) is not None:
            raise ValueError(
                f"Accelerate would make a stock loader of this one, and lose its "
                f"{', '.join(lost)}. Call namedloader.integrations.{call} instead, and in several "
                "processes give the loader ranks='auto'. With a Trainer, list "
                "namedloader.integrations.TrainerMixin first among its bases."
            )
    if _locals_within("accelerate.data_loader", "skip_first_batches") is not None:
        drop_waiting_state(loader)
    if loader._loader_options.budget is not None:
        preparing = _locals_within("accelerate.accelerator", "prepare_data_loader")
        if preparing is not None:
            evaluating = _locals_within("transformers.trainer", "evaluate", "predict")
            gather_exactly(preparing["self"], evaluating and evaluating["self"])


def _require_gatherable(loader: object, plan: Plan) -> None:
    if plan.ordering.ranks.world_size > 1 and (plan.ordering.divides or plan.batching.sizing):
        evaluating = _locals_within("transformers.trainer", "evaluation_loop")
        if evaluating is None or evaluating["dataloader"] is not loader:
            return
        is_shared = any(isinstance(s, DistributedSampler) for s in layers_of(plan.ordering.sampler))
        if plan.ordering.divides or (is_shared and not evaluating["prediction_loss_only"]):
            raise ValueError(
                "the Trainer cannot gather this loader's batches, which may differ in size "
                "between the ranks, or be filler. Divide it with ranks='auto', and list "
                "namedloader.integrations.TrainerMixin first among the Trainer's bases."
            )
