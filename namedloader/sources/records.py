"""A map-style dataset over the user's own files."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from torch.utils.data import Dataset

from ..errors import add_note
from .deferred import Transforming
from .files.listing import FilesArgument, list_files, relative_paths
from .formats.extensions import format_of
from .store.entries import entry_folder
from .store.indexed_file import IndexedFile, open_records
from .store.indexer import summaries_of
from .store.storage_forms import UserRecords, built_in_form


class Records(Transforming, Dataset[Any]):
    """A map-style dataset over JSON lines, text lines, Parquet, tars or any other files.

    Each file is indexed once. The records are numbered through the files in sorted order.

    :param files: a path, a folder, a glob, a brace pattern or an fsspec URL, or a list of those.
    :param read: takes a file's path or URL, as a string, and yields its records, which are then
        kept in the cache. By default, a file's extension says how to read it.
    :param transform: turns a record into a sample, each time that the record is read.
    :param cache: the folder for the index. By default, it is in the user's cache folder.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        files: FilesArgument,
        read: Callable[[str], Iterable[object]] | None = None,
        *,
        transform: Callable[[Any], object] | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        for option, function in {"read": read, "transform": transform}.items():
            if function is not None and not callable(function):
                raise TypeError(f"Records' {option}= takes a function, not {function!r:.80}.")
        self.transform = transform
        listed = list_files(files)
        if read is None:
            forms = list(map(functools.cache(built_in_form), map(format_of, listed)))
        else:
            forms = [UserRecords(read)] * len(listed)
        folder = entry_folder(cache)
        self._files = [IndexedFile(*pair, folder) for pair in zip(listed, forms, strict=True)]
        summaries = summaries_of(self._files, folder)
        self._starts = [0, *itertools.accumulate(each.records for each in summaries)]
        sizes = (file.size for file in listed)
        identity = zip(relative_paths(listed), sizes, map(tuple, summaries), strict=True)
        self._identity = hashlib.sha256(ascii(list(identity)).encode()).hexdigest()[:16]
        weakref.finalize(self, open_records.cache_clear)  # A deleted file then frees its space.

    def __len__(self) -> int:
        return self._starts[-1]

    def _record(self, index: SupportsIndex) -> object:
        indexed, number = self._find(index)
        return indexed.form.load(open_records(indexed), number)

    def _transformed(self, index: SupportsIndex, record: object) -> object:
        if self.transform is None:
            return record
        try:
            return self.transform(record)
        except Exception as error:
            indexed, number = self._find(index)
            add_note(error, f"transform= raised this for record {number} of {indexed.file.name}.")
            raise

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} in {self._counted_files()}>"

    def _counted_files(self) -> str:
        return "1 file" if len(self._files) == 1 else f"{len(self._files):,} files"

    def _find(self, index: SupportsIndex) -> tuple[IndexedFile, int]:
        position, starts = operator.index(index), self._starts
        if position < 0:
            position += starts[-1]
        if not 0 <= position < starts[-1]:
            raise IndexError(f"index {index} is out of range for {starts[-1]:,} records.")
        at = bisect.bisect_right(starts, position) - 1
        return self._files[at], position - starts[at]

    def _locate(self, index: int) -> tuple[str, int]:
        """The file that holds a record, and the record's number in that file, from 0."""
        indexed, number = self._find(index)
        return indexed.file.name, number

    def _file_versions(self) -> list[str]:
        """One name for each file, which changes with that file and with `read`."""
        return [os.path.basename(indexed.entry_path) for indexed in self._files]

    def _digest(self) -> str:
        """Changes with the files' names below their common folder, their sizes and their ends."""
        return f"{self._counted_files()}, {self._identity}"
