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
    has_files = has_samples = False
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_BUFFER_BYTES, encoding="utf-8") as tar:
        for info in tar:
            has_files |= info.isfile()
            name = _NAME.fullmatch(info.name)
            if name is None or info.isdir() or _METADATA.match(info.name):
                continue
            if not info.isfile() or info.issparse() or not (contents := tar.extractfile(info)):
                raise BadFile(
                    f"holds {info.name} as a link, a device or a sparse file. Make the tar again "
                    "with --dereference --hard-dereference, and without --sparse."
                )
            has_samples = True
            yield Member(name[1], name[2].lower(), info.offset_data, contents.read())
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
