"""Who runs the tasks: one small interface, and its inline and threaded forms."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
import traceback
from collections import deque
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from ..read.fetcher import Fetcher, seed_data_pipe
from ..read.reader import IDLE, PLACE, STARTING, TASK
from ..read.records import Delivery, Recipe, Start, Task
from ..resume.accessors import StandIn
from ..settings import process_group

# How long a worker may take over its last task when it is stopped.
STOP_SECONDS = 5.0


class Activity(NamedTuple):
    """What a worker is doing. `task` and `place` are those of its board."""

    label: str
    task: int
    place: int
    stack: str = ""


class Workers:
    """After an interruption of anything but `wait`, they are in doubt and must be closed."""

    def begin(self, starts: list[Start]) -> None:
        raise NotImplementedError

    def submit(self, worker: int, task: Task) -> None:
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        """Until there may be something to collect."""
        raise NotImplementedError

    def collect(self) -> list[Delivery]:
        raise NotImplementedError

    def activity(self, worker: int) -> Activity:
        raise NotImplementedError

    def processes(self) -> list[BaseProcess]:
        return []

    def wake(self) -> None:
        """End a `wait` in another thread, before closing."""

    def close(self) -> None:
        pass


class Inline(Workers):
    """Fetches only when it is asked to collect, since the dataset may use the global generators."""

    def __init__(self, recipe: Recipe, stand_in: StandIn) -> None:
        self._recipe, self._stand_in = recipe, stand_in
        self._fetcher = Fetcher(recipe, 0, [0, IDLE])
        self._tasks: deque[Task] = deque()

    def begin(self, starts: list[Start]) -> None:
        dataset = self._recipe.dataset
        seed_data_pipe(dataset, starts[0].pipe_seed)
        _shard_by_rank(dataset)
        with self._stand_in.in_use():
            self._fetcher.begin(starts[0])

    def submit(self, worker: int, task: Task) -> None:
        self._tasks.append(task)

    def wait(self, seconds: float) -> None:
        pass

    def collect(self) -> list[Delivery]:
        if self._stand_in and self._recipe.is_stream:
            with self._stand_in.in_use():
                return [self._fetcher.fetch(self._tasks.popleft())]
        return [self._fetcher.fetch(self._tasks.popleft())]


def _shard_by_rank(dataset: object) -> None:
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        rank, world_size = process_group()
        graph_settings.apply_sharding(dataset, world_size, rank)


class Tray:
    """Deliveries from other threads. Waiting takes none, so an interrupt there loses none."""

    def __init__(self) -> None:
        self._deliveries: deque[Delivery] = deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def put(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        self.ring()

    def ring(self) -> None:
        self._bell.put(None)

    def wait(self, seconds: float) -> None:
        if not self._deliveries:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=seconds)

    def take_all(self) -> list[Delivery]:
        while not self._bell.empty():
            self._bell.get()
        return [self._deliveries.popleft() for _ in range(len(self._deliveries))]


class Threads(Workers):
    def __init__(self, recipe: Recipe, count: int) -> None:
        _shard_by_rank(recipe.dataset)
        self._recipe, self._tray = recipe, Tray()
        self._is_closed = False
        self._boards = [[0, STARTING] for _ in range(count)]
        self._inboxes = [queue.SimpleQueue[Start | Task | None]() for _ in range(count)]
        self._threads = [
            threading.Thread(target=self._work, args=(i,), name=f"namedloader {i}", daemon=True)
            for i in range(count)
        ]
        self._is_begun = threading.Barrier(count)
        torch.get_num_threads()  # Or this thread would settle on the number that the others set.
        for thread in self._threads:
            thread.start()

    def _work(self, worker: int) -> None:
        recipe, board = self._recipe, self._boards[worker]
        torch.set_num_threads(1)
        fetcher, failure, run = Fetcher(recipe, worker, board), None, 0
        try:
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(worker)
        except BaseException as error:
            failure = error
        while (request := self._inboxes[worker].get()) is not None and not self._is_closed:
            try:
                if isinstance(request, Start):
                    run = request.run
                    try:
                        fetcher.begin(request)
                    finally:  # The first thread may be loading the dataset's state.
                        self._is_begun.wait()
                elif failure is None:
                    self._tray.put(fetcher.fetch(request))
                else:
                    raise failure
            except BaseException as error:  # Even SystemExit, or the loop would wait for good.
                if isinstance(request, Start):
                    failure = error
                else:
                    self._tray.put(Delivery(run, request.number, worker, "failure", error=error))
            board[PLACE] = IDLE

    def begin(self, starts: list[Start]) -> None:
        for inbox, start in zip(self._inboxes, starts, strict=True):
            inbox.put(start)

    def submit(self, worker: int, task: Task) -> None:
        self._inboxes[worker].put(task)

    def wait(self, seconds: float) -> None:
        self._tray.wait(seconds)

    def collect(self) -> list[Delivery]:
        return self._tray.take_all()

    def activity(self, worker: int) -> Activity:
        frame = sys._current_frames().get(self._threads[worker].ident or 0)
        stack = "" if frame is None else "".join(traceback.format_stack(frame))
        board = self._boards[worker]
        return Activity(f"worker {worker} (a thread)", board[TASK], board[PLACE], stack)

    def wake(self) -> None:
        self._tray.ring()

    def close(self) -> None:
        self._is_closed = True
        self._is_begun.abort()
        for inbox in self._inboxes:
            inbox.put(None)
        deadline = time.monotonic() + STOP_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
