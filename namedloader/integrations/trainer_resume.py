"""Resumes the Hugging Face Trainer from the loader's state, in place of its count of steps.

The Trainer works out its epoch and its place in the epoch from the number of steps that it has
taken. That is wrong for a loader without a length, and on another number of ranks.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from ..foreign.inspection import is_stateful, length_of
from ..loader import NamedDataLoader
from ..ranks import global_ranks
from ..run.checkpoint import load_state
from ..run.history import History
from . import state_files
from .accelerate import is_prepared, refuses_rebuild
from .misfits import load_unless_replaced
from .rebuilds import REAPPLIED

_ADVICE = "To start the epoch afresh, pass ignore_data_skip=True to the TrainingArguments."


class Place(NamedTuple):
    """Where a resumed run begins, in the batches of one of the present ranks."""

    epoch: int
    done: int  # It is a whole number of optimizer steps.
    left: int | None  # None if the loader has no length.


class ResumingTrainer:
    """The part of `TrainerMixin` that saves and loads the training loader's state."""

    args: Any
    state: Any
    _epoch_loader: Any = None  # The loader that the present epoch iterates.
    _loaded_place: Place | None = None
    __checkpoint: str | None = None
    __stream_place: Place | None = None  # Where to skip to, in a stream that has no usable state.

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.__checkpoint = kwargs.get("resume_from_checkpoint")
        return super()._inner_training_loop(*args, **kwargs)  # type: ignore[misc]

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **kw: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader, *more, **kw)  # type: ignore[misc]
        is_wanted = self.__checkpoint is not None and not args.ignore_data_skip
        saved = state_files.read(self.__checkpoint or "", 0) if is_wanted else None
        self._loaded_place = place = saved and _resumed(dataloader, saved, args)
        must_skip = is_wanted and place is None and _is_skipped_by_trainer(dataloader)
        self.__stream_place = _counted_place(self.__checkpoint or "", args) if must_skip else None
        if saved is None or place is None or place.left is None:
            return values
        # The steps so far may have been of another size, so both limits count on from this place.
        epochs, per_epoch, *others, max_steps = values
        after = saved.own["steps"] + math.ceil(place.left / args.gradient_accumulation_steps)
        if args.max_steps > 0:
            epochs = place.epoch + 1 + math.ceil((max_steps - after) / per_epoch)
        else:
            max_steps += after - (place.epoch + 1) * per_epoch
        return epochs, per_epoch, *others, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        counted = super()._init_training_state(*args, **kwargs)  # type: ignore[misc]
        place = self._loaded_place or self.__stream_place
        return counted if place is None else place[:2]

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        place, self._epoch_loader = self._loaded_place, kwargs.get("train_dataloader")
        if place is not None and place.left is not None and kwargs["epoch"] == place.epoch:
            kwargs["steps_in_epoch"] = batches = place.done + place.left
            steps = math.ceil(batches / self.args.gradient_accumulation_steps)
            kwargs["num_update_steps_per_epoch"] = steps
        return super()._run_epoch(*args, **kwargs)  # type: ignore[misc]

    def _save_rng_state(self, output_dir: str) -> None:
        """Every process calls this for each checkpoint that can be resumed."""
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        if (loader := self._epoch_loader) is not None:
            state = loader.state_dict() if _resumes_by_state(loader) else None
            record = {"state": state, "steps": self.state.global_step, "epochs": self.state.epoch}
            state_files.write(output_dir, 0, record)


def _resumes_by_state(prepared: Any) -> bool:
    """The others skip batches, which for a map-style dataset reads nothing either."""
    base = getattr(prepared, "base_dataloader", None)
    if not (is_prepared(prepared) and isinstance(base, NamedDataLoader)):
        return False
    plan = base._loader_plan()
    is_dispatched = getattr(vars(prepared).get("state"), "num_processes", 1) > 1
    if is_dispatched or plan.ordering.divides:
        return not is_dispatched
    can_return = plan.ordering.seed is not None or is_stateful(base.dataset)
    return not plan.source.follows_sampler and can_return


def _is_skipped_by_trainer(prepared: Any) -> bool:
    """Whether it is a loader without a length, whose batches the Trainer's own code will skip."""
    base = getattr(prepared, "base_dataloader", prepared)
    return length_of(prepared) is None and not refuses_rebuild(base, *REAPPLIED)


def _counted_place(checkpoint: str, args: Any) -> Place | None:
    """Without a length, the Trainer records the epoch's number plus a fraction: the batches of that
    epoch over those of the whole run. Its own resume would begin in the first epoch regardless."""
    path = Path(checkpoint, "trainer_state.json")
    state = json.loads(path.read_bytes()) if path.exists() else {}
    if (state.get("epoch") or 0) <= 1:
        return None
    epoch = math.ceil(state["epoch"]) - 1
    batches = state["max_steps"] * args.gradient_accumulation_steps
    return Place(epoch, round((state["epoch"] - epoch) * batches), None)


def _resumed(prepared: Any, saved: state_files.Saved, args: Any) -> Place | None:
    """Load the state. Return None if the Trainer must skip batches by its own count."""
    if saved.own["state"] is None or not _resumes_by_state(prepared):
        is_within_epoch = saved.own["epochs"] % 1 or length_of(prepared) is None
        if is_within_epoch and saved.processes != global_ranks().world_size:
            raise ValueError(
                f"the checkpoint was saved within an epoch by {saved.processes} processes. "
                "Accelerate divides this data, so another number of processes would repeat or lose "
                f"samples. Resume on {saved.processes}. {_ADVICE}"
            )
        return None
    load_unless_replaced(prepared.load_state_dict, saved.states(), _ADVICE)
    epoch, done = saved.own["state"]["epoch"], saved.own["state"]["batches"]
    length, left = length_of(prepared), None
    if length is not None:
        left = _batches_left(prepared.base_dataloader, saved) if done else None
        left = length - done if left is None else left
        if left <= 0:  # The Trainer ends an epoch at its length, even if a stream has more.
            epoch, left = epoch + 1, length
        done = max(length - left, 0)
    return Place(epoch, done - done % args.gradient_accumulation_steps, left)


def _batches_left(loader: NamedDataLoader[Any], saved: state_files.Saved) -> int | None:
    plan, history = loader._loader_plan(), History()
    load_state(saved.states(), plan, history)
    resumption, schedule = history.resumption(), plan.schedule(history.saved_rng, history.refuse)
    return None if resumption is None else schedule.count_left(resumption.position)
