"""The files of one `Shards`, and the two ways to read them: by format, or by the user's `read`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._torch_private import hidden_worker_info, subclasses_disabled
from ..rng.seeding import Seeded
from ..state.digests import crc_of_items
from ..tensor.containers import attributes_of
from .division import Numbers
from .files.data_file import DataFile
from .formats.extensions import format_of
from .formats.parquet import row_count
from .formats.problems import with_name
from .formats.streaming import Raw, records_from, streamed

Name = str | os.PathLike[str]
RawRecords = Generator[Raw, None, None]

USUAL_INTERLEAVE = 16
# Many files are open at a time, so each has a small buffer.
_REQUEST_BYTES = 1 << 20
# To estimate how many records the files hold, up to so many files and records are counted. Of a
# format that we know, a file's beginning is enough.
_COUNTED_FILES, _COUNTED_RECORDS, _COUNTED_BYTES = 3, 20_000, 1 << 26
_DEEPEST = 4


@dataclasses.dataclass(eq=False)
class Files:
    """What `Shards` was given, with the files in sorted order."""

    paths: Sequence[Name]
    names: Sequence[str]  # With no signature.
    sizes: Numbers
    identity: str  # Changes with the files, but not with their folder or their signatures.
    transform: Callable[[Any], object] | None
    shuffle_window: int
    interleave: int
    max_broken: int
    read: Callable[[Any], Iterable[object]] | None

    def records(self, file: int) -> RawRecords:
        raise NotImplementedError

    def parse(self, file: int, data: object) -> object:
        return data

    def crc(self, file: int, block: Sequence[Raw], crc: int) -> int:
        raise NotImplementedError

    def _counted(self, file: int) -> tuple[int, int]:
        """Return how many records lie in how many bytes, from the beginning of a file."""
        raise NotImplementedError

    @functools.cached_property
    def records_per_byte(self) -> float:
        """An estimate from a few files, which is the same on every rank."""
        by_size, records, size = np.argsort(self.sizes, kind="stable"), 0, 0
        for at in dict.fromkeys(len(by_size) * n // (_COUNTED_FILES + 1) for n in (2, 3, 1)):
            if records < _COUNTED_RECORDS:
                counted = self._counted(int(by_size[at]))
                records, size = records + counted[0], size + counted[1]
        return max(records, 1) / max(size, 1)


def _count(records: Iterable[object]) -> int:
    """The loop reports a damaged file in its turn. A failure that may pass is raised, since the
    ranks might otherwise count differently."""
    count = 0
    try:
        for count, _ in enumerate(records, 1):  # noqa: B007
            pass
    except Exception as error:
        if may_pass(error):
            raise
    return count


def may_pass(error: BaseException | None) -> bool:
    """Whether it is a connection error or a time-out. Most clients have classes of their own."""
    words, seen = ("Connection", "Timeout", "IncompleteRead"), set[int]()
    while error is not None and id(error) not in seen:
        if any(word in cls.__name__ for cls in type(error).__mro__ for word in words):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class UserFiles(Files):
    """The user's `read` gives the records, which need no parsing."""

    def records(self, file: int) -> RawRecords:
        assert self.read is not None
        for record in records_from(self.read(self.paths[file])):
            yield size_of(record), record

    def crc(self, file: int, block: Sequence[Raw], crc: int) -> int:
        is_quick = type(block[0][1]) in (int, str, bytes)
        return crc_of_items([record for _, record in block], crc, every=is_quick)

    def _counted(self, file: int) -> tuple[int, int]:
        with Seeded(0), hidden_worker_info():
            return _count(self.records(file)), int(self.sizes[file])


@dataclasses.dataclass(eq=False)
class FormattedFiles(Files):
    """Each file's extension says how to read it."""

    listed: Sequence[DataFile]

    def __post_init__(self) -> None:
        shared = functools.cache(streamed)
        self._formats = [shared(format_of(file), file.is_remote) for file in self.listed]

    def records(self, file: int) -> RawRecords:
        try:
            with self.listed[file].open(_REQUEST_BYTES) as stream:
                if not self.listed[file].size and format_of(self.listed[file]).compression:
                    raise EOFError("it has no bytes")
                yield from self._formats[file].records(stream)
        except Exception as error:
            if (named := with_name(error, self.names[file])) is None:
                raise
            raise named from named.__cause__

    def parse(self, file: int, data: object) -> object:
        return self._formats[file].parse(data, self.names[file])

    def crc(self, file: int, block: Sequence[Raw], crc: int) -> int:
        return self._formats[file].crc(block, crc)

    def _counted(self, file: int) -> tuple[int, int]:
        listed = self.listed[file]
        with listed.open(_REQUEST_BYTES) as stream:
            records = self._formats[file].records(stream)
            if listed.size <= _COUNTED_BYTES:
                return _count(records), listed.size
            if format_of(listed).kind == "parquet":
                return row_count(stream), listed.size
            count = _count(itertools.takewhile(lambda _: stream.tell() < _COUNTED_BYTES, records))
            return count, _COUNTED_BYTES


def size_of(value: Any, depth: int = _DEEPEST) -> int:
    """Estimate the bytes that a sample takes, alike in every version of Python."""
    cls = type(value)
    if cls is dict and depth:  # This is the usual sample, so it makes no call for an array.
        size = 0
        for each in value.values():
            size += each.nbytes if type(each) is np.ndarray else size_of(each, depth - 1)
        return size
    if cls is str or cls is bytes or cls is bytearray:
        return len(value)
    if cls is int or cls is float or not depth:
        return 32
    if issubclass(cls, np.ndarray):
        return int(value.nbytes)
    if issubclass(cls, dict):
        return size_of(dict(dict.items(value)), depth)
    if issubclass(cls, (list, tuple)):
        if len(value) > 16:
            return len(value) * size_of(value[0], depth - 1)
        return sum([size_of(each, depth - 1) for each in value])
    if issubclass(cls, Tensor):
        with subclasses_disabled():
            return int(value.numel() * value.element_size())
    if cls.__module__.startswith("PIL.") and hasattr(cls, "getbands"):
        return int(value.width * value.height * len(value.getbands()))
    return size_of(attributes_of(value), depth - 1)
