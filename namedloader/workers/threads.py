"""Workers that are threads."""

from __future__ import annotations

import functools
import queue
import sys
import threading
import time
import traceback

import torch

from ..device.targets import current_device, make_current
from ..sources.host import Abandoned
from ..sources.status import IDLE, PLACE, STARTING, TASK
from ..state.position import Start, Task
from .delivery import Delivery
from .fetcher import Fetcher
from .inbox import Inbox
from .interface import STOP_SECONDS, Activity, Mailbox, Recipe, Workers, shard_by_rank


class Threads(Workers):
    """Threads that share the loop's dataset, each with a queue of its own."""

    def __init__(self, recipe: Recipe, count: int) -> None:
        shard_by_rank(recipe.source)
        self._recipe, self._mailbox = recipe, Mailbox()
        self._is_closed = False
        self._statuses = [[0, STARTING] for _ in range(count)]
        self._inboxes = [queue.SimpleQueue[Start | Task | None]() for _ in range(count)]
        device = current_device()
        self._threads = [
            threading.Thread(
                target=self._work, args=(i, device), name=f"namedloader {i}", daemon=True
            )
            for i in range(count)
        ]
        self._is_begun = threading.Barrier(count)
        torch.get_num_threads()  # Or this thread would settle on the number that the others set.
        for thread in self._threads:
            thread.start()

    def _work(self, worker: int, device: torch.device | None) -> None:
        recipe, status = self._recipe, self._statuses[worker]
        torch.set_num_threads(1)
        make_current(device)
        inbox = Inbox(functools.partial(self._take, worker))
        fetcher, failure, run = Fetcher(recipe, worker, status, coming=inbox.coming), None, 0
        try:
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(worker)
        except BaseException as error:
            failure = error
        while (request := inbox.next()) is not None and not self._is_closed:
            assert not isinstance(request, Delivery)
            try:
                if isinstance(request, Start):
                    run = request.run
                    try:
                        fetcher.begin(request)
                    finally:  # The first thread may be loading the dataset's state.
                        self._is_begun.wait()
                elif failure is None:
                    self._mailbox.put(fetcher.fetch(request))
                else:
                    raise failure
            except BaseException as error:  # Even SystemExit, or the loop would wait for good.
                if isinstance(request, Start):
                    failure = error
                else:
                    self._mailbox.put(Delivery(run, request.number, worker, "failure", error=error))
            status[PLACE] = IDLE
        fetcher.close()

    def _take(self, worker: int, waits: bool) -> Start | Task | None:
        inbox = self._inboxes[worker]
        if self._is_closed:
            if waits:
                return None
            raise Abandoned
        return inbox.get() if waits or not inbox.empty() else None

    def begin(self, starts: list[Start]) -> None:
        for inbox, start in zip(self._inboxes, starts, strict=True):
            inbox.put(start)

    def submit(self, worker: int, task: Task) -> None:
        self._inboxes[worker].put(task)

    def wait(self, seconds: float) -> None:
        self._mailbox.wait(seconds)

    def collect(self) -> list[Delivery]:
        return self._mailbox.take_all()

    def activity(self, worker: int) -> Activity:
        frame = sys._current_frames().get(self._threads[worker].ident or 0)
        stack = "" if frame is None else "".join(traceback.format_stack(frame))
        status = self._statuses[worker]
        return Activity(f"worker {worker} (a thread)", status[TASK], status[PLACE], stack)

    def wake(self) -> None:
        self._mailbox.wake()

    def close(self) -> None:
        self._is_closed = True
        self._is_begun.abort()
        for inbox in self._inboxes:
            inbox.put(None)
        deadline = time.monotonic() + STOP_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
