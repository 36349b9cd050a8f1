"""The three forms in which an entry holds a file's records: lines, tar samples and pickles."""

from __future__ import annotations

import abc
import io
import pickle
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..files.data_file import DataFile
from ..formats import lines
from ..formats.compression import decompressed
from ..formats.extensions import Format
from ..formats.parquet import parquet_rows, uncompressed_bytes
from ..formats.streaming import records_from
from ..formats.tars import held_twice, tar_members
from .code_digest import digest_of_code
from .entries import EntryWriter, Span
from .open_records import OpenRecords

_ReadBytes = Callable[[int, int], bytes]

_SAMPLED_BYTES = 1 << 16
_LARGEST_SAMPLE = 4 << 20
# Members of a tar that are at most this far apart are fetched with one request.
_LARGEST_GAP = 1 << 16


class StorageForm(abc.ABC):
    """Writes the entry of a file, and makes a record from it. Files of one format share one."""

    # Whether a file of no bytes can be whole.
    may_be_empty = True

    @abc.abstractmethod
    def identity(self, file: DataFile) -> str:
        """All that decides the file's records, apart from its location and its contents."""

    @abc.abstractmethod
    def write(self, file: DataFile, entry: EntryWriter) -> None: ...

    @abc.abstractmethod
    def load(self, records: OpenRecords, number: int) -> object: ...

    def unpacked_bytes(self, file: DataFile) -> int:
        """Estimate how much of the file's data its entry will hold. Zero if that is unknown."""
        return 0


class BuiltIn(StorageForm):
    def __init__(self, format: Format) -> None:
        self._kind, self._compression = format
        self.may_be_empty = format.kind not in ("tar", "parquet") and not format.compression

    def identity(self, file: DataFile) -> str:
        return f"{self._kind} {self._compression}"

    def unpacked_bytes(self, file: DataFile) -> int:
        if self._compression is None:
            return 0
        with file.open(_SAMPLED_BYTES) as stream:
            sampled = len(decompressed(stream, self._compression).read(_LARGEST_SAMPLE))
            return sampled * file.size // max(stream.tell(), 1)


class Lines(BuiltIn):
    """A row points to a line in the user's file, or to a copy if that file is compressed."""

    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self._parse = lines.parser_of(format.kind)

    def write(self, file: DataFile, entry: EntryWriter) -> None:
        add_row = entry.add_row
        with file.open() as stream:
            text = decompressed(stream, self._compression)
            for offset, number, line in lines.lines_of(text, self._kind):
                if self._compression:
                    add_row(*entry.keep(line), number)
                else:
                    add_row(offset, len(line), zlib.crc32(line), number)

    def load(self, records: OpenRecords, number: int) -> object:
        offset, size, crc, line = records.entry.row(number)
        read = records.entry.read if self._compression else records.read_file
        return lines.parsed(
            self._parse, records.checked(read(offset, size), crc), records.name, line
        )


class TarSamples(BuiltIn):
    """A row points to a pickle of a sample's key and its members' spans. The members of a sample
    need not be neighbours, since `tar` takes a folder's files in no particular order."""

    def write(self, file: DataFile, entry: EntryWriter) -> None:
        samples: dict[str, dict[str, Span]] = {}
        with file.open() as stream:
            members = tar_members(decompressed(stream, self._compression))
            for key, extension, offset, data in members:
                if extension in (spans := samples.setdefault(key, {})):
                    raise held_twice(key, extension)
                spans[extension] = (
                    entry.keep(data) if self._compression else (offset, len(data), zlib.crc32(data))
                )
        for sample in samples.items():
            entry.add_row(*entry.keep(pickle.dumps(sample)))

    def load(self, records: OpenRecords, number: int) -> object:
        key, spans = pickle.loads(records.kept(number))
        read: _ReadBytes = records.entry.read if self._compression else records.read_file
        if records.is_remote and not self._compression:
            read = _in_one_request(read, list(spans.values()))
        sample = {"__key__": key}
        for extension, (offset, size, crc) in spans.items():
            sample[extension] = records.checked(read(offset, size), crc)
        return sample


def _in_one_request(read: _ReadBytes, spans: list[Span]) -> _ReadBytes:
    start, end = spans[0][0], spans[-1][0] + spans[-1][1]
    if end - start > sum(size for _, size, _ in spans) + _LARGEST_GAP:
        return read
    data = read(start, end - start)
    return lambda offset, size: data[offset - start : offset - start + size]


class _Pickles(StorageForm):
    """A row points to the pickle of a record."""

    def load(self, records: OpenRecords, number: int) -> object:
        return pickle.loads(records.kept(number))


class ParquetRows(_Pickles, BuiltIn):
    def write(self, file: DataFile, entry: EntryWriter) -> None:
        with file.open(_SAMPLED_BYTES) as stream:  # pyarrow has a buffer for each column.
            for row in parquet_rows(stream):
                entry.add_row(*entry.keep(pickle.dumps(row)))

    def unpacked_bytes(self, file: DataFile) -> int:
        with file.open(_SAMPLED_BYTES) as stream:
            return uncompressed_bytes(stream)


class UserRecords(_Pickles):
    """What the user's `read` yields. A copy in a worker only loads, so it leaves `read` behind."""

    def __init__(self, read: Callable[[str], Iterable[object]]) -> None:
        self._read, self._digest = read, digest_of_code(read)

    def __getstate__(self) -> dict[str, str]:
        return {"_digest": self._digest}

    def identity(self, file: DataFile) -> str:
        return f"{self._digest} {file.name}"  # A record may be made from the name.

    def write(self, file: DataFile, entry: EntryWriter) -> None:
        for record in records_from(self._read(file.address if file.is_remote else file.name)):
            _CompactPickler(buffer := io.BytesIO()).dump(record)
            entry.add_row(*entry.keep(buffer.getvalue()))


class _CompactPickler(pickle.Pickler):
    """Pickles a view of a tensor without the rest of that tensor's memory."""

    def reducer_override(self, value: object) -> Any:
        if (
            isinstance(value, torch.Tensor)
            and value.layout == torch.strided
            and value.untyped_storage().nbytes() > value.nbytes
        ):
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def built_in_form(format: Format) -> StorageForm:
    return {"tar": TarSamples, "parquet": ParquetRows}.get(format.kind, Lines)(format)
