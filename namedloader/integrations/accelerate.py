"""Puts the loaders that Accelerate makes on our pipeline."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    default_collate,
    default_convert,
)

from .._torch_private import index_sampler
from ..inspection import layers_of
from ..loader import NamedDataLoader
from ..resume.accessors import GLOBALS
from ..resume.generators import preserving_globals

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
        _Adapter(loader).install()
    return loader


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
            vars(self._base)["_is_read_ahead"] = True
            vars(prepared).update(
                begin=self.begin, set_epoch=self.set_epoch, load_state_dict=self.load_state_dict
            )
            if prepared.iteration:
                self._pass_on(prepared.iteration)

    def note_globals(self) -> None:
        """Called before each batch is read, which may draw from the global generators."""
        if not self._base.num_workers and vars(self._base)["seed"] is None:
            self._globals = GLOBALS.peek(GLOBALS)

    def state_dict(self) -> dict[str, Any]:
        prepared = self.prepared
        if "iteration" not in vars(prepared):
            return self._base.state_dict()
        is_over = prepared.end_of_dataloader
        with preserving_globals():
            GLOBALS.write({} if is_over else GLOBALS.changed_since(self._globals))
            state = self._base._state_at("now" if is_over else "before the last batch")
        # Accelerate counts an epoch only when the loop comes back after its last batch.
        is_uncounted = is_over and prepared.iteration == self._began_at
        return state | {"iteration": prepared.iteration + is_uncounted}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._base.load_state_dict(state_dict)
        # Accelerate gives this number to the sampler, which would go back to epoch 0.
        self.prepared.iteration = state_dict.get("iteration", self.prepared.iteration)
        self._began_at = None

    def begin(self) -> None:
        type(self.prepared).begin(self.prepared)
        self._is_beginning, self._began_at = True, self.prepared.iteration

    def set_epoch(self, epoch: int) -> None:
        """Each `iter()` calls this too, after `begin`. That number stands still if a loop is left
        early, so only the program's own is passed on."""
        is_own, self._is_beginning = not self._is_beginning, False
        type(self.prepared).set_epoch(self.prepared, epoch)
        if is_own:
            self._pass_on(int(epoch))

    def _pass_on(self, epoch: int) -> None:
        self._base.set_epoch(epoch)
        sampler = layers_of(index_sampler(self._base))[-1]
        generator = vars(self.prepared).get("synchronized_generator")
        is_seeded = vars(self._base)["seed"] is not None and self._base.generator is None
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
    upgraded = NamedDataLoader(loader.dataset, **arguments | options)
    if options.get("seed") is not None:
        vars(upgraded)["_whole_order"] = _unskipped(index_sampler(upgraded))
    return upgraded


def _unskipped(sampler: Any) -> tuple[object, int] | None:
    """The sampler behind those of `skip_first_batches`, and how many batches they leave out."""
    skipping = getattr(sys.modules.get("accelerate.data_loader"), "SkipBatchSampler", None)
    if type(sampler) is not skipping:
        return None
    count = 0
    while type(sampler) is skipping:
        sampler, count = sampler.batch_sampler, count + sampler.skip_batches
    return sampler, count
