"""Finds the open files that a dataset reads from, whose position its readers would share."""

from __future__ import annotations

import io
import logging
import os
import stat
from collections.abc import Iterator

from .search import reachable

_WRAPPERS = ((io.TextIOWrapper, "buffer"), (io.BufferedReader, "raw"), (io.BufferedRandom, "raw"))
_STDOUT_AND_STDERR = (1, 2)


def held_files(dataset: object) -> Iterator[tuple[str, object, int]]:
    """Yield the path, the object and the descriptor of each regular file that is no log."""
    for path, value in reachable([("dataset", dataset)], _is_for_logging):
        if (descriptor := _descriptor_of(value)) is not None:
            yield path, value, descriptor


def require_no_unguarded_file(dataset: object, option: str) -> None:
    """Threads share a file object, so one thread's seek would move another's read."""
    for path, _, _ in held_files(dataset):
        found = reachable([("dataset", dataset)], _is_for_logging)
        if not any(_is_lock(type(value)) for _, value in found):
            raise ValueError(
                f"{path} is an open file, and the dataset holds no lock. Under {option}, one "
                "thread could read at another's position. Open the file in __getitem__, or guard "
                "each seek and read with a threading.Lock that the dataset holds."
            )
        return


def _is_lock(cls: type) -> bool:
    return any(word in cls.__name__.lower() for word in ("lock", "semaphore")) and (
        hasattr(cls, "acquire")
    )


def _is_for_logging(value: object) -> bool:
    return issubclass(type(value), (logging.Logger, logging.Handler))


def _descriptor_of(value: object) -> int | None:
    """The descriptor behind a file object that is read from. No method of a subclass is run."""
    try:
        for wrapper, inner in _WRAPPERS:
            if issubclass(type(value), wrapper):
                value = vars(wrapper)[inner].__get__(value)
        descriptor, mode = (
            int(vars(io.FileIO)["fileno"](value)),
            vars(io.FileIO)["mode"].__get__(value),
        )
        is_regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
    except (TypeError, ValueError, AttributeError, OSError):  # It is no file, or a closed one.
        return None
    is_log = "a" in mode or not ("r" in mode or "+" in mode) or descriptor in _STDOUT_AND_STDERR
    return descriptor if is_regular and not is_log else None
