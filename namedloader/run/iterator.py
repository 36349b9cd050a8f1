"""Deliveries to the user: the iterator, which drives the schedule and the workers.

An interrupt may strike anywhere in `next()`. Every step before the hand-over can be done again,
and the hand-over itself makes no call. Only talking to the workers cannot be repeated. If that is
cut short they are in doubt, and fresh ones make the open tasks again, in fresh shared memory.
"""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._torch_private import (
    HookedIterator,
    enable_subclasses,
    is_profiling,
    length_reported,
    never_traced,
    profiler_label,
    subclasses_enabled,
)
from ..device.transfer import Mover
from ..errors import add_note, is_interruption
from ..read.duplicates import Comparison
from ..read.reader import shown
from ..read.records import Delivery
from ..resume.position import Position, Progress, Run
from ..settings import Settings
from ..workers.pin_thread import Pinned, pin
from ..workers.pool import STOP_SECONDS, Inline, Threads, Workers
from ..workers.processes import Processes
from .diagnosis import Death, stuck
from .stats import Stats, add_delivery
from .window import Schedule, Slot

# Without a timeout, a wait of this length gets a warning.
_STALL_SECONDS = 60.0


class Batches(HookedIterator[DataLoader[Any]]):
    _schedule: Schedule

    def __init__(self, loader: DataLoader[Any], settings: Settings, run: Run) -> None:
        self._settings, self._run = settings, run
        self._mover = None if settings.target is None else Mover(settings.target)
        self._crew: Workers | None = None
        self._stop_crew: Callable[[], object] = tuple
        self._is_in_doubt = self._is_closed = False
        self._pid = os.getpid()
        self.start_epoch(loader)

    def __iter__(self) -> Batches:
        return self

    def __len__(self) -> int:
        return len(self._settings.sampler)  # type: ignore[arg-type]

    def __reduce__(self) -> str:
        raise NotImplementedError("an iterator cannot be pickled. Save loader.state_dict().")

    # ---- workers ----

    def start_epoch(self, loader: DataLoader[Any]) -> None:
        self._began, run = perf_counter(), self._run
        is_usable = self._crew is not None and not (self._is_in_doubt or self._pid != os.getpid())
        if is_usable and self._settings.window:
            self._finish_open_tasks()
        is_warm = is_usable and run.resumption is None and not self._schedule.has_lost_a_worker()
        self._schedule = Schedule(self._settings, run, is_warm)
        stats = Stats(workers=self._settings.num_workers)
        self._progress = run.progress = Progress(self._schedule.first_position, stats)
        run.resumption = None
        self._reported_length = length_reported(loader)
        self._comparison = Comparison()
        self._is_closed = False
        self._begin(keeps_workers=is_warm)
        self._fill(self._settings.window)
        stats.wait_seconds = stats.total_seconds = perf_counter() - self._began

    def _finish_open_tasks(self) -> None:
        """Those of an epoch that was left early, so that their memory can serve the next one."""
        schedule, deadline = self._schedule, perf_counter() + STOP_SECONDS
        while any(slot.delivery is None for slot in schedule.open.values()):
            if schedule.has_lost_a_worker() or perf_counter() > deadline:
                break
            self._collect(max(deadline - perf_counter(), 0))
        self._is_closed = True  # Until the next epoch has begun.
        schedule.open.clear()

    def _begin(self, keeps_workers: bool) -> None:
        self._is_in_doubt = True
        if self._crew is None or not keeps_workers:
            self._stop_crew()
            self._crew, self._pid = self._new_workers(), os.getpid()
            self._stop_crew = weakref.finalize(self, _stop, self._crew, self._pid)
        self._crew.begin(self._schedule.starts())
        for slot in self._schedule.open.values():
            self._crew.submit(slot.worker, slot.task)
        self._is_in_doubt = False

    def _new_workers(self) -> Workers:
        settings = self._settings
        if not settings.num_workers:
            return Inline(settings.recipe, self._run.stand_in)
        workers: Workers
        if settings.uses_processes:
            _, base_seed, pipe_seed = self._schedule.position.opening
            workers = Processes(settings, base_seed or 0, pipe_seed)
        else:
            workers = Threads(settings.recipe, settings.num_workers)
        return workers if settings.pins_for is None else Pinned(workers, settings.pins_for)

    def close(self) -> None:
        self._is_closed, self._crew = True, None
        self._stop_crew()

    def processes(self) -> list[BaseProcess]:
        return [] if self._crew is None else self._crew.processes()

    def _fill(self, count: int) -> None:
        """Have this many tasks open, if there are as many."""
        while len(self._schedule.open) < count and self._submit_next():
            pass

    def _submit_next(self) -> bool:
        assert self._crew is not None
        opened = self._schedule.open
        count = len(opened)
        try:
            self._is_in_doubt = True
            slot = self._schedule.draw()
        except Exception:
            self._is_in_doubt = len(opened) > count  # The sampler's error leaves workers sound.
            raise
        if slot is not None:
            self._crew.submit(slot.worker, slot.task)
        self._is_in_doubt = False
        return slot is not None

    def _collect(self, seconds: float) -> bool:
        assert self._crew is not None
        self._crew.wait(seconds)
        self._is_in_doubt = True
        deliveries = self._crew.collect()
        for delivery in deliveries:
            self._schedule.accept(delivery)
        self._is_in_doubt = False
        return bool(deliveries)

    # ---- the way of a batch ----

    @never_traced
    def __next__(self) -> Any:
        asked, had_subclasses = perf_counter(), subclasses_enabled()
        schedule, progress = self._schedule, self._progress
        while True:
            try:
                slot, delivery, position = self._labelled() if is_profiling() else self._prepared()
            except BaseException:
                # Python 3.14 can be interrupted after a guard's __enter__, before its block.
                if had_subclasses:
                    enable_subclasses()
                raise
            now = perf_counter()
            # The hand-over.
            schedule.position = position
            del schedule.open[slot.task.number]
            stats = progress.stats
            stats.wait_seconds += now - asked
            stats.total_seconds, asked = now - self._began, now
            if delivery.outcome == "batch":
                stats.batches += 1
                progress.previous, progress.position = progress.position, position
                return delivery.batch
            if delivery.error is not None:
                self._is_in_doubt = delivery.outcome == "death" and slot.task.indices is not None
                try:
                    raise delivery.error
                finally:  # A cycle through this frame would keep the workers running.
                    del slot, delivery

    def _labelled(self) -> tuple[Slot, Delivery, Position]:
        with torch.profiler.record_function(profiler_label(self._settings.num_workers > 0)):
            return self._prepared()

    def _prepared(self) -> tuple[Slot, Delivery, Position]:
        """The next delivery, ready to be handed over, and the position after it."""
        if self._is_closed:
            raise StopIteration
        schedule, window = self._schedule, self._settings.window
        if self._is_in_doubt or (window and self._pid != os.getpid()):
            self._is_in_doubt = True
            schedule.forget_workers()
            self._begin(keeps_workers=False)
        slot = schedule.due() or self._awaited()
        delivery = slot.delivery
        assert delivery is not None
        if window:
            self._fill(window + 1)
        if delivery.warnings or delivery.fingerprints or delivery.skipped or delivery.error:
            self._judge(slot, delivery)
        if delivery.outcome == "batch":
            if self._mover is not None or self._settings.pins_for is not None:
                self._place(slot, delivery)
            if self._reported_length is not None:
                self._check_length(self._reported_length)
        add_delivery(self._progress.stats, delivery)
        return slot, delivery, schedule.position_after(slot, delivery)

    def _awaited(self) -> Slot:
        schedule, settings = self._schedule, self._settings
        if self._mover is not None and not settings.window:
            self._mover.synchronize()  # The dataset may refill a buffer that it pinned itself.
        patience = settings.timeout or _STALL_SECONDS
        deadline = perf_counter() + patience
        while True:
            self._fill(settings.window or 1)
            if not schedule.open:
                self._progress.position = schedule.position = schedule.final_position()
                if not (settings.is_persistent and settings.window):
                    self.close()
                raise StopIteration
            has_news = self._collect(max(deadline - perf_counter(), 0))
            if (slot := schedule.due()) is not None:
                return slot
            while schedule.is_short_of_work() and self._submit_next():
                pass
            # As in stock, the timeout is for any worker's answer.
            if has_news and settings.timeout:
                deadline = perf_counter() + patience
            elif perf_counter() >= deadline:
                self._report_stall()
                deadline = perf_counter() + patience

    def _report_stall(self) -> None:
        assert self._crew is not None
        slots, timeout = self._schedule.open.values(), self._settings.timeout
        slot = next(slot for slot in slots if slot.delivery is None)
        activity = self._crew.activity(slot.worker)
        task = self._schedule.open.get(activity.task, slot).task
        text = stuck(activity, task, self._settings.recipe)
        if timeout:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {text}")
        opening = f"the DataLoader has had no batch for {_STALL_SECONDS:g} seconds, and no timeout="
        self._run.warn_once("stall", f"{opening} is set. {text}")

    def _judge(self, slot: Slot, delivery: Delivery) -> None:
        """Show what the worker noticed, and decide whether that ends in an error."""
        repeats = self._comparison.warnings(slot.worker, delivery.fingerprints or {})
        for key, text in ((delivery.warnings or {}) | repeats).items():
            self._run.warn_once(key, text)
        if isinstance(delivery.error, Death):
            delivery.error = delivery.error.explained(slot.task, self._settings.recipe)
        stats, limit = self._progress.stats, self._settings.options.max_skipped
        first = self._schedule.position.skipped + 1
        for count, skipped in enumerate(delivery.skipped or (), first):
            index, error = skipped
            if count > limit:
                add_note(error, f"This is one bad sample more than max_skipped={limit} allows.")
                delivery.fail(error)
                return
            if not any(skipped is known for known in stats.skipped[-(count - first + 1) :]):
                stats.skipped.append(skipped)
                reason = f"{type(error).__name__}: {_first_words(error)}"
                text = f"sample {shown(index)} is skipped ({count} of at most {limit}). {reason}"
                warnings.warn(text, stacklevel=4)
        if delivery.outcome == "nothing" and self._settings.ranks.world_size > 1:
            error = RuntimeError(
                "every sample of a batch was skipped. Leaving the batch out would put this rank "
                "out of step with the others. Remove or mend the samples "
                f"{shown([index for index, _ in delivery.skipped or ()])}."
            )
            delivery.fail(error)

    def _place(self, slot: Slot, delivery: Delivery) -> None:
        """Pin the batch, unless the pin thread has, and bring it to the device."""
        mover, pins_for = self._mover, self._settings.pins_for
        if pins_for is not None and not self._settings.window:
            with torch.accelerator.device_index(pins_for.index):
                pin(delivery)
        if mover is None or delivery.error is not None:
            return
        try:
            slot.transfer = slot.transfer or mover.start(delivery.batch)
            delivery.batch = mover.finish(slot.transfer)
        except Exception as error:
            if is_interruption(error):
                raise
            delivery.fail(error)
        if mover.stream is not None and self._settings.window:
            self._look_ahead(mover, slot)

    def _look_ahead(self, mover: Mover, present: Slot) -> None:
        """Start the copy of the next batch if that is here. Waiting would hold this one back."""
        self._collect(0)
        slot = self._schedule.due(after=present)
        others = [other for other in self._schedule.open.values() if other is not present]
        if slot and slot.delivery and not any(other.transfer for other in others):
            try:
                slot.transfer = mover.start(slot.delivery.batch)
            except Exception as error:  # It is raised in its turn, if it happens again.
                if is_interruption(error):
                    raise

    def _check_length(self, reported: int) -> None:
        count = self._schedule.position.batches + 1
        if count > reported:
            text = (
                f"Length of IterableDataset {self._settings.recipe.dataset} was reported to be "
                f"{reported}, but {count} samples have been fetched. Correct its __len__; with "
                "workers, check that each reads only its own share."
            )
            warnings.warn(text, stacklevel=4)


def _stop(workers: Workers, owner: int) -> None:
    if os.getpid() == owner:  # In a forked child they are still the parent's.
        workers.close()


def _first_words(error: BaseException) -> str:
    """Its own message, without the traceback that one from a worker shows."""
    is_simple = len(error.args) == 1 and isinstance(error.args[0], str)
    return str.__str__(error.args[0]) if is_simple else str(error)
