"""Sources of shared memory: anonymous files on Linux, and named objects elsewhere.

A mapping keeps no file descriptor, and its pages are reserved when it is made, so a shortage is an
exception at that point and never a bus error later.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import secrets
import sys
import tempfile
import weakref
from typing import ClassVar, Protocol

from .._torch_private import posix_shared_memory
from ..limits import memory_limit

Window = ctypes.Array[ctypes.c_ubyte]

# Ids skip the blocks of a batch that failed, so a sweep must look this far past a gap.
_LONGEST_GAP = 256
_MAP_FIXED = 0x10  # On Linux, macOS and the BSDs.


@functools.cache
def _libc() -> ctypes.CDLL:
    # Python's own mmap holds a descriptor for each mapping.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return libc


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


class Mapping:
    """Shared memory in this process's address space, until the last reference to it goes."""

    live: ClassVar[weakref.WeakSet[Mapping]] = weakref.WeakSet()

    def __init__(self, memory: mmap.mmap, size: int) -> None:
        self._memory, self.size = memory, size
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._array = ctypes.c_ubyte * size
        Mapping.live.add(self)

    def window(self) -> Window:
        """A new buffer over the memory, which keeps it mapped."""
        window = self._array.from_address(self.address)
        window.mapping = self  # type: ignore[attr-defined]
        return window


def _mapped(descriptor: int, size: int, flags: int = 0) -> Mapping:
    # The file takes the place of memory that an mmap object owns, and unmaps without running any
    # Python. So an interrupt can neither leak it nor be swallowed by a finalizer.
    mapping = Mapping(mmap.mmap(-1, size, mmap.MAP_PRIVATE), size)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED | flags
    if _libc().mmap(mapping.address, size, protection, flags, descriptor, 0) != mapping.address:
        raise _last_error()
    return mapping


def _reserved(descriptor: int, size: int) -> Mapping:
    if size > memory_limit():  # The kernel would hand out pages until it had none left.
        raise OSError(errno.ENOMEM, f"this process may use {memory_limit():,} in all")
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    return _mapped(descriptor, size, getattr(mmap, "MAP_POPULATE", 0))


def _tagged(name: str, size: int, create: bool) -> Mapping:
    """On Windows, opening a tag that died with its worker makes new memory, full of zeros. So the
    creator sets a byte after the block, by which the two can be told apart."""
    memory = mmap.mmap(-1, size + 1, tagname=name)  # type: ignore[call-arg, unused-ignore]
    if create:
        memory[size] = 1
    elif not memory[size]:
        memory.close()
        raise OSError(errno.ENOENT, "the worker that made it has died")
    return Mapping(memory, size)


class Source(Protocol):
    """The memory of one worker, which creates blocks. The main process opens each one once."""

    def create(self, block: int, size: int) -> tuple[Mapping, int | None]:
        """The mapping, and a descriptor if one must be sent and then closed."""

    def open(self, block: int, size: int, descriptor: int | None) -> Mapping: ...

    def forget(self, block: int) -> None:
        """Make sure that the block ends with its mappings."""

    def sweep(self) -> None:
        """Forget the blocks that a worker, now gone, created and nobody opened."""


class AnonymousSource:
    """`memfd_create`, which a small /dev/shm does not limit and a kill does not leak."""

    def __init__(self, holds_batches: bool = True, label: bytes = b"nl-status") -> None:
        self._label = b"namedloader" if holds_batches else label  # As /proc shows it.

    def _new_file(self) -> int:
        # Some builds of Python lack os.memfd_create on systems that have it.
        descriptor: int = _libc().memfd_create(self._label, 1)  # MFD_CLOEXEC
        if descriptor < 0:
            raise _last_error()
        return descriptor

    def create(self, block: int, size: int) -> tuple[Mapping, int | None]:
        descriptor = self._new_file()
        try:
            return _reserved(descriptor, size), descriptor
        except BaseException:
            os.close(descriptor)
            raise

    def open(self, block: int, size: int, descriptor: int | None) -> Mapping:
        if descriptor is None:  # The kernel drops what the receiver has no room for.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return _mapped(descriptor, size)

    def forget(self, block: int) -> None:
        pass

    def sweep(self) -> None:
        pass


class NamedSource:
    """For macOS and Windows. A name lasts only until the main process has opened it."""

    def __init__(self, holds_batches: bool = True) -> None:
        # macOS allows 31 characters.
        self._prefix = f"/{'nl' if holds_batches else 'nb'}{os.getpid():x}-{secrets.token_hex(5)}"
        self._unopened = 0

    def _map(self, block: int, size: int, create: bool) -> Mapping:
        name = f"{self._prefix}-{block:x}"
        if sys.platform == "win32":
            return _tagged(name, size, create)
        else:
            flags = os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0)
            descriptor = posix_shared_memory().shm_open(name, flags, 0o600)
            try:
                return (_reserved if create else _mapped)(descriptor, size)
            finally:
                os.close(descriptor)

    def create(self, block: int, size: int) -> tuple[Mapping, int | None]:
        try:
            return self._map(block, size, create=True), None
        except BaseException:
            self.forget(block)
            raise

    def open(self, block: int, size: int, descriptor: int | None) -> Mapping:
        try:
            return self._map(block, size, create=False)
        finally:
            self.forget(block)
            self._unopened = block + 1

    def _unlink(self, block: int) -> bool:
        if sys.platform != "win32":
            with contextlib.suppress(FileNotFoundError):
                posix_shared_memory().shm_unlink(f"{self._prefix}-{block:x}")
                return True
        return False

    def forget(self, block: int) -> None:
        self._unlink(block)

    def sweep(self) -> None:
        block = last_found = self._unopened
        while block - last_found < _LONGEST_GAP:
            if self._unlink(block):
                last_found = block
            block += 1


@functools.cache
def _has_anonymous_files() -> bool:
    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        return False
    try:
        os.close(AnonymousSource()._new_file())
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES)
    return True


def nameless_file() -> int:
    """The descriptor of an empty file that ends with the last process that has it open."""
    if _has_anonymous_files():
        return AnonymousSource(False, b"nl-data")._new_file()
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def new_source(holds_batches: bool = True) -> Source:
    return (AnonymousSource if _has_anonymous_files() else NamedSource)(holds_batches)


def shortage(size: int, error: OSError) -> RuntimeError:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        fix = "Close some files, or raise the limit with `ulimit -n`."
    else:
        fix = "Lower batch_size, prefetch_factor or num_workers, or allow more shared memory."
    return RuntimeError(
        f"cannot get {size:,} bytes of shared memory for a batch: {error.strerror}. {fix}"
    )
