"""Decompresses a stream through all of its members or frames. A truncated stream raises."""

from __future__ import annotations

import importlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from .problems import from_extra

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# By extension, the module that decompresses. Python may have been built without one of them.
COMPRESSIONS = {
    "gz": "gzip",
    "gzip": "gzip",
    "bz2": "bz2",
    "xz": "lzma",
    "zst": "zstandard",
    "zstd": "zstandard",
}
_ZSTD_INPUT_BYTES = 1 << 14
_ZSTD_LARGEST_WINDOW = 2**31  # As `zstd --long=31` writes.


def decompressed(stream: BinaryIO, compression: str | None) -> BinaryIO:
    if compression is None:
        return stream
    if compression == "zstandard":
        return io.BufferedReader(_ZstdStream(stream))
    opened: BinaryIO = importlib.import_module(compression).open(stream)
    return opened


class _ZstdStream(io.RawIOBase):
    """zstandard's own reader would end without an error where a file has been cut."""

    def __init__(self, stream: BinaryIO) -> None:
        self._chunks, self._rest = filter(None, _zstd_chunks(stream)), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view, rest = memoryview(buffer), self._rest or memoryview(next(self._chunks, b""))
        size = min(len(view), len(rest))
        view[:size], self._rest = rest[:size], rest[size:]
        return size


def _zstd_chunks(stream: BinaryIO) -> Iterator[bytes]:
    decompressor = from_extra("zstandard").ZstdDecompressor(max_window_size=_ZSTD_LARGEST_WINDOW)
    data = b""
    while data := data or stream.read(_ZSTD_INPUT_BYTES):
        frame = decompressor.decompressobj()
        yield frame.decompress(data)
        while not frame.eof:
            if not (data := stream.read(_ZSTD_INPUT_BYTES)):
                raise EOFError("it ends in the middle of a frame")
            yield frame.decompress(data)
        data = frame.unused_data
