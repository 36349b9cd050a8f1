"""An entry of the cache: some bytes, and a row for each record that says where the record lies.

An entry is a header, the bytes, and then the rows. It is written under another name and renamed
when it is whole, so a kill or a full disk leaves nothing that a reader accepts. It never changes
afterwards.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import platformdirs

from ..files.descriptors import OpenFile

# Raise this when an entry's layout changes, or when a format would give other records.
VERSION = 1

# The offset, the size and the CRC-32 of some bytes, in the entry or in the user's file.
Span = tuple[int, int, int]

_MAGIC = b"NLSTORE\0"
# The magic, the version, the number of rows, their offset, and a checksum of the user's file.
_HEADER = struct.Struct("<8sQQQQ")
_ROW = struct.Struct("<QQIQ")  # A span, and the record's line if it has one.
_BUFFER_BYTES = 1 << 20


def entry_folder(cache: str | os.PathLike[str] | None) -> str:
    """Make the folder for the entries. They hold pickles, so the default folder is private."""
    root = platformdirs.user_cache_dir("namedloader") if cache is None else os.fspath(cache)
    if "://" in root:
        raise ValueError(f"cache= takes a local or mounted folder, not the URL {root}.")
    # The underscore keeps the entries out of a listing, if the cache lies among the data.
    folder = os.path.join(os.path.abspath(os.path.expanduser(root)), "_entries")
    try:
        os.makedirs(folder, exist_ok=True)
        if cache is None:
            os.chmod(root, 0o700)
    except OSError as error:
        raise unwritable(root, error) from error
    return folder


def unwritable(folder: str, error: OSError) -> OSError:
    return OSError(
        error.errno, f"cannot write in {folder} ({error.strerror}). Pass another folder as cache=."
    )


class Summary(NamedTuple):
    records: int
    checksum: int  # Of the two ends of the user's file.


class Entry(OpenFile):
    """A whole entry, open for reading. Raises `FileNotFoundError` if there is none."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        header = self.read(0, _HEADER.size).ljust(_HEADER.size)
        magic, version, count, rows_at, checksum = _HEADER.unpack(header)
        is_whole = self.size() == rows_at + count * _ROW.size
        if (magic, version) != (_MAGIC, VERSION) or not is_whole:
            raise FileNotFoundError(path)
        self.summary = Summary(count, checksum)
        self._rows_at: int = rows_at

    def row(self, number: int) -> tuple[int, int, int, int]:
        return _ROW.unpack(self.read(self._rows_at + number * _ROW.size, _ROW.size))


class EntryWriter:
    def __init__(self, data: IO[bytes], rows: IO[bytes]) -> None:
        self._data, self._rows, self._end = data, rows, _HEADER.size

    def keep(self, data: bytes) -> Span:
        """Copy bytes into the entry."""
        offset = self._end
        self._end += self._data.write(data)
        return offset, len(data), zlib.crc32(data)

    def add_row(self, offset: int, size: int, crc: int, line: int = 0) -> None:
        self._rows.write(_ROW.pack(offset, size, crc, line))


@contextlib.contextmanager
def writing(path: str, checksum: int) -> Iterator[EntryWriter]:
    """Write an entry, or nothing if the block raises. The caller holds its lock."""
    partial = f"{path}.part"
    _remove(partial)  # A killed writer may have left it.
    try:
        with (
            open(partial, "xb", _BUFFER_BYTES) as data,
            tempfile.TemporaryFile(buffering=_BUFFER_BYTES, dir=os.path.dirname(path)) as rows,
        ):
            data.write(bytes(_HEADER.size))
            yield EntryWriter(data, rows)
            count, rows_at = rows.tell() // _ROW.size, data.tell()
            rows.seek(0)
            shutil.copyfileobj(rows, data)
            data.seek(0)
            data.write(_HEADER.pack(_MAGIC, VERSION, count, rows_at, checksum))
            data.flush()
            os.fsync(data.fileno())
        os.replace(partial, path)
    finally:
        _remove(partial)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
