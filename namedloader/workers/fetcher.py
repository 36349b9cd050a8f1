"""Task to samples to batch. The same code runs inline, in a thread and in a process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from time import perf_counter

import numpy as np
import torch
from torch.utils.data import IterDataPipe, graph_settings

from ..batching.reader import Inspector
from ..collate.collator import collate_for_loader, misfits, specs_of
from ..collate.context import Allocator, CollateContext, Destination
from ..collate.index import FILLER, index_array, lists_samples, with_index
from ..collate.orders import Orders
from ..collate.transformed import transformed
from ..errors import add_note
from ..foreign.transforms import TransformSeeder
from ..rng.generators import SavedGlobalRng
from ..sources.host import UNSEEDED, Coming, Host
from ..sources.samples import Read
from ..sources.status import COLLATING, PLACE, TASK, WorkerStatus, shown
from ..state.position import Start, Task
from .delivery import Delivery, Findings
from .duplicates import StreamWatch
from .interface import Recipe


class Fetcher:
    """Answers a worker's tasks. With an allocator, it has a worker process to itself."""

    def __init__(
        self,
        recipe: Recipe,
        worker: int,
        status: WorkerStatus,
        allocate: Allocator | None = None,
        saved_rng: SavedGlobalRng | None = None,
        coming: Coming = tuple,
    ) -> None:
        source, batching = recipe.source, recipe.batching
        self._source, self._batching = source, batching
        self._worker, self._status = worker, status
        is_private = allocate is not None
        self._warned: set[str] = set()
        self._warnings: dict[str, str] = {}
        # Not a method of ours: the cycle would keep the dataset until the next collection.
        self.warn = functools.partial(_warn, self._warned, self._warnings)
        destination = Destination.OUR_WORKER if is_private else Destination.OUR_LOADER
        self._orders = Orders()
        # A transform may keep a batch to mix it with the next, and shared memory is reused.
        allocate = allocate if batching.batch_transform is None else None
        self._context = CollateContext(destination, allocate, orders=self._orders)
        saved_rng = SavedGlobalRng() if saved_rng is None else saved_rng
        self._transforms = seeder_of(recipe)
        host = Host(
            status,
            self._context,
            is_private,
            batching.must_repeat,
            saved_rng,
            coming,
            self._transforms,
            warn=self.warn,
        )
        self._reader, self._timer = batching.reader(source, batching, host), host.timer
        self._watch = StreamWatch() if recipe.compares_streams else None

    def begin(self, start: Start) -> Delivery:
        """Return the report, which the caller must pass on if the start wants one."""
        self._run, self._reported = start.run, start.position
        self._warned.clear()
        self._transforms.forget()
        self._is_first_task = True
        self._reader.restore(start)
        self._timer.reset()
        report = Delivery(start.run, -1, self._worker, "report")
        return self._completed(report) if start.wants_report else report

    def fetch(self, task: Task) -> Delivery:
        """An exception of the dataset's or of collation is part of the delivery."""
        self._status[TASK] = task.number
        delivery = Delivery(self._run, task.number, self._worker)
        if (randomness := self._reader.randomness(task)) is UNSEEDED and self._watch is None:
            self._make(task, delivery)
            return self._completed(delivery)
        with randomness:
            read, stream = self._make(task, delivery), None
            if self._watch is not None:
                stream = self._watch.after(read.samples if read else (), not read)
                self._watch = None if self._watch.is_done else self._watch
            if not (self._is_first_task and self._has_new_generators()):
                return self._completed(delivery, stream)
        return self.fetch(task)

    def _has_new_generators(self) -> bool:
        """A dataset may make its generator as it is first read. That batch is then made again."""
        self._is_first_task = False
        return not self._source.has_position and self._transforms.finds_more()

    def close(self) -> None:
        self._reader.close()

    def _completed(self, delivery: Delivery, stream: int | None = None) -> Delivery:
        position = self._reader.snapshot()
        delivery.lane = self._reader.lane_report()
        if position is not None:
            delivery.changes, self._reported = position.changes_since(self._reported), position
        if self._warnings:
            self.add_warnings(delivery)
        if self._orders.news or stream is not None:
            delivery.findings, self._orders.news = Findings(self._orders.news, stream), []
        return delivery

    def add_warnings(self, delivery: Delivery) -> None:
        if self._warnings:
            delivery.warnings = (delivery.warnings or {}) | self._warnings
            self._warnings.clear()

    def _make(self, task: Task, delivery: Delivery) -> Read | None:
        began, timer = perf_counter(), self._timer
        try:
            read = Read((), ()) if task.is_void else self._reader.read(task)
        except Exception as error:
            read = Read((), (), error=error)
        read_at = perf_counter()
        if read is None:
            delivery.outcome = "end"
            return None
        self._status[PLACE] = COLLATING
        if isinstance(self._batching.collate_fn, Inspector):
            delivery.batch, read.skipped, read.error = self._batching.collate_fn(read), None, None
        elif read.error is None:
            self._collate(task, read, delivery)
        delivery.is_filler = task.is_filler or delivery.outcome == "nothing"
        if read.error is None and not delivery.is_filler:
            delivery.counts = self._reader.source_counts(read)
        if delivery.outcome == "nothing" and self._batching.fills:
            self._fill(task, delivery)
        if read.error is not None:
            delivery.fail(read.error)
        delivery.slowest, delivery.skipped = timer.slowest, None if task.is_filler else read.skipped
        delivery.read_seconds = timer.call_seconds or read_at - began
        timer.slowest, timer.call_seconds = None, 0.0
        delivery.collate_seconds = perf_counter() - read_at
        return read

    def _collate(self, task: Task, read: Read, delivery: Delivery) -> None:
        batching, context = self._batching, self._context
        while not ((read.skipped or task.is_void) and not read.indices):
            samples = read.samples if batching.is_batched else read.samples[0]
            indices = self._reader.dataset_indices(read)
            missing = self._missing(read) if batching.drop_last else 0
            if missing:  # The batch's own samples serve as filler.
                samples, indices = (
                    _extended(samples, missing),
                    None if indices is None else _extended(indices, missing),
                )
            failed = context.failed_checks = {} if batching.max_skipped else None
            try:
                if batching.collator is None:
                    context.indices, context.extents = indices, None
                    delivery.batch = batching.collate_fn(samples)
                else:
                    context.indices = indices
                    delivery.batch = collate_for_loader(batching.collator, samples, context)
                self._reader.check_batch(read, delivery.batch)
                if batching.index_key is not None and not failed:
                    delivery.batch = self._indexed(
                        delivery.batch, batching.index_key, task, read, missing
                    )
                if (transform := batching.batch_transform) is not None and not failed:
                    delivery.batch = transformed(delivery.batch, transform, batching.kept_key)
            except Exception as error:
                is_plain = batching.is_batched and not batching.packing and type(samples) is list
                if failed == {} and is_plain and batching.collator is not None:
                    failed = misfits(batching.collator, read.samples, read.indices)
                if not failed:  # Otherwise a sample that is about to be left out may be to blame.
                    keys = self._source.keys_of(task)
                    if keys is not None and vars(error).get("index") is None:
                        add_note(error, f"The sampler had asked for {shown(keys)}.")
                    read.error = error
            context.indices = None  # They may refer to the source, which refers to the context.
            if not failed:
                return
            delivery.batch = None
            read.skip({at: error for at, error in failed.items() if at < len(read.indices)})
        delivery.outcome = "nothing"

    def _missing(self, read: Read) -> int:
        """Return how many rows of filler keep a batch full, as `drop_last=True` promises."""
        batching = self._batching
        if not batching.batch_size or batching.packing or type(read.samples) is not list:
            return 0
        return (
            batching.batch_size - len(read.samples) if len(read.samples) == len(read.indices) else 0
        )

    def _indexed(self, batch: object, key: str, task: Task, read: Read, missing: int) -> object:
        batching = self._batching
        if task.is_filler:
            shape = (len(read.indices),) if batching.is_batched else ()
            array = np.full(shape, FILLER, np.int64)
        else:
            array = index_array(read.indices, self._source.dataset)
            array = array if batching.is_batched else array.reshape(array.shape[1:])
        array = np.append(array, [FILLER] * missing) if missing else array
        is_as_list = batching.collator is not None and specs_of(batching.collator).as_list is True
        is_listed = batching.is_batched and (
            is_as_list or lists_samples(batch, _extended(read.samples, missing))
        )
        return with_index(batch, key, array, self._context, is_listed)

    def _fill(self, task: Task, delivery: Delivery) -> None:
        """Make filler in the place of a batch that has lost every sample."""
        for substitute in self._reader.substitutes(task._replace(is_filler=True, is_void=False)):
            read = self._reader.read(substitute)
            if read is not None and read.error is None:
                self._collate(substitute, read, delivery)
                if read.indices and read.error is None:
                    delivery.outcome = "batch"
                    return


def _extended(items: Sequence[object], count: int) -> Sequence[object]:
    return [*items, *itertools.islice(itertools.cycle(items), count)] if count else items


def seeder_of(recipe: Recipe) -> TransformSeeder:
    return TransformSeeder(recipe.source.dataset_to_seed, recipe.batching.functions)


def seed_data_pipe(dataset: object, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def _warn(warned: set[str], waiting: dict[str, str], key: str, text: str) -> None:
    """Warnings are shown in the main process, where the user's filters are."""
    if key not in warned:
        warned.add(key)
        waiting[key] = text
