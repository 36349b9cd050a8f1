"""Torch's two iterators, with collation, transport, pinning and the device wired in."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Callable
from typing import Any

import torch

from . import _torch_private
from .collate.functions import NamedCollate, collate_for_loader, collator_behind
from .collate.job import Warn
from .device import targets
from .device.pinning import pinned
from .device.transfer import Mover, Transfer
from .transport.context import Transport
from .transport.worker import WorkerEnd

# How long a batch may be held back so that the copy of the next one can start.
_PATIENCE_SECONDS = 1.0


class _Settings:
    """The loader as torch's iterator should see it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.is_map = not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.collator = collator_behind(loader.collate_fn)
        self.collate_fn = loader.collate_fn
        self.multiprocessing_context: Any = loader.multiprocessing_context
        self.target = loader.target_device
        pins_for = None
        if self.target is not None and targets.has_streams(self.target):
            self.pin_memory, pins_for = True, self.target
        elif loader.pin_memory:
            pins_for = targets.pinning_target(loader.pin_memory_device)
        self.pin_index = None if pins_for is None else pins_for.index
        if pins_for is not None:
            self.pin_memory_device = ""  # Torch would warn that it ignores it.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _current(index: int | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if index is None else torch.accelerator.device_index(index)


_SHORT = reprlib.Repr()
_SHORT.maxlist = 64


def _about_samples(indices: Any) -> str:
    return "" if indices is None else f"The sampler had asked for {_SHORT.repr(indices)}.\n"


def _about_stream(indices: Any) -> str:
    return ""


class _LocalCollation:
    def __init__(self, collator: NamedCollate, warn: Warn) -> None:
        self.collator, self.warn = collator, warn
        self.indices: Any = None

    def __call__(self, samples: Any) -> Any:
        return collate_for_loader(self.collator, samples, self.indices, None, self.warn)


class _WorkerCollation:
    def __init__(self, collator: NamedCollate, is_map: bool) -> None:
        self.collator, self.is_map = collator, is_map

    def __call__(self, samples: Any) -> Any:
        end = WorkerEnd.current
        indices = end.indices if self.is_map else None
        return collate_for_loader(self.collator, samples, indices, end.pool.allocate, end.warn)


class LocalIterator(_torch_private.LocalIterator):
    """It never fetches ahead, which would change the user's random stream."""

    def __init__(self, loader: Any, warn: Warn) -> None:
        settings = _Settings(loader)
        self._collation = None
        if settings.collator is not None:
            settings.collate_fn = _LocalCollation(settings.collator, warn)
            self._collation = settings.collate_fn if settings.is_map else None
        super().__init__(settings)
        self._pins, self._pin_index = self.take_over_pinning(), settings.pin_index
        self._mover = None if settings.target is None else Mover(settings.target)

    def note_indices(self, indices: Any) -> None:
        if self._collation is not None:
            self._collation.indices = indices

    def deliver(self, fetch: Callable[[], Any]) -> Any:
        if self._mover is not None:
            self._mover.synchronize()  # The dataset may refill a buffer that it pinned itself.
        batch = fetch()
        if self._pins:
            with _current(self._pin_index):
                batch = pinned(batch)
        return batch if self._mover is None else self._mover.finish(self._mover.start(batch))


class _Delivery:
    """A batch from a worker. Torch's pin thread calls `pin_memory` on it."""

    __slots__ = ("batch", "warnings")

    def __init__(self, batch: Any, warnings: list[tuple[str, str]]) -> None:
        self.batch, self.warnings = batch, warnings

    def pin_memory(self) -> _Delivery:
        return _Delivery(pinned(self.batch), self.warnings)


class WorkerIterator(_torch_private.WorkerIterator):
    _transport: Transport | None = None

    def __init__(self, loader: Any, warn: Warn) -> None:
        settings = _Settings(loader)
        if settings.collator is not None:
            settings.collate_fn = _WorkerCollation(settings.collator, settings.is_map)
        in_flight = loader.prefetch_factor * loader.num_workers
        self._warn = warn
        self._patience = _PATIENCE_SECONDS
        self._mover: Mover | None = None
        self._ahead: tuple[Transfer, _Delivery] | Exception | None = None
        self._transport = settings.multiprocessing_context = Transport(
            loader.multiprocessing_context or torch.multiprocessing,
            in_flight,
            _Delivery,
            _about_samples if settings.is_map else _about_stream,
        )
        try:
            with _current(settings.pin_index):  # The pin thread takes the device that is current.
                super().__init__(settings)
            if settings.target is not None:
                self._mover = Mover(settings.target)
        except BaseException:
            self.shut_down()
            raise
        # With a single batch in flight, waiting for the next would leave the worker idle.
        self._looks_ahead = bool(self._mover and self._mover.stream is not None and in_flight > 1)

    def begin_epoch(self) -> None:
        self._ahead = None

    def deliver(self, fetch: Callable[[], Any]) -> Any:
        if self._mover is None:
            delivery = fetch()
            batch = delivery.batch
        else:
            batch, delivery = self._on_device(self._mover, fetch)
        for key, text in delivery.warnings:
            self._warn(key, text)
        return batch

    def _on_device(self, mover: Mover, fetch: Callable[[], Any]) -> tuple[Any, _Delivery]:
        transfer, delivery = self._take_ahead() or _started(mover, fetch())
        batch = mover.finish(transfer)
        if self._looks_ahead:
            try:
                self._ahead = _started(mover, self.fetch_early(self._patience))
            except _torch_private.NotReady:
                self._patience = 0  # The dataset is slow, or is itself waiting for the loop.
            except Exception as error:  # StopIteration too. It is raised in its turn.
                self._ahead = error.with_traceback(None)
        return batch, delivery

    def _take_ahead(self) -> tuple[Transfer, _Delivery] | None:
        # No local variable may hold the error: the cycle would keep the workers running.
        try:
            if isinstance(self._ahead, Exception):
                raise self._ahead
            return self._ahead
        finally:
            self._ahead = None

    def stop(self, stop_workers: Callable[[], None] | None) -> None:
        transport = self._transport
        if transport is None or transport.is_inherited:
            return
        try:
            if stop_workers is not None:
                stop_workers()
        finally:
            self._transport = None
            transport.close()


def _started(mover: Mover, delivery: _Delivery) -> tuple[Transfer, _Delivery]:
    transfer, delivery.batch = mover.start(delivery.batch), None
    return transfer, delivery
