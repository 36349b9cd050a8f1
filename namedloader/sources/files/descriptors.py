"""Reads parts of local files.

No read uses a file's position, so threads and forked workers can share a descriptor. A descriptor
is closed when the last reference to it goes, and so never under a thread that is reading.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable

_LARGEST_READ = 1 << 30  # One system call gives at most 2 GB.

if sys.platform == "win32":  # Windows has no pread, and no fork either.
    _FLAGS, _seeking = os.O_RDONLY | os.O_BINARY, threading.Lock()

    def _pread(descriptor: int, size: int, offset: int) -> bytes:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)
else:
    _FLAGS, _pread = os.O_RDONLY, os.pread


class OpenFile:
    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, _FLAGS)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit.
        if self._descriptor >= 0:
            close(self._descriptor)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes come only where the file ends."""
        if size <= _LARGEST_READ:
            return _pread(self._descriptor, size, offset)
        rest = self.read(offset + _LARGEST_READ, size - _LARGEST_READ)
        return self.read(offset, _LARGEST_READ) + rest
