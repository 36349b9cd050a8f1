"""Lets Accelerate's `save_state` and `load_state` resume the loaders from our `prepare`.

A loaded state waits until its loader's next loop begins. A program that calls `skip_first_batches`
before then finds its place by itself, so the state is dropped and no batch is skipped twice.
"""

from __future__ import annotations

import weakref
from typing import Any

from ..loader import NamedDataLoader
from ..ranks import global_ranks
from ..state.stored import joined
from . import state_files
from .misfits import load_unless_replaced
from .state_files import Folder, Saved


class Waiting:
    """What `load_state` has found for one loader."""

    def __init__(self, saved: Saved | None, checkpoints: _Checkpoints) -> None:
        # A strong reference would keep the loader, which is this value's weak key.
        self.saved, self.checkpoints = saved, weakref.ref(checkpoints)
        self.epoch: int | None = None  # What the program has given to `set_epoch` since.


WAITING = weakref.WeakKeyDictionary[NamedDataLoader[Any], Waiting]()


class _Checkpoints:
    """The two hooks of one accelerator. They know its loaders by the order of their preparing."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._is_place_unknown = accelerator, False
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def _loaders(self) -> list[Any]:
        return [each for each in self._accelerator._dataloaders if "_last_looped" in vars(each)]

    def _save(self, models: object, weights: object, folder: Folder) -> None:
        for number, (prepared,) in enumerate(each._last_looped for each in self._loaders()):
            record = {"state": prepared.state_dict()}
            if prepared._is_on_last_batch() and not waiting_state(prepared.base_dataloader):
                record["at_end"] = prepared.base_dataloader._state_at("within the epoch")
            state_files.write(folder, number, record)

    def _load(self, models: object, folder: Folder) -> None:
        found = [state_files.read(folder, number) for number in range(len(self._loaders()))]
        for prepared, saved in zip(self._loaders(), found, strict=True):
            prepared._last_looped[:] = [prepared]
            WAITING[prepared.base_dataloader] = Waiting(saved, self)
        self._is_place_unknown = not any(found)

    def note_place_known(self) -> None:
        self._is_place_unknown = False

    def require_place(self) -> None:
        """A loop is beginning after a checkpoint without any loader's state has been loaded."""
        if self._is_place_unknown:
            raise ValueError(
                "the checkpoint has no loader state, so the epoch would begin at its first batch. "
                "Before any loop, call namedloader.integrations.skip_first_batches(loader, count) "
                "with the batches that were done, or with 0, and iterate its result for that epoch."
            )


def include_in_checkpoints(accelerator: Any, prepared: Any) -> None:
    # The results of `skip_first_batches` share this list, and the one that it holds is saved.
    vars(prepared)["_last_looped"] = [prepared]
    if "_loader_checkpoints" not in vars(accelerator):
        vars(accelerator)["_loader_checkpoints"] = _Checkpoints(accelerator)


def drop_waiting_state(loader: Any) -> None:
    """The program is choosing this loader's place by itself."""
    waiting = WAITING.pop(loader, None) if isinstance(loader, NamedDataLoader) else None
    if checkpoints := waiting and waiting.checkpoints():
        checkpoints.note_place_known()


def waiting_state(loader: NamedDataLoader[Any]) -> dict[str, Any] | None:
    if (waiting := WAITING.get(loader)) is None or waiting.saved is None:
        return None
    states = [record["state"] for record in waiting.saved.records]
    return dict(joined(states, global_ranks().rank))


def before_loop(prepared: Any) -> None:
    """Load the state that has been waiting for this loop."""
    if "_last_looped" in vars(prepared):
        prepared._last_looped[:] = [prepared]
    waiting = WAITING.get(loader := prepared.base_dataloader)
    if waiting is None or waiting.saved is None:
        if checkpoints := waiting and waiting.checkpoints():
            checkpoints.require_place()
        return
    saved, epoch = waiting.saved, waiting.epoch
    # After an epoch's last batch, a program may go on with that epoch's empty rest or the next.
    is_same_epoch = epoch is not None and epoch == saved.own.get("at_end", {}).get("epoch")
    load_unless_replaced(
        prepared.load_state_dict,
        saved.states("at_end" if is_same_epoch else "state"),
        "To resume without the loader's state, prepare the loader after load_state().",
    )
    WAITING.pop(loader, None)
    if epoch is not None:
        prepared.set_epoch(epoch)
