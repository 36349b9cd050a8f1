"""Puts a loader of ours inside Accelerate's wrapper, which reads one batch ahead of the loop."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import RandomSampler

from .._torch_private import index_sampler
from ..foreign.wrappers import layers_of
from ..loader import NamedDataLoader
from ..rng.accessors import GLOBALS
from ..rng.generators import preserving_globals
from .accelerator_state import WAITING, before_loop, drop_waiting_state, waiting_state


def require_equal_steps(loader: NamedDataLoader[Any], activity: str) -> None:
    plan = loader._loader_plan()
    if plan.ordering.uneven == "keep" and plan.ordering.ranks.world_size > 1:
        raise ValueError(
            f"with uneven='keep' a rank may take a step that the others do not, and {activity} "
            "would then wait for ever. Pass uneven='split' or 'drop'."
        )


def adapted(prepared: Any, base: NamedDataLoader[Any]) -> Any:
    vars(prepared)["base_dataloader"] = base
    _Adapter(prepared).install()
    return prepared


class _Adapter:
    """Stands in for the methods by which a prepared loader keeps its state and its epoch.

    Accelerate would take a state before every batch, and edit it as if it were torchdata's.
    """

    def __init__(self, prepared: Any) -> None:
        # A cycle would keep persistent workers running until the next collection.
        self._prepared = weakref.ref(prepared)
        self._base: NamedDataLoader[object] = prepared.base_dataloader
        self._is_beginning = False
        self._began_at: int | None = None  # Accelerate's count of epochs at the last `iter()`.
        self._globals: dict[str, object] = {}
        self._shuffled: tuple[int, torch.Tensor] | None = None  # An epoch, and its generator state.

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_prepared": self._prepared()}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _prepared=weakref.ref(state["_prepared"]))

    @property
    def prepared(self) -> Any:
        return self._prepared()

    def install(self) -> None:
        prepared = self.prepared
        vars(prepared).update(state_dict=self.state_dict, _update_state_dict=self.note_globals)
        # The wrapper that only skips a stream's batches counts no epochs, and reads no batch ahead.
        if "iteration" in vars(prepared):
            self._base._change_loader_options(is_read_ahead=True)
            vars(prepared).update(
                begin=self.begin, set_epoch=self.set_epoch, load_state_dict=self.load_state_dict
            )
            vars(prepared)["_is_on_last_batch"] = self.is_on_last_batch
            if self._base._loader_options.ranks is not None:
                vars(prepared)["_holds_filler"] = self.holds_filler
            if prepared.iteration:
                self._pass_on(prepared.iteration)

    def holds_filler(self) -> bool:
        require_equal_steps(self._base, "gathering")
        return self._base._was_filler(batches_ago=0 if self.prepared.end_of_dataloader else 1)

    def note_globals(self) -> None:
        """Called before each batch is read, which may draw from the global generators."""
        if not self._base.num_workers and self._base._loader_options.seed is None:
            self._globals = GLOBALS.peek(GLOBALS)

    def state_dict(self) -> dict[str, Any]:
        prepared = self.prepared
        if "iteration" not in vars(prepared):
            return self._base.state_dict()
        if (loaded := waiting_state(self._base)) is not None:
            return loaded
        is_over = prepared.end_of_dataloader
        with preserving_globals():
            GLOBALS.write({} if is_over else GLOBALS.changed_since(self._globals))
            state = self._base._state_at("now" if is_over else "before the last batch")
        # Accelerate counts an epoch only when the loop comes back after its last batch.
        return state | {"iteration": prepared.iteration + self.is_on_last_batch()}

    def is_on_last_batch(self) -> bool:
        return bool(self.prepared.end_of_dataloader and self.prepared.iteration == self._began_at)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        self._base.load_state_dict(state_dict)
        drop_waiting_state(self._base)
        state = state_dict[0] if isinstance(state_dict, Sequence) else state_dict
        # Accelerate gives this number to the sampler, which would go back to epoch 0.
        self.prepared.iteration = state.get("iteration", self.prepared.iteration)
        self._began_at = None

    def begin(self) -> None:
        before_loop(self.prepared)
        type(self.prepared).begin(self.prepared)
        self._is_beginning, self._began_at = True, self.prepared.iteration

    def set_epoch(self, epoch: int) -> None:
        """Each `iter()` calls this too, after `begin`. That number stands still if a loop is left
        early, so only the program's own is passed on."""
        is_own, self._is_beginning = not self._is_beginning, False
        epoch += vars(self.prepared).get("_epochs_skipped", 0) if is_own else 0
        type(self.prepared).set_epoch(self.prepared, epoch)
        if is_own and self._base in WAITING:
            WAITING[self._base].epoch = int(epoch)
        if is_own:
            self._pass_on(int(epoch))

    def _pass_on(self, epoch: int) -> None:
        self._base.set_epoch(epoch)
        sampler = layers_of(index_sampler(self._base))[-1]
        generator = vars(self.prepared).get("synchronized_generator")
        is_seeded = self._base._loader_options.seed is not None and self._base.generator is None
        if is_seeded and type(sampler) is RandomSampler and generator is not None:
            self._wind(sampler, generator, epoch)

    def _wind(self, sampler: RandomSampler, generator: torch.Generator, epoch: int) -> None:
        """In several processes, Accelerate shuffles every epoch from one generator of its own."""
        if self._shuffled is None or self._shuffled[0] > epoch:
            self._shuffled = 0, generator.manual_seed(generator.initial_seed()).get_state()
        generator.set_state(self._shuffled[1])
        for _ in range(self._shuffled[0], epoch):
            deque(sampler, maxlen=0)
        self._shuffled = epoch, generator.get_state()
