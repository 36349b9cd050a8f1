"""The life of a worker process."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import os
import signal
import socket
from time import perf_counter
from typing import NamedTuple, cast

from torch.utils.data import IterDataPipe, MapDataPipe

from .._torch_private import become_worker, forget_asking, shard_data_pipe
from ..errors import add_note
from ..sources.status import IDLE, PLACE, SENDING, STARTING, WorkerStatus, shown
from ..state.lane_position import Joining
from ..state.position import Start, Task
from ..transport.arguments import Arguments, unpickled
from ..transport.failures import note_unsendable_field, without_unsendable_attributes
from ..transport.memory import Source
from ..transport.worker_end import HungUp, WorkerEnd
from .delivery import Delivery
from .fetcher import Fetcher, seed_data_pipe, seeder_of
from .file_offsets import require_no_shared_file, separate_file_offsets
from .inbox import Inbox, Request
from .interface import Recipe
from .memory_watch import MemoryWatch
from .thread_limits import limit_library_threads

# Asks a worker for its stack. By default it is ignored, so it cannot kill one that is starting.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)


class Identity(NamedTuple):
    """Which worker this is, and its seeds."""

    number: int
    workers: int
    base_seed: int
    pipe_seed: int | None


def work(
    identity: Identity,
    connection: socket.socket,
    source: Source,
    stacks: socket.socket,
    given: Arguments[Recipe] | None,
) -> None:
    # Ctrl-C reaches every process of the group, but what it means is for the main one to say.
    signal.signal(signal.SIGINT, lambda *_: None)
    gc.freeze()  # Or each full collection would walk, and so copy, all that a fork has inherited.
    gc.enable()  # The main process has paused the collector for the fork.
    if STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, stacks.fileno())
        os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(HungUp), contextlib.closing(WorkerEnd(connection, source)) as end:
        _Loop(identity, end, end.receive_status(), given).run()


class _Loop:
    """Answers requests until the main process hangs up."""

    def __init__(
        self,
        identity: Identity,
        end: WorkerEnd,
        status: WorkerStatus,
        given: Arguments[Recipe] | None,
    ) -> None:
        self._identity, self._end, self._status = identity, end, status
        self._inbox = Inbox(self._take)
        self._recipe: Recipe | None = None
        self._fetcher: Fetcher | None = None
        self._failure: Exception | None = None  # Of the start. It answers every task.
        self._run, self._epochs = 0, 0
        self._has_reported = False
        self._memory = MemoryWatch()
        pickled = end.receive_bytes() if given is None else bytearray()
        try:
            self._recipe = self._unpickled(pickled) if given is None else given.value
            dataset = self._recipe.source.dataset
            shared = [] if given is None else separate_file_offsets(dataset)
            self._fetcher = self._set_up(self._recipe)
            if identity.workers > 1:
                require_no_shared_file(dataset, shared)
        except Exception as error:
            self._fetcher, self._failure = None, error

    def _unpickled(self, pickled: bytearray) -> Recipe:
        try:
            return cast("Recipe", unpickled(pickled))
        except Exception as error:
            add_note(error, f"Raised while unpickling the dataset: {error}")
            raise

    def _set_up(self, recipe: Recipe) -> Fetcher:
        number, workers, base_seed, pipe_seed = self._identity
        become_worker(number, workers, base_seed, recipe.source.dataset)
        limit_library_threads()
        seed_data_pipe(recipe.source.dataset, pipe_seed)
        if isinstance(recipe.source.dataset, (IterDataPipe, MapDataPipe)):
            rank, world_size = recipe.source.pipe_ranks
            shard_data_pipe(world_size, rank, number)
        if (
            recipe.source.is_indexed
        ):  # Or each worker, in each epoch, would repeat the same numbers.
            seeder_of(recipe).seed_for_good(base_seed + number)
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(number)
        forget_asking()
        return Fetcher(
            recipe, number, self._status, self._end.pool.allocate, coming=self._inbox.coming
        )

    def _take(self, waits: bool) -> Request | None:
        request = self._end.receive(waits)
        return Task._make(request) if type(request) is tuple else cast("Request | None", request)

    def run(self) -> None:
        while True:
            self._status[PLACE] = IDLE
            request = self._inbox.next()
            if isinstance(request, Start):
                self._begin(request)
            elif isinstance(request, Delivery):  # In the place of a task that could not be sent.
                request.run = self._run
                self._send(request, None)
            elif request is not None:
                keys = self._recipe and self._recipe.source.keys_of(request)
                self._send(self._fetched(request), keys)

    def _begin(self, start: Start) -> None:
        self._status[PLACE] = STARTING
        self._run, self._has_reported = start.run, False
        report = Delivery(start.run, -1, self._identity.number, "report")
        if self._recipe is not None and self._fetcher is not None:
            self._failure = None
            try:
                if self._epochs:
                    seed_data_pipe(self._recipe.source.dataset, start.pipe_seed)
                self._epochs += 1
                report = self._fetcher.begin(start)
            except Exception as error:
                self._failure = error
        if start.wants_report:
            self._send(report, None)

    def _fetched(self, task: Task) -> Delivery:
        if self._fetcher is not None and self._failure is None:
            # Before the batch is made, since its samples are no growth.
            grown_bytes = self._memory.grown_bytes()
            delivery = self._fetcher.fetch(task)
            delivery.grown_bytes = grown_bytes
            return delivery
        delivery = Delivery(self._run, task.number, self._identity.number)
        # A stream has no end to its tasks.
        if self._has_reported and (task.indices is None or type(task.indices) is Joining):
            delivery.outcome = "end"
        elif self._failure is not None:
            delivery.fail(self._failure)
        self._has_reported = True
        return delivery

    def _send(self, delivery: Delivery, indices: object) -> None:
        self._status[PLACE] = SENDING
        header = functools.partial(_header, delivery, perf_counter())
        if delivery.outcome != "batch":
            self._end.pool.roll_back()
        try:
            try:
                self._end.send(delivery.batch, header)
            except Exception:
                assert self._fetcher is not None
                cleaned = without_unsendable_attributes(delivery.batch, self._fetcher.warn)
                if cleaned is delivery.batch:
                    raise
                delivery.batch = cleaned
                self._fetcher.add_warnings(delivery)
                self._end.send(cleaned, header)
        except Exception as error:
            note_unsendable_field(error, delivery.batch)
            if indices is not None:
                add_note(error, f"The sampler had asked for {shown(indices)}.")
            delivery.fail(error)
            self._end.send(None, header)


def _header(delivery: Delivery, began: float) -> object:
    delivery.send_seconds = perf_counter() - began
    return delivery.header()
