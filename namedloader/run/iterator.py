"""The iterator, which hands batches to the loop.

An interrupt may strike anywhere in `next()`. Every step before the hand-over can be done again,
and the hand-over itself makes no call.
"""

from __future__ import annotations

from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any, NoReturn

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
from ..order.traps import warn_of_traps
from ..read.records import Delivery
from ..resume.position import Position, SourcePosition
from ..settings import Settings
from .diagnosis import stuck
from .epoch import opened_epoch
from .history import History, Progress
from .lockstep import Leaving, agreement
from .placement import Placement
from .review import Review
from .stats import Stats, add_delivery
from .supervisor import Supervisor
from .tuning import Times, Tuner
from .window import Slot, Window

# Without a timeout, a wait of this length gets a warning.
_STALL_SECONDS = 60.0


class LoaderIterator(HookedIterator[DataLoader[Any]]):
    """Asks the window for the batch that is due, and records the position as it hands it over."""

    def __init__(self, loader: DataLoader[Any], settings: Settings, history: History) -> None:
        self._settings, self._history, self._tuner = settings, history, history.tuner
        self._supervisor = Supervisor(settings, history.saved_rng)
        has_device = settings.target is not None or settings.pins_for is not None
        self._placement = Placement(settings, self._supervisor) if has_device else None
        self._is_closed = True
        try:
            self.start_epoch(loader)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        sampler, first_task = self._settings.sampler, self._settings.first_task
        return self._order.length(lambda: len(sampler) - first_task)  # type: ignore[arg-type]

    def __reduce__(self) -> str:
        raise NotImplementedError("an iterator cannot be pickled. Save loader.state_dict().")

    def start_epoch(self, loader: DataLoader[Any]) -> None:
        settings, history, supervisor = self._settings, self._history, self._supervisor
        self._began, self._reported_length = perf_counter(), length_reported(loader)
        if self._tuner is not None:
            self._times = Times()
            self._adopt_choice(self._tuner)
        is_warm = supervisor.finish_epoch() and history.resumption() is None
        self._is_closed = True  # Until the epoch has begun.
        if settings.update_ranks():
            is_warm = False
        order, position, unopened, is_resumed, last_epoch = opened_epoch(settings, history, is_warm)
        self._order, self._window = order, Window(order, settings, position)
        stats = Stats(workers=settings.num_workers, is_tuned=self._tuner is not None)
        stats.concurrent_reads = settings.recipe.concurrent_reads
        self._review = Review(settings, history, stats, position.skipped)
        is_warm = is_warm and not is_resumed
        supervisor.begin(self._window, position, "resume" if is_resumed else "epoch", is_warm)
        supervisor.fill()
        readers = list(position.readers)
        for report in supervisor.reports(settings.timeout or _STALL_SECONDS):
            readers[report.worker] = readers[report.worker].updated(report.changes or {})
            self._review.show_warnings(report)
        self._position = position._replace(readers=tuple(readers))
        self._progress = Progress(unopened._replace(readers=tuple(readers)), stats)
        self._progress.drawn = self._window.drawn
        self._may_be_spent = position.phase == "during" and history.requested_epoch is None
        self._lockstep, self._first_step = agreement(order, settings, history)
        last = history.current()
        self._epoch_before = None if last is None or is_resumed else last.position
        history.add(
            self._progress, self._window, last_epoch, order.sampler_epochs(self._window.drawn)
        )
        self._is_closed = False
        stats.wait_seconds = stats.total_seconds = perf_counter() - self._began

    def for_loop(self) -> Iterator[Any]:
        return self if self._lockstep is None else Leaving(self, self._lockstep)

    def close(self) -> None:
        self._is_closed = True
        self._supervisor.close()

    def processes(self) -> list[BaseProcess]:
        return self._supervisor.processes()

    @never_traced
    def __next__(self) -> Any:
        asked, had_subclasses = perf_counter(), subclasses_enabled()
        window, progress = self._window, self._progress
        while True:
            progress.is_interrupted = True
            try:
                slot, delivery, position = self._labelled() if is_profiling() else self._prepared()
            except BaseException as error:
                progress.is_interrupted = not isinstance(error, Exception)
                # Python 3.14 can be interrupted after a guard's __enter__, before its block.
                if had_subclasses:
                    enable_subclasses()
                raise
            now = perf_counter()
            # The hand-over.
            self._position, progress.drawn, progress.used_at = position, window.drawn, now
            del window.open[slot.task.number]
            progress.is_interrupted = False
            stats = progress.stats
            stats.wait_seconds += now - asked
            stats.total_seconds, asked = now - self._began, now
            if delivery.outcome == "batch":
                stats.batches += 1
                progress.previous, progress.position = progress.position, position
                progress.fillers = delivery.is_filler, progress.fillers[0]
                return delivery.batch
            if delivery.error is not None:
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
        window, supervisor = self._window, self._supervisor
        if self._tuner is not None:
            self._tune(self._tuner)
        elif supervisor.needs_restart():
            self._restart()
        slot = window.due() or self._awaited()
        if self._first_step is not None:
            self._first_step()
            self._first_step = None
        slot = slot or self._filler_or_end()
        delivery, position = slot.delivery, self._position
        assert delivery is not None
        is_lost = delivery.outcome in ("end", "death") and not window.goes_on_after(slot, delivery)
        if window.size:
            supervisor.fill(extra=1)
        if delivery.warnings or delivery.fingerprints or delivery.skipped or delivery.error:
            self._review.judge(slot.task, delivery, position)
        if delivery.outcome == "batch":
            if self._lockstep and self._lockstep.verdict(position.batches, delivery) == "end":
                self._finish()
            if self._placement is not None:
                self._placement.place(slot, delivery, window)
            if self._reported_length is not None and not delivery.is_filler:
                self._review.check_length(self._reported_length, position.batches + 1)
        elif is_lost:
            supervisor.request_restart()
        add_delivery(self._progress.stats, delivery)
        after = window.position_after(position, slot, delivery)
        if position.phase == "before":
            warn_of_traps(self._settings, after, self._epoch_before, self._history.warn_once)
        return slot, delivery, after

    def _tune(self, tuner: Tuner) -> None:
        settings, window, position = self._settings, self._window, self._position
        stats, before = self._progress.stats, self._times
        if stats.total_seconds - before.step - before.wait >= tuner.pause:
            self._times = Times.of(stats)
            if tuner.count == settings.num_workers:
                tuner.observe(before, self._times, settings, position.lanes)
        if not window.is_exhausted:  # Otherwise the change can wait for the next epoch.
            self._adopt_choice(tuner)
        if self._supervisor.needs_restart():
            stats.workers = settings.num_workers
            self._position = position._replace(readers=(SourcePosition(),) * settings.copies)
            window.reassign()
            self._restart()
        if not settings.num_workers:
            tuner.before_reading()

    def _adopt_choice(self, tuner: Tuner) -> None:
        if tuner.count != self._settings.num_workers:
            self._supervisor.request_restart()
            self._settings.choose_workers(tuner.count)

    def _filler_or_end(self) -> Slot:
        lockstep = self._lockstep
        if lockstep is None or lockstep.verdict(self._position.batches, None) == "end":
            self._finish()
        return self._window.open_filler(lockstep.filler())

    def _restart(self) -> None:
        position = self._position
        if position.phase == "during":
            seeds = position.seeds._replace(base_seed=self._order.seed_for_new_workers(position))
            self._position = position._replace(seeds=seeds)
        self._supervisor.begin(self._window, self._position, "restart", is_warm=False)

    def _awaited(self) -> Slot | None:
        """None once the order has no more tasks."""
        window, supervisor, settings = self._window, self._supervisor, self._settings
        if self._placement is not None:
            self._placement.before_reading()
        if not window.size:  # There is nothing to wait for.
            return supervisor.made_now()
        patience = settings.timeout or _STALL_SECONDS
        deadline = perf_counter() + patience
        while True:
            supervisor.fill()
            if not window.open:
                return None
            has_news = supervisor.collect(deadline - perf_counter())
            if (slot := window.due()) is not None:
                return slot
            supervisor.stretch()
            # As in stock, the timeout is for any worker's answer.
            if has_news and settings.timeout:
                deadline = perf_counter() + patience
            elif perf_counter() >= deadline:
                self._report_stall()
                deadline = perf_counter() + patience

    def _finish(self) -> NoReturn:
        progress, drawn = self._progress, self._window.drawn
        self._position = self._position._replace(phase="after", order=drawn, ahead=())
        progress.position, progress.drawn, progress.used_at = self._position, drawn, perf_counter()
        if not (self._settings.is_persistent and self._settings.num_workers):
            self.close()
        if self._may_be_spent and not progress.stats.batches:
            self._review.warn_of_empty_rest(self._position.seeds.epoch)
        raise StopIteration

    def _report_stall(self) -> None:
        slots, timeout = self._window.open, self._settings.timeout
        slot = next(slot for slot in slots.values() if slot.delivery is None)
        activity = self._supervisor.activity(slot.worker)
        text = stuck(activity, slots.get(activity.task, slot).task, self._settings.recipe)
        if timeout:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {text}")
        opening = f"the DataLoader has had no batch for {_STALL_SECONDS:g} seconds, and no timeout="
        self._history.warn_once("stall", f"{opening} is set. {text}")
