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

from ..files.data_file import DataFile
from .entries import VERSION, Entry, Summary
from .open_records import OpenRecords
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


@functools.lru_cache(MOST_OPEN_FILES)
def open_records(indexed: IndexedFile) -> OpenRecords:
    return OpenRecords(indexed.file, indexed.entry_path)
