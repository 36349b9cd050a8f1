"""Reaches remote files through fsspec, by range and with retries."""

from __future__ import annotations

import io
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import parse_qsl, urlencode

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem

T = TypeVar("T")
Info = Mapping[str, object]

PAUSES = (0.05, 0.2, 1.0, 3.0, 6.0)
# The parameters with which S3, CloudFront, Google Cloud and Azure sign a URL.
_SIGNATURE_PREFIXES = ("x-amz-", "x-goog-")
_SIGNATURE = {
    *("awsaccesskeyid", "expires", "googleaccessid", "key-pair-id", "policy", "signature"),
    *("se", "sig", "ske", "skoid", "sks", "skt", "sktid", "skv", "sp", "spr", "sr", "st", "sv"),
}
# After a fork, fsspec makes new file systems. If the child then collected the inherited ones, it
# would close the connections that its parent still uses.
_kept: dict[int, AbstractFileSystem] = {}


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def unsigned(url: str) -> str:
    """The URL without its signature, which is secret and changes while the file stays."""
    if not is_http(url):
        return url
    address, _, query = url.partition("?")
    pairs = parse_qsl(query, keep_blank_values=True)
    rest = [(key, value) for key, value in pairs if not _is_signature(key.lower())]
    return f"{address}?{urlencode(rest)}" if rest else address


def _is_signature(key: str) -> bool:
    return key in _SIGNATURE or key.startswith(_SIGNATURE_PREFIXES)


def file_system(url: str) -> tuple[AbstractFileSystem, str]:
    """This process's file system for a URL, and the path in it."""
    from fsspec.core import url_to_fs

    # Quoting a signed URL anew would break its signature.
    options = {"encoded": True} if is_http(url) and "?" in url else {}
    try:
        system, path = url_to_fs(url, **options)
    except ImportError as error:
        advice = "pip install 'namedloader[files]'" if is_http(url) else error
        raise ImportError(f"{unsigned(url)} needs a missing package: {advice}") from error
    return _kept.setdefault(id(system), system), path


def retried(url: str, request: Callable[[AbstractFileSystem, str], T]) -> T:
    """Make a request about a URL. If its failure may pass, pause and make it again."""
    system, path = file_system(url)
    pauses = list(PAUSES)
    while True:
        try:
            return request(system, path)
        except Exception as error:
            # fsspec reports any failure to ask an HTTP server about a file as a missing file.
            cause = error.__cause__ if is_http(url) and error.__cause__ else error
            status = getattr(cause, "status", 0)
            if status == 404 or isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(f"{unsigned(url)} does not exist.") from None
            if status in (401, 403) or isinstance(cause, PermissionError):
                raise PermissionError(
                    f"access to {unsigned(url)} was denied. Check the credentials, and sign the "
                    "URL again if it has expired."
                ) from error
            if not pauses:
                reason = f"{type(cause).__name__}: {cause}".replace(url, unsigned(url))
                raise ConnectionError(
                    f"{unsigned(url)} could not be read in {len(PAUSES) + 1} tries: {reason}"
                ) from error
        time.sleep(pauses.pop(0))


def info_of(url: str) -> Info:
    def request(system: AbstractFileSystem, path: str) -> Info:
        system.invalidate_cache(path)
        return dict(system.info(path))

    return retried(url, request)


def read_range(url: str, offset: int, size: int) -> bytes:
    def request(system: AbstractFileSystem, path: str) -> bytes:
        data: bytes = system.cat_file(path, start=offset, end=offset + size)
        if len(data) < size:
            raise EOFError(f"only {len(data):,} of {size:,} bytes came.")
        return data

    data = retried(url, request) if size else b""
    if len(data) > size:
        raise ConnectionError(
            f"the server of {unsigned(url)} ignores requests for a range of bytes. Download the "
            "files, or put them on a server that supports ranges."
        )
    return data


class RangeStream(io.RawIOBase):
    """A remote file in which each read is one request, so that a retry repeats only that read."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._offset = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        size = max(min(len(view), self._size - self._offset), 0)
        view[:size] = read_range(self._url, self._offset, size)
        self._offset += size
        return size
