"""Gives a forked worker its own position in the files that it inherits.

A fork shares each open file's offset, so one worker's seek would move another's read. Only files
that are open read-only are separated: writers to a log rely on sharing the offset.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import stat
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ..foreign.search import reachable

if sys.platform != "win32":  # Windows cannot fork, and has no such module.
    import fcntl

# Opening an entry here opens its file anew, even one that was deleted or renamed.
_DESCRIPTORS = "/proc/self/fd"
_WRAPPERS = ((io.TextIOWrapper, "buffer"), (io.BufferedReader, "raw"), (io.BufferedRandom, "raw"))
_STDOUT_AND_STDERR = (1, 2)


class _OpenFile(NamedTuple):
    """A descriptor of a regular file, with what tells that file from any other."""

    descriptor: int
    device: int
    inode: int


class _Recorded(threading.local):
    """Offsets from just before a fork. The child inherits those of the thread that forked."""

    def __init__(self) -> None:
        self.offsets: dict[_OpenFile, int] = {}


_recorded = _Recorded()


def record_file_offsets() -> None:
    """Call just before forking a worker. The main process may read on before the worker runs, and
    the buffers that the worker inherits are right only for the offsets at the fork."""
    _recorded.offsets = dict(_read_only_files())


def separate_file_offsets(dataset: object) -> str | None:
    """Call in a forked worker before any of the user's code, so that no worker moves a shared
    offset. Return a warning if `dataset` holds a readable file that still shares one."""
    separated = set()
    for file, offset in _read_only_files():
        with contextlib.suppress(OSError):  # The warning below covers it.
            _reopen(file.descriptor, _recorded.offsets.get(file, offset))
            separated.add(file.descriptor)
    _recorded.offsets = {}
    shared: dict[int, str] = {}
    for path, value in reachable([("dataset", dataset)], _is_for_logging):
        descriptor = _descriptor_of(value)
        if descriptor is not None and descriptor not in separated and _is_read_from(descriptor):
            shared.setdefault(descriptor, path)
    if not shared:
        return None
    return (
        f"{', '.join(shared.values())}: a file that was opened before the workers were forked "
        "shares its position among them, so they may read each other's bytes. Open it in the "
        "worker, on first use or in worker_init_fn. On Linux, opening it read-only is enough."
    )


def _read_only_files() -> Iterator[tuple[_OpenFile, int]]:
    """Each regular file that this process has open read-only, with its offset."""
    try:
        descriptors = [int(name) for name in os.listdir(_DESCRIPTORS)]
    except OSError:  # This system has no /proc.
        return
    for descriptor in descriptors:
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or _flags(descriptor) & os.O_ACCMODE != os.O_RDONLY:
                continue
            offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        except OSError as error:  # It has been closed since the listing, or it has no offset.
            if error.errno is None:  # A signal handler raised this.
                raise
            continue
        yield _OpenFile(descriptor, status.st_dev, status.st_ino), offset


def _flags(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def _reopen(descriptor: int, offset: int) -> None:
    # The entry is a link, which O_NOFOLLOW would refuse.
    fresh = os.open(f"{_DESCRIPTORS}/{descriptor}", _flags(descriptor) & ~os.O_NOFOLLOW)
    try:
        os.lseek(fresh, offset, os.SEEK_SET)
        os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(fresh)


def _is_for_logging(value: object) -> bool:
    return issubclass(type(value), (logging.Logger, logging.Handler))


def _descriptor_of(value: object) -> int | None:
    """The descriptor behind one of Python's file objects. No method of a subclass is run."""
    try:
        for wrapper, inner in _WRAPPERS:
            if issubclass(type(value), wrapper):
                value = vars(wrapper)[inner].__get__(value)
        return int(vars(io.FileIO)["fileno"](value))
    except (TypeError, ValueError, AttributeError):  # It is no file, or a closed or detached one.
        return None


def _is_read_from(descriptor: int) -> bool:
    """Whether it is a regular file that can be read, and does not look like a log."""
    try:
        flags, mode = _flags(descriptor), os.fstat(descriptor).st_mode
    except OSError:  # It was closed behind its file object's back.
        return False
    is_log = flags & os.O_ACCMODE == os.O_WRONLY or flags & os.O_APPEND
    return stat.S_ISREG(mode) and not is_log and descriptor not in _STDOUT_AND_STDERR
