"""A user's file together with its entry in the cache.

An entry is named by a digest of the file's location, its version and how it is read, so a stale
entry is never found. Nor is it deleted: another machine may have its own file at that location.
Every read is compared with a checksum from the entry, so that a file which changes during a run
never gives a wrong record.
"""

from __future__ import annotations

import functools
import hashlib
import os
import zlib

from ..files import remote
from ..files.data_file import DataFile
from ..files.descriptors import OpenFile
from .entries import VERSION, Entry, Summary
from .storage_forms import StorageForm

# For all datasets of a process together. Each file takes up to two descriptors.
MOST_OPEN_FILES = 64


class IndexedFile:
    def __init__(self, file: DataFile, form: StorageForm, folder: str) -> None:
        self.file, self.form = file, form
        origin = ascii((VERSION, file.location, file.size, file.version, form.identity(file)))
        self.entry_path = folder + os.sep + hashlib.sha256(origin.encode()).hexdigest()[:32]

    def summary(self) -> Summary | None:
        """Return None if the cache has no entry for the file as it is."""
        try:
            return Entry(self.entry_path).summary
        except FileNotFoundError:
            return None


class OpenRecords:
    """Reads the bytes of one indexed file's records, from any thread."""

    def __init__(self, indexed: IndexedFile) -> None:
        self.name, address, _, _, self.is_remote = indexed.file
        self._address, self._entry_path = address, indexed.entry_path
        self._local: OpenFile | None = None
        try:
            self.entry = Entry(indexed.entry_path)
        except FileNotFoundError:
            raise OSError(
                f"the index of {self.name} has been deleted since this Records was "
                "made. Make the Records again."
            ) from None

    def read_file(self, offset: int, size: int) -> bytes:
        if self.is_remote:
            return remote.read_range(self._address, offset, size)
        if self._local is None:
            self._local = OpenFile(self._address)
        return self._local.read(offset, size)

    def kept(self, number: int) -> bytes:
        """The bytes in the entry to which a row points."""
        offset, size, crc, _ = self.entry.row(number)
        return self.checked(self.entry.read(offset, size), crc)

    def checked(self, data: bytes, crc: int) -> bytes:
        if zlib.crc32(data) != crc:
            raise OSError(
                f"{self.name} has changed since it was indexed, or its index is damaged. Make the "
                f"Records again. If this error stays, first delete {self._entry_path}."
            )
        return data


open_records = functools.lru_cache(MOST_OPEN_FILES)(OpenRecords)
