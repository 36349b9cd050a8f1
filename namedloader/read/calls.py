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
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any, NamedTuple

import torch

Method = Callable[[Any], Any]  # A dataset's __getitem__ or __getitems__.


class Result(NamedTuple):
    """How a call ended."""

    value: object
    error: BaseException | None
    seconds: float


_Queue = queue.SimpleQueue[tuple[Future[Result], Method, object] | None]


class Calls:
    """Makes calls in the order in which they were asked for, at most `count` at a time."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots = asyncio.Semaphore(count)
        self._queue: _Queue = queue.SimpleQueue()
        self._threads = 0
        weakref.finalize(self, self._queue.put, None)

    def start(self, method: Method, arguments: list[object]) -> list[Future[Result]]:
        if inspect.iscoroutinefunction(method):
            loop = _event_loop(os.getpid())
            calls = (_awaited(self._slots, method, argument) for argument in arguments)
            return [asyncio.run_coroutine_threadsafe(call, loop) for call in calls]
        futures = [Future[Result]() for _ in arguments]
        for future, argument in zip(futures, arguments, strict=True):
            self._queue.put((future, method, argument))
        for _ in range(min(len(arguments), self._count - self._threads)):
            _start_thread(functools.partial(_work, self._queue))
            self._threads += 1
        return futures


def _start_thread(work: Callable[[], object]) -> None:
    def run() -> None:
        if has_several:
            torch.set_num_threads(1)
        work()

    # Asking also keeps this thread from settling on the number that the new one sets.
    has_several = torch.get_num_threads() > 1
    threading.Thread(target=run, name="namedloader read", daemon=True).start()


def _work(calls: _Queue) -> None:
    while (call := calls.get()) is not None:
        if call[0].set_running_or_notify_cancel():
            call[0].set_result(_called(*call[1:]))
        del call  # An idle thread must not keep a sample, or the dataset.
    calls.put(None)  # For the next thread.


def _called(method: Method, argument: object) -> Result:
    began = perf_counter()
    try:
        value = method(argument)
    except BaseException as error:  # Even SystemExit, or the reader would wait for good.
        return Result(None, error, perf_counter() - began)
    if inspect.iscoroutine(value):  # As from a ConcatDataset of asynchronous datasets.
        call = _awaited(asyncio.Semaphore(), lambda coroutine: coroutine, value)
        return asyncio.run_coroutine_threadsafe(call, _event_loop(os.getpid())).result()
    return Result(value, None, perf_counter() - began)


async def _awaited(
    slots: asyncio.Semaphore, method: Callable[[Any], Awaitable[object]], argument: object
) -> Result:
    async with slots:
        began = perf_counter()
        try:
            return Result(await method(argument), None, perf_counter() - began)
        except BaseException as error:  # SystemExit would end the event loop.
            return Result(None, error, perf_counter() - began)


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
