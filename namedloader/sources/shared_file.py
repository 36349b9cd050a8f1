"""Memory that a dataset shares with its copies in worker processes.

Unless it is opened by a path, it is a file with no name, so it ends with the last process that
holds it, however that ends. It is read and written by system calls and never mapped, so a shortage
is an OSError and not a bus error.
"""

from __future__ import annotations

import io
import os
import sys
from typing import Any

import numpy as np

from .._torch_private import descriptor_for_child
from ..limits import LARGE_BYTES
from ..transport.memory import nameless_file


class _Descriptor(io.FileIO):
    """Closes when it is dropped. It runs no Python then, which could swallow an interrupt."""

    __del__ = io.FileIO.close


class SharedFile:
    """Bytes at offsets. Forked processes inherit it, and spawned ones get it as it is pickled."""

    # The loader refuses open files among a dataset's attributes, but this one uses no position.
    __slots__ = ("_owner", "address", "descriptor")

    def __init__(self, handle: Any = None, address: str | None = None) -> None:
        """:param address: the path by which any other process can open the file. With no handle,
        that file is opened in the place of a new one."""
        if sys.platform == "win32":
            raise NotImplementedError("Cached and SharedList need Linux or macOS.")
        if handle is not None:
            self.descriptor: int = handle.detach()
        else:
            self.descriptor = nameless_file() if address is None else os.open(address, os.O_RDWR)
        self.address = address or f"/proc/{os.getpid()}/fd/{self.descriptor}"
        self._owner = _Descriptor(self.descriptor, "r+")
        os.set_inheritable(self.descriptor, False)

    def __reduce__(self) -> tuple[type[SharedFile], tuple[object, ...]]:
        """Only a process that is being started can be given the file. Any other copy is empty."""
        handle = descriptor_for_child(self.descriptor)
        return SharedFile, () if handle is None else (handle, self.address)

    def read(self, offset: int, size: int) -> bytes | memoryview:
        """A copy of bytes that have been written. A large one is writable."""
        if size < LARGE_BYTES:
            return os.pread(self.descriptor, size, offset)
        whole = rest = np.empty(size, np.uint8).data  # A bytearray would be zeroed first.
        while rest:  # One call moves 2 GiB at most.
            count = os.preadv(self.descriptor, [rest[: 1 << 30]], offset + size - len(rest))
            if not count:
                raise EOFError("shared memory ends before the sample does.")
            rest = rest[count:]
        return whole

    def write(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[
                os.pwrite(self.descriptor, rest[: 1 << 30], offset + len(data) - len(rest)) :
            ]
