"""Keeps several calls of a dataset going, in threads or on an event loop.

Nothing here waits for a call that has begun, not even the end of the program.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import queue
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ..device.targets import current_device, make_current
from .refills import Witness

Method = Callable[[Any], Any]  # A dataset's __getitem__ or __getitems__.


class Result(NamedTuple):
    """How a call ended."""

    value: object
    error: BaseException | None
    seconds: float


class Call:
    """One call, which one thread waits for. A Future would cost more than a quick read does."""

    __slots__ = (
        "_is_pending",
        "_is_watched",
        "argument",
        "is_cancelled",
        "method",
        "result",
        "task",
        "witness",
    )

    def __init__(self, method: Method, argument: object, is_watched: bool) -> None:
        self.method, self.argument, self._is_watched = method, argument, is_watched
        self.witness: Witness | None = None
        self.result: Result | None = None
        self.task: asyncio.Task[None] | None = None
        self.is_cancelled = False
        self._is_pending = threading.Lock()
        self._is_pending.acquire()

    def finish(self, result: Result) -> None:
        if self._is_watched and not isinstance(result.value, (int, float, str, bytes)):
            self.witness = Witness(result.value)
        self.result, self.task = result, None
        self._is_pending.release()

    def wait(self, seconds: float) -> Result | None:
        if self.result is None:
            self._is_pending.acquire(timeout=seconds)
        return self.result

    def cancel(self) -> None:
        self.is_cancelled = True
        if (task := self.task) is not None:
            task.get_loop().call_soon_threadsafe(task.cancel)

    def run(self) -> None:
        began = perf_counter()
        try:
            value = self.method(self.argument)
        except BaseException as error:  # Even SystemExit, or the reader would wait for good.
            self.finish(Result(None, error, perf_counter() - began))
            return
        if inspect.iscoroutine(value):  # As from a ConcatDataset of asynchronous datasets.
            rest = self._awaited(lambda _: value)
            asyncio.run_coroutine_threadsafe(rest, _event_loop(os.getpid())).result()
        else:
            self.finish(Result(value, None, perf_counter() - began))

    async def run_on_loop(self, slots: asyncio.Semaphore) -> None:
        async with slots:
            if not self.is_cancelled:
                await self._awaited(self.method)

    async def _awaited(self, method: Method) -> None:
        began = perf_counter()
        try:
            value = await method(self.argument)
        except BaseException as error:  # SystemExit would end the event loop.
            self.finish(Result(None, error, perf_counter() - began))
        else:
            self.finish(Result(value, None, perf_counter() - began))


class Calls:
    """Makes calls in the order in which they were asked for, at most `count` at a time."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._slots = asyncio.Semaphore(count)
        self._queue = queue.SimpleQueue[Call | None]()
        self._threads = 0
        weakref.finalize(self, self._queue.put, None)

    def start(self, method: Method, arguments: list[object], watched: int = 0) -> list[Call]:
        """:param watched: how many of the first results get a witness as soon as they are made."""
        calls = [Call(method, argument, at < watched) for at, argument in enumerate(arguments)]
        if inspect.iscoroutinefunction(method):
            loop = _event_loop(os.getpid())  # It may be older than the choice of the device.
            loop.call_soon_threadsafe(_begin_tasks, calls, self._slots, current_device())
            return calls
        for call in calls:
            self._queue.put(call)
        for _ in range(min(len(calls), self.count - self._threads)):
            _start_thread(functools.partial(_work, self._queue))
            self._threads += 1
        return calls


def _start_thread(work: Callable[[], object]) -> None:
    def run() -> None:
        if has_several:
            torch.set_num_threads(1)
        make_current(device)
        work()

    # Asking also keeps this thread from settling on the number that the new one sets.
    has_several, device = torch.get_num_threads() > 1, current_device()
    threading.Thread(target=run, name="namedloader read", daemon=True).start()


def _work(calls: queue.SimpleQueue[Call | None]) -> None:
    while (call := calls.get()) is not None:
        if not call.is_cancelled:
            call.run()
        del call  # An idle thread must not keep a sample, or the dataset.
    calls.put(None)  # For the next thread.


def _begin_tasks(calls: list[Call], slots: asyncio.Semaphore, device: torch.device | None) -> None:
    make_current(device)
    for call in calls:
        call.task = asyncio.create_task(call.run_on_loop(slots))


_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for the life of each process, since a client that a dataset keeps is bound to it."""
    if pid not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            _start_thread(loop.run_forever)
        else:  # Another thread was first.
            loop.close()
    return _loops[pid]
