"""One of the user's files, as it was when it was listed."""

from __future__ import annotations

import io
import os
import stat
import zlib
from typing import BinaryIO, NamedTuple

from . import remote

# What the file systems call a value that changes with a file's contents, the surest first.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "Content-MD5", "Digest", "CRC"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "modify", "created"),
)
_SAMPLED_BYTES = 1 << 16
_REQUEST_BYTES = 8 << 20


class DataFile(NamedTuple):
    name: str  # As the user would recognise it, with no signature.
    address: str  # What to open: the URL, or the absolute path with its links resolved.
    size: int
    version: str  # Changes when the contents do.
    is_remote: bool

    @property
    def location(self) -> str:
        """The same for every spelling and signature of the file."""
        return remote.unsigned(self.address) if self.is_remote else self.address

    @property
    def path(self) -> str:
        """The name with forward slashes, and with no query if it is a URL."""
        if self.is_remote:
            return self.name.partition("?")[0] if remote.is_http(self.name) else self.name
        return self.name.replace(os.sep, "/")

    def open(self, request_bytes: int = _REQUEST_BYTES) -> BinaryIO:
        if self.is_remote:
            return io.BufferedReader(remote.RangeStream(self.address, self.size), request_bytes)
        return open(self.address, "rb")

    def checksum_of_ends(self) -> int:
        """Tells apart files of one size, and is the same for a copy on another machine."""
        with self.open(_SAMPLED_BYTES) as file:
            first = file.read(_SAMPLED_BYTES)
            file.seek(max(self.size - _SAMPLED_BYTES, len(first)))
            return zlib.crc32(first + file.read(_SAMPLED_BYTES))

    def has_changed(self) -> bool:
        if self.is_remote:
            return self != remote_file(self.address, remote.info_of(self.address))
        return self != local_file(self.name, self.address, os.stat(self.address))


def local_file(name: str, address: str, status: os.stat_result) -> DataFile:
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{name} is a pipe or a device. Save its contents in a regular file.")
    # A copy can put back the time of modification, but not the time of the last change.
    version = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    return DataFile(name, address, status.st_size, version, False)


def remote_file(url: str, info: remote.Info) -> DataFile:
    name, size = remote.unsigned(url), info.get("size")
    if not isinstance(size, int):
        raise ValueError(f"the server of {name} does not give the file's size. Download the file.")
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    if version is None:  # Compressed files and Parquet end with a summary of their contents.
        count = min(size, _SAMPLED_BYTES)
        version = [zlib.crc32(remote.read_range(url, at, count)) for at in (0, size - count)]
    return DataFile(name, url, size, str(version), True)
