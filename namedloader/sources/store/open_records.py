"""Reads the bytes of records, and compares each read with its checksum in the entry."""

from __future__ import annotations

import zlib

from ..files import remote
from ..files.data_file import DataFile
from ..files.descriptors import OpenFile
from .entries import Entry


class OpenRecords:
    """Reads the bytes of one indexed file's records, from any thread."""

    def __init__(self, file: DataFile, entry_path: str) -> None:
        self.name, address, _, _, self.is_remote = file
        self._address, self._entry_path = address, entry_path
        self._local: OpenFile | None = None
        try:
            self.entry = Entry(entry_path)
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
