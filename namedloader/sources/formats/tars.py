"""The files in a tar, named as WebDataset names them."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from .problems import BadFile

# The key ends at the first dot of the last part. A hidden file therefore does not match.
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_METADATA = re.compile(r"(\./)?__[^/]*__(/|$)")
_BUFFER_BYTES = 1 << 16


class Member(NamedTuple):
    key: str
    extension: str
    offset: int
    data: bytes


def tar_members(stream: BinaryIO) -> Iterator[Member]:
    """Yield each file that is a part of a sample, in the tar's order."""
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_BUFFER_BYTES, encoding="utf-8") as tar:
        for key, extension, info in _parts_of_samples(tar):
            contents = tar.extractfile(info)
            yield Member(key, extension, info.offset_data, contents.read() if contents else b"")


def tar_spans(file: BinaryIO) -> dict[str, dict[str, tuple[int, int]]]:
    """Return the offset and size of each sample's members, from the headers alone."""
    samples: dict[str, dict[str, tuple[int, int]]] = {}
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        for key, extension, info in _parts_of_samples(tar):
            if extension in (spans := samples.setdefault(key, {})):
                raise held_twice(key, extension)
            spans[extension] = info.offset_data, info.size
    return samples


def held_twice(key: str, extension: str) -> BadFile:
    return BadFile(f"holds {key}.{extension} twice. Give each sample its own name.")


def _parts_of_samples(tar: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    has_files = has_samples = False
    for info in tar:
        has_files |= info.isfile()
        name = _NAME.fullmatch(info.name)
        if name is None or info.isdir() or _METADATA.match(info.name):
            continue
        if not info.isfile() or info.issparse():
            raise BadFile(
                f"holds {info.name} as a link, a device or a sparse file. Make the tar again with "
                "--dereference --hard-dereference, and without --sparse."
            )
        has_samples = True
        yield name[1], name[2].lower(), info
    _check_end(tar)
    if has_files and not has_samples:
        raise BadFile("holds no file with a name such as 0001.jpg. For other tars, pass read=.")


def _check_end(tar: tarfile.TarFile) -> None:
    """tarfile stops without an error at a missing or damaged header. A whole tar ends with two
    blocks of zeros, of which tarfile has read the first."""
    zeros = 0
    while rest := tar.fileobj.read(_BUFFER_BYTES):
        if rest.strip(b"\0"):
            raise BadFile(
                f"has data but no header after byte {tar.offset:,}. It is damaged, or several tars "
                "were joined. Copy it again, or keep the tars apart."
            )
        zeros += len(rest)
    if zeros < tarfile.BLOCKSIZE:
        raise EOFError("the tar has no end marker")
