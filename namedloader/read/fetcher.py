"""Task to samples to batch. The same code runs inline, in a thread and in a process."""

from __future__ import annotations

import contextlib
import functools
from contextlib import AbstractContextManager
from time import perf_counter

import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings

from ..collate.collator import collate_for_loader
from ..collate.context import Allocator, CollateContext, Destination, position_of_failed_check
from ..errors import add_note, is_interruption
from ..resume.accessors import GLOBALS, Dials, derived, seed_globals, seeded
from ..resume.cursor import Bookmark, Cursor, is_stateful, load_own_state, own_state
from .duplicates import GeneratorWatch, StreamWatch
from .reader import COLLATING, PLACE, TASK, Board, MapReader, Read, StreamReader, shown
from .records import Delivery, Recipe, Start, Task


class Fetcher:
    """With an allocator, it has a worker process to itself."""

    def __init__(
        self, recipe: Recipe, worker: int, board: Board, allocate: Allocator | None = None
    ) -> None:
        self._recipe, self._worker, self._board = recipe, worker, board
        self._has_process = allocate is not None
        self._warned: set[str] = set()
        self._warnings: dict[str, str] = {}
        destination = Destination.OUR_WORKER if self._has_process else Destination.OUR_LOADER
        # Not a method of ours: the cycle would keep the dataset until the next collection.
        self.warn = functools.partial(_warn, self._warned, self._warnings)
        self._context = CollateContext(destination, self.warn, allocate)
        self._is_stateful = not recipe.is_stream and is_stateful(recipe.dataset)
        self._watch: StreamWatch | GeneratorWatch | None = None
        info = get_worker_info() if self._has_process else None
        if info is not None and info.num_workers > 1:
            self._watch = StreamWatch() if recipe.is_stream else GeneratorWatch(recipe.dataset)

    def begin(self, start: Start) -> None:
        recipe, self._run = self._recipe, start.run
        self._warned.clear()
        if not recipe.is_stream:
            self._reader = MapReader(recipe, self._board)
            if start.restores:
                load_own_state(start.bookmark.state, "source", recipe.dataset)
            return
        dials = Dials(GLOBALS if start.seed is None else {})
        dials.add_those_of(recipe.dataset, lambda _: False)
        self._around = functools.partial(_stream_seeding, start.seed, self._has_process)
        self._cursor: Cursor[Read] = Cursor(
            recipe.dataset,
            StreamReader(recipe, self._board).cut,
            dials,
            start.bookmark,
            around=self._around,
            is_private=self._has_process,
        )
        if start.restores:
            self._cursor.restore(is_sampler=False)
        if start.bookmark.chance is None and start.seed is None:
            self._cursor.open()

    def fetch(self, task: Task) -> Delivery:
        """An exception of the dataset's or of collation is part of the delivery."""
        self._board[TASK] = task.number
        delivery = Delivery(self._run, task.number, self._worker)
        if self._recipe.is_stream:
            before = self._cursor.bookmark
            with self._around(before.taken):
                self._make(task, delivery)
            delivery.state = self._cursor.bookmark.news_since(before)
        elif task.seed is None:
            self._make(task, delivery)
        else:
            with _seeding(task.seed, self._has_process):
                self._make(task, delivery)
        if self._is_stateful:
            delivery.state = Bookmark(state=own_state(source=self._recipe.dataset))
        self.add_warnings(delivery)
        return delivery

    def add_warnings(self, delivery: Delivery) -> None:
        if self._warnings:
            delivery.warnings = (delivery.warnings or {}) | self._warnings
            self._warnings.clear()

    def _make(self, task: Task, delivery: Delivery) -> None:
        began = perf_counter()
        read = self._read(task)
        read_at = perf_counter()
        if self._watch is not None:
            delivery.fingerprints = self._watch.after(read.samples if read else (), read is None)
            self._watch = None if self._watch.is_done else self._watch
        if read is None:
            delivery.outcome = "end"
            return
        self._board[PLACE] = COLLATING
        if read.error is None:
            self._collate(task, read, delivery)
        if read.error is not None:
            delivery.fail(read.error)
            if isinstance(read.error, StopIteration):
                self.warn("StopIteration", _early_end(read.error))
        delivery.slowest, delivery.skipped = read.slowest, read.skipped
        delivery.read_seconds, delivery.collate_seconds = read_at - began, perf_counter() - read_at

    def _read(self, task: Task) -> Read | None:
        try:
            if self._recipe.is_stream:
                return self._cursor.take()
            return self._reader.read(task.indices, self._context)
        except StopIteration:
            return None
        except Exception as error:
            if is_interruption(error) and not self._has_process:
                raise
            return Read((), (), error=error)

    def _collate(self, task: Task, read: Read, delivery: Delivery) -> None:
        recipe, context = self._recipe, self._context
        while not (read.skipped and not read.indices):
            samples = read.samples if recipe.is_batched else read.samples[0]
            try:
                if recipe.collator is None:
                    delivery.batch = recipe.collate_fn(samples)
                else:
                    context.indices = read.indices if self._names_samples(read) else None
                    delivery.batch = collate_for_loader(recipe.collator, samples, context)
                return
            except Exception as error:
                position = position_of_failed_check(error)
                if position is not None and recipe.may_skip and recipe.collator is not None:
                    read.skip(position, error)
                    continue
                if not recipe.is_stream and vars(error).get("index") is None:
                    add_note(error, f"The sampler had asked for {shown(task.indices)}.")
                read.error = error
                return
        delivery.outcome = "nothing"

    def _names_samples(self, read: Read) -> bool:
        """Whether its indices are the dataset's. __getitems__ may return another number."""
        samples, indices = read.samples, read.indices
        is_sized = hasattr(samples, "__len__") and hasattr(indices, "__len__")
        return is_sized and not self._recipe.is_stream and len(samples) == len(indices)


def seed_data_pipe(dataset: object, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def _warn(warned: set[str], waiting: dict[str, str], key: str, text: str) -> None:
    """Warnings are shown in the main process, where the user's filters are."""
    if key not in warned:
        warned.add(key)
        waiting[key] = text


def _seeding(seed: int, has_process: bool) -> AbstractContextManager[object]:
    if not has_process:
        return seeded(seed)
    seed_globals(seed)
    return contextlib.nullcontext()


def _stream_seeding(
    seed: int | None, has_process: bool, number: int
) -> AbstractContextManager[object]:
    return (
        contextlib.nullcontext() if seed is None else _seeding(derived(seed, number), has_process)
    )


def _early_end(error: StopIteration) -> str:
    return (
        "a StopIteration from __getitem__ or collate_fn ends the epoch early. "
        f"{' '.join(getattr(error, '__notes__', []))} Raise another exception there, or give "
        "next() a default."
    )
