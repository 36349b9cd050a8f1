"""The bytes of samples by index, which any process may add to.

The file holds a header, an entry for each index, and then the samples. What was never written reads
as zeros and takes no memory. A sample is written before its entry and never changes, so readers
need no lock, and a writer that is killed leaves nothing that they can find. Writers hold a lock on
the file, which the system releases when a process dies.
"""

from __future__ import annotations

import errno
import os
import struct
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from .encoding import Encoded
from .shared_file import SharedFile

T = TypeVar("T")

_HEADER = struct.Struct("<QQ")  # The bytes of all samples, and their count.
# A sample's offset and size, twice over, so that an entry which is read half written shows it.
_ENTRY = struct.Struct("<4Q")
_SHORTAGES = (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT)

# A lock on a file belongs to the whole process, so its threads must take turns as well.
_thread_lock = threading.Lock()


def _renew_thread_lock() -> None:
    global _thread_lock
    _thread_lock = threading.Lock()


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_renew_thread_lock)


class SampleStore:
    """Holds up to `limit` bytes for the indices below `length`."""

    def __init__(self, length: int, limit: int) -> None:
        self._file, self._limit = SharedFile(), limit
        self._samples_at = (length + 1) * _ENTRY.size

    def get(self, index: int) -> Encoded | None:
        place = self._place(index)
        return None if place is None else self._file.read(*place)

    def put(self, index: int, data: Encoded) -> None:
        """Does nothing if there is no room, or if the index has its sample."""
        self._exclusively(lambda: self._append(index, data))

    def usage(self) -> tuple[int, int]:
        """The bytes of all samples, and their count."""
        return _HEADER.unpack(self._padded(0, _HEADER.size))

    def _padded(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.descriptor, size, offset).ljust(size, b"\0")

    def _place(self, index: int) -> tuple[int, ...] | None:
        entry = _ENTRY.unpack(self._padded((index + 1) * _ENTRY.size, _ENTRY.size))
        return entry[:2] if entry[1] and entry[:2] == entry[2:] else None

    def _append(self, index: int, data: Encoded) -> None:
        (used, count), size = self.usage(), len(data)
        has_room = used + size + (count + 1) * _ENTRY.size <= self._limit
        if has_room and self._place(index) is None:
            offset = self._samples_at + used
            self._file.write(offset, data)
            self._file.write(0, _HEADER.pack(used + size, count + 1))
            self._file.write((index + 1) * _ENTRY.size, _ENTRY.pack(offset, size, offset, size))

    def _exclusively(self, change: Callable[[], T]) -> T | None:
        """None if memory ran out. A context manager could be interrupted before it unlocks."""
        with _thread_lock:
            try:
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_EX)
                return change()
            except OSError as error:
                if error.errno not in _SHORTAGES:
                    raise
                return None
            finally:
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN)
