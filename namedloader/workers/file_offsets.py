"""Gives a forked worker its own position in the files that it inherits.

A fork shares each open file's offset, so one worker's seek would move another's read. Only files
that are open read-only are separated: writers to a log rely on sharing the offset.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ..foreign.open_files import held_files

if sys.platform != "win32":  # Windows cannot fork, and has no such module.
    import fcntl

# Opening an entry here opens its file anew, even one that was deleted or renamed.
_DESCRIPTORS = "/proc/self/fd"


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


def separate_file_offsets(dataset: object) -> list[object]:
    """Call in a forked worker before any of the user's code, so that no worker moves a shared
    offset. Return the dataset's file objects that still share one."""
    separated = set()
    for file, offset in _read_only_files():
        with contextlib.suppress(OSError):  # `require_no_shared_file` covers it.
            _reopen(file.descriptor, _recorded.offsets.get(file, offset))
            separated.add(file.descriptor)
    _recorded.offsets = {}
    return [file for _, file, descriptor in held_files(dataset) if descriptor not in separated]


def require_no_shared_file(dataset: object, shared: list[object]) -> None:
    """Call after `worker_init_fn`, which may have opened the files again."""
    for path, file, _ in held_files(dataset) if shared else ():
        if any(file is each for each in shared):
            raise ValueError(
                f"{path} is a file that was opened before the workers were forked. They share its "
                "position, so they could read each other's bytes. Open it in the worker, on first "
                "use or in worker_init_fn. On Linux, opening it read-only is enough."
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
