"""What Lightning is doing when it calls the loader. It passes nothing, so we read the stack."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from typing import Any

from ..resume.cursor import is_stateful

_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def _fit_loop_within(method: str) -> Any:
    if any(name in sys.modules for name in _FIT_LOOPS):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == method and frame.f_globals.get("__name__") in _FIT_LOOPS:
                return frame.f_locals["self"]
    return None


def saving_trainer() -> Any:
    """The Trainer that is asking for the state, if one is."""
    return getattr(_fit_loop_within("on_save_checkpoint"), "trainer", None)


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
