"""Work that needs samples of a dataset whose `__getitem__` may or may not be asynchronous.

Such work is a generator. It yields a position, and is sent that sample or is thrown its exception.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")
Work = Generator[int, object, T]


def tried(position: int) -> Work[object]:
    """A bad sample is for the read that asks for it to report."""
    try:
        return (yield position)
    except Exception:
        return None


def done(work: Work[T], dataset: Any) -> T | Awaitable[T]:
    """Give the work the samples that it asks for. Return its result, or a coroutine for it."""
    step: Callable[[Any], int] = work.send
    answer: Any = None
    while True:
        try:
            position = step(answer)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            step, answer = work.send, dataset[position]
        except StopIteration:
            work.close()
            raise
        except BaseException as error:
            step, answer = work.throw, error
        if inspect.iscoroutine(answer):
            return _done_later(work, dataset, answer)


async def _done_later(work: Work[T], dataset: Any, making: Awaitable[object]) -> T:
    step: Callable[[Any], int]
    answer: Any
    while True:
        try:
            step, answer = work.send, await making
        except BaseException as error:
            step, answer = work.throw, error
        try:
            making = dataset[step(answer)]
        except StopIteration as end:
            result: T = end.value
            return result
