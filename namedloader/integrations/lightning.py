"""What Lightning is doing when it calls the loader. It passes nothing, so we read the stack."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from typing import Any

from ..inspection import is_stateful
from ..order.base import length_of
from ..run.checkpoint import Moment

_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def _fit_loop_within(method: str) -> Any:
    if any(name in sys.modules for name in _FIT_LOOPS):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == method and frame.f_globals.get("__name__") in _FIT_LOOPS:
                return frame.f_locals["self"]
    return None


def saving_moment() -> Moment:
    """The position that a Trainer means, if one is asking for the state. It counts batches itself.

    It never asks past the last one, and where there is no length it is one batch ahead.
    """
    trainer = getattr(_fit_loop_within("on_save_checkpoint"), "trainer", None)
    if trainer is None:
        return "now"
    if trainer.is_last_batch:
        return "after the epoch"
    return "before the last batch" if length_of(trainer.train_dataloader) is None else "now"


def withheld_state(loader: object) -> Mapping[str, Any] | None:
    """From a checkpoint of an epoch's end, Lightning reads the loaders' states but loads none."""
    loop = _fit_loop_within("setup_data")
    states: list[Mapping[str, Any]] = getattr(loop, "_combined_loader_states_to_load", [])
    if not (states and getattr(loop, "is_resuming", False)):
        return None
    loaders = [each for each in loop._combined_loader.flattened if is_stateful(each)]
    if len(loaders) != len(states):
        return None
    return next((s for each, s in zip(loaders, states, strict=True) if each is loader), None)
