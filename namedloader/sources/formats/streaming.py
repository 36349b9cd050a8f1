"""Goes through a file's records in order, and leaves each one unparsed until it is wanted."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from ...state.digests import crc_of_items
from . import lines
from .compression import decompressed
from .extensions import Format
from .parquet import parquet_batches
from .problems import BadFile
from .tars import held_twice, tar_members, tar_spans

# The size of a record in bytes, and whatever `Streamed.parse` needs.
Raw = tuple[int, Any]


def records_from(result: object) -> Iterator[object]:
    """Return the records in what a user's `read` has returned."""
    is_one = isinstance(result, (str, bytes)) or hasattr(result, "keys")
    if is_one or not isinstance(result, Iterable):
        raise TypeError(
            f"read returned a {type(result).__name__}. Make it yield each record, even if a file "
            "holds only one."
        )
    return iter(result)


class Streamed:
    """One format."""

    def __init__(self, format: Format, is_remote: bool) -> None:
        self._format, self._is_remote = format, is_remote

    def records(self, stream: BinaryIO) -> Iterator[Raw]:
        raise NotImplementedError

    def parse(self, data: Any, name: str) -> object:
        raise NotImplementedError

    def crc(self, block: Sequence[Raw], crc: int) -> int:
        """Continue a checksum, by which a resume notices that the records have changed."""
        raise NotImplementedError


class _Lines(Streamed):
    def __init__(self, format: Format, is_remote: bool) -> None:
        super().__init__(format, is_remote)
        self._parse = lines.parser_of(format.kind)

    def records(self, stream: BinaryIO) -> Iterator[Raw]:
        kind, compression = self._format
        found = lines.lines_of(decompressed(stream, compression), kind)
        return ((len(line), (number, line)) for _, number, line in found)

    def parse(self, data: tuple[int, bytes], name: str) -> object:
        return lines.parsed(self._parse, data[1], name, data[0])

    def crc(self, block: Sequence[Raw], crc: int) -> int:
        return zlib.crc32(b"".join([line for _, (_, line) in block]), crc)


class _Parquet(Streamed):
    def records(self, stream: BinaryIO) -> Iterator[Raw]:
        for batch in parquet_batches(stream):
            size = batch.nbytes // max(batch.num_rows, 1)
            yield from ((size, (batch, row)) for row in range(batch.num_rows))

    def parse(self, data: Any, name: str) -> object:
        return data[0].slice(data[1], 1).to_pylist()[0]

    def crc(self, block: Sequence[Raw], crc: int) -> int:
        return crc_of_items([self.parse(block[-1][1], "")], crc, every=True)


class _Tar(Streamed):
    def records(self, stream: BinaryIO) -> Iterator[Raw]:
        is_seekable = not (self._format.compression or self._is_remote)
        for key, members in self._by_headers(stream) if is_seekable else self._in_order(stream):
            yield sum(map(len, members.values())), {"__key__": key, **members}

    def _by_headers(self, file: BinaryIO) -> Iterator[tuple[str, dict[str, bytes]]]:
        """A sample's members need not be neighbours, since `tar` takes files in no set order."""
        for key, spans in tar_spans(file).items():
            members = {}
            for extension, (offset, size) in spans.items():
                file.seek(offset)
                members[extension] = file.read(size)
            yield key, members

    def _in_order(self, stream: BinaryIO) -> Iterator[tuple[str, dict[str, bytes]]]:
        found, keys = tar_members(decompressed(stream, self._format.compression)), set[str]()
        for key, run in itertools.groupby(found, lambda member: member.key):
            if key in keys:
                raise BadFile(
                    f"holds the files of {key} apart from each other, so it cannot be streamed. "
                    "Make it with tar --sort=name, or read it with Records."
                )
            keys.add(key)
            members: dict[str, bytes] = {}
            for _, extension, _, data in run:
                if members.setdefault(extension, data) is not data:
                    raise held_twice(key, extension)
            yield key, members

    def parse(self, data: object, name: str) -> object:
        return data

    def crc(self, block: Sequence[Raw], crc: int) -> int:
        return zlib.crc32(
            ascii([(size, sample["__key__"]) for size, sample in block]).encode(), crc
        )


def streamed(format: Format, is_remote: bool) -> Streamed:
    return {"tar": _Tar, "parquet": _Parquet}.get(format.kind, _Lines)(format, is_remote)
