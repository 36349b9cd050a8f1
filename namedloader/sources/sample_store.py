"""The bytes of samples by index, which any process may add to.

The file holds a header, a note, an entry for each index, and then the samples. What was never
written reads as zeros and takes no room. A sample is written before its entry and never changes, so
readers need no lock, and a writer that is killed leaves nothing that they can find. Writers hold a
lock on the file while they reserve room, and the system releases that lock when a process dies.

A file on a disk may also lose some writes in a power cut, so there each sample has a checksum.
"""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from .encoding import Encoded
from .shared_file import SharedFile

T = TypeVar("T")

# Raise this when the file's layout or the encoding of samples changes. It is part of a file's name.
VERSION = 1

_HEADER = struct.Struct("<32s3Q8x")
# A sample's offset, size and checksum, and a checksum of those, for an entry that is half written.
_ENTRY = struct.Struct("<3QQ")
_ENTRIES_AT, _BLOCK_BYTES = 8192, 4096
_SHORTAGES = (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT, errno.EDEADLK)
# A cache leaves so much of its disk free, or a twentieth of a small disk, for checkpoints and logs.
_FREE_BYTES = 4 << 30

# A lock on a file belongs to the whole process, so its threads must take turns as well.
_thread_lock = threading.Lock()


def _renew_thread_lock() -> None:
    global _thread_lock
    _thread_lock = threading.Lock()


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_renew_thread_lock)


class Header(NamedTuple):
    key: bytes  # Says whose samples these are, if other processes may look for the file.
    used: int  # The bytes of all samples.
    samples: int
    limit: int  # In memory, this is the sum of the limits of the ranks that share the file.


class SampleStore:
    """Holds samples for the indices below `length`.

    :param disk_limit: the most bytes to keep, if the file is on a disk. A file in memory has its
        limit in its header.
    """

    def __init__(self, file: SharedFile, length: int, disk_limit: int | None = None) -> None:
        self.file, self._disk_limit = file, disk_limit
        self._samples_at = _ENTRIES_AT + length * _ENTRY.size

    def get(self, index: int) -> Encoded | None:
        entry = self._padded(_ENTRIES_AT + index * _ENTRY.size, _ENTRY.size)
        offset, size, checksum, own_checksum = _ENTRY.unpack(entry)
        if not size or own_checksum != zlib.crc32(entry[:24]):
            return None
        try:
            data = self.file.read(offset, size)
        except EOFError:
            return None
        return data if self._checksum(data) == checksum else None

    def put(self, index: int, data: Encoded) -> None:
        """Keep the sample, unless there is no room for it."""
        try:
            offset = self.exclusively(lambda: self._reserved(len(data)))
            if offset is not None:
                self.file.write(offset, data)
                place = struct.pack("<3Q", offset, len(data), self._checksum(data))
                entry = place + struct.pack("<Q", zlib.crc32(place))
                self.exclusively(lambda: self._enter(index, entry))
        except OSError as error:
            if error.errno not in _SHORTAGES:
                raise

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Let one process at a time work out the note, so that the others need only read it."""
        try:
            with contextlib.suppress(OSError):  # The system may mistake threads for a deadlock.
                fcntl.lockf(self.file.descriptor, fcntl.LOCK_EX, 1, 1)
            yield
        finally:
            fcntl.lockf(self.file.descriptor, fcntl.LOCK_UN, 1, 1)

    def read_note(self) -> bytes | None:
        note = self.exclusively(lambda: self._padded(_HEADER.size, _ENTRIES_AT - _HEADER.size))
        return note if note[0] else None

    def write_note(self, pickled: bytes) -> None:
        self.exclusively(lambda: self.file.write(_HEADER.size, pickled))

    def header(self) -> Header:
        return Header._make(_HEADER.unpack(self._padded(0, _HEADER.size)))

    def update(self, change: Callable[[Header], Header]) -> None:
        self.exclusively(lambda: self._write_header(change(self.header())))

    def exclusively(self, change: Callable[[], T]) -> T:
        """A context manager could be interrupted before it unlocks, so this takes a function."""
        with _thread_lock:
            try:
                fcntl.lockf(self.file.descriptor, fcntl.LOCK_EX, 1)
                return change()
            finally:
                fcntl.lockf(self.file.descriptor, fcntl.LOCK_UN, 1)

    def _checksum(self, data: Encoded) -> int:
        if self._disk_limit is None:
            return 0
        # A CRC of the sum of each block is several times as quick as a CRC of all the bytes.
        whole = len(data) - len(data) % _BLOCK_BYTES
        sums = np.frombuffer(data, "<u8", whole // 8).reshape(-1, _BLOCK_BYTES // 8).sum(axis=1)
        return zlib.crc32(memoryview(data)[whole:], zlib.crc32(sums.data))

    def _padded(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.descriptor, size, offset).ljust(size, b"\0")

    def _write_header(self, header: Header) -> None:
        self.file.write(0, _HEADER.pack(*header))

    def has_room(self, size: int) -> bool:
        header = self.header()
        needed = header.used + size + (header.samples + 1) * _ENTRY.size
        if self._disk_limit is None:
            return needed <= header.limit
        disk = os.fstatvfs(self.file.descriptor)
        spare = min(_FREE_BYTES, disk.f_blocks * disk.f_frsize // 20)
        is_full = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < spare + size
        return needed <= self._disk_limit and not is_full

    def _reserved(self, size: int) -> int | None:
        if not self.has_room(size):
            return None
        header = self.header()
        self._write_header(header._replace(used=header.used + size))
        return self._samples_at + header.used

    def _enter(self, index: int, entry: bytes) -> None:
        at, header = _ENTRIES_AT + index * _ENTRY.size, self.header()
        is_new = not any(self._padded(at, _ENTRY.size))
        self.file.write(at, entry)
        self._write_header(header._replace(samples=header.samples + is_new))
