"""A stream over the user's own files."""

from __future__ import annotations

import itertools
import numbers
import os
import zlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from .corpus import Corpus, Files
from .division import Numbers
from .lane import CorpusDataset

File = TypeVar("File", bound="str | os.PathLike[str]")

# A window is held in memory by each lane, so a larger one is a mistake.
_LARGEST_WINDOW = 2**24
# What each file is taken to hold if none has a size, as with URLs.
_ASSUMED_BYTES = 4 << 20


class Shards(CorpusDataset):
    """A stream over files, which a loader divides among ranks and workers, shuffles and resumes.

    :param files: paths or URLs, in any order.
    :param read: takes one of them and yields its samples, the same ones on every call.
    :param window: how many samples each lane shuffles at a time, if the loader shuffles.
    """

    __module__ = "namedloader"

    def __init__(
        self, files: Iterable[File], read: Callable[[File], Iterable[object]], *, window: int = 512
    ) -> None:
        if not callable(read):
            raise TypeError(f"Shards takes a function that yields a file's samples, not {read!r}.")
        if not isinstance(window, numbers.Integral) or not 1 <= window <= _LARGEST_WINDOW:
            raise ValueError(
                f"Shards' window is from 1 to {_LARGEST_WINDOW:,} samples, not {window!r}."
            )
        paths = _sorted(files)
        sizes = _sizes(paths)
        source = Files(paths, sizes, read, int(window), _digests(paths, sizes))
        self._corpus = Corpus(("",), (source,))


def _name(path: str | os.PathLike[str]) -> str:
    return os.fspath(path).replace(os.sep, "/")


def _sorted(files: Iterable[File]) -> list[File]:
    if isinstance(files, (str, bytes, os.PathLike)):
        raise TypeError(f"Shards takes a list of files, as from glob({files!r}), not one name.")
    paths = list(files)
    if not paths:
        raise ValueError("Shards got no files. Check the pattern and the working directory.")
    for path in paths:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"Shards takes files as strings or paths, but got {path!r}.")
    paths.sort(key=_name)
    for one, other in itertools.pairwise(map(_name, paths)):
        if one == other:
            raise ValueError(
                f"Shards got {one} twice, which would repeat its samples. List it once, or weigh "
                "it in a Mix."
            )
    return paths


def _sizes(paths: list[File]) -> Numbers:
    """They only balance the lanes, so a file that has none counts as an average one."""
    sizes = np.array([os.path.getsize(p) + 1 if os.path.isfile(p) else 0 for p in paths], np.int64)
    sizes[sizes == 0] = sizes[sizes > 0].mean() if sizes.any() else _ASSUMED_BYTES
    return sizes


def _digests(paths: list[File], sizes: Numbers) -> tuple[str, str]:
    names = list(map(_name, paths))
    # The names are sorted, and may be URLs, which `commonpath` would not leave as they are.
    pairs = zip(names[0].split("/")[:-1], names[-1].split("/")[:-1], strict=False)
    directory = "/".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    below = "\0".join(name[len(directory) :].lstrip("/") for name in names)
    crc = zlib.crc32(below.encode(errors="surrogatepass"))
    listed = f"{len(names)} files"
    return (
        f"{listed} in {directory or '.'}, names {crc:08x}",
        f"{listed}, names and sizes {zlib.crc32(sizes.astype('<i8').tobytes(), crc):08x}",
    )
