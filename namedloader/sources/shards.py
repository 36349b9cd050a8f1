"""A stream over the user's own files."""

from __future__ import annotations

import contextlib
import numbers
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .corpus import Corpus
from .corpus_dataset import CorpusDataset
from .division import Numbers
from .files import remote
from .files.data_file import DataFile
from .files.listing import FilesArgument, below_common_folder, list_files, list_names
from .shard_files import USUAL_INTERLEAVE, FormattedFiles, Name, UserFiles

# A window is held in memory by each lane, so a larger one is a mistake.
_LARGEST_WINDOW = 2**24
_MOST_INTERLEAVED = 1024
# What each file is taken to hold if none has a size, as with URLs.
_ASSUMED_BYTES = 4 << 20
# The identity of the files covers the contents at both ends of so many local ones.
_SAMPLED_FILES = 64


class Shards(CorpusDataset):
    """A stream over files, which a loader divides among ranks and workers, shuffles and resumes.

    :param files: a path, a folder, a glob, a brace pattern or an fsspec URL, or a list of those.
    :param read: takes a file's path or URL and yields its records, the same ones on every call. By
        default, a file's extension says how to read it.
    :param transform: turns a record into a sample, after the shuffle.
    :param window: how many records each lane shuffles at a time, if the loader shuffles.
    :param interleave: the most files that a lane reads together, if the loader shuffles.
    :param max_broken: how many files may fail part-way in a rank's epoch. Their rest is left out.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        files: FilesArgument,
        read: Callable[[Any], Iterable[object]] | None = None,
        *,
        transform: Callable[[Any], object] | None = None,
        window: int = 512,
        interleave: int = USUAL_INTERLEAVE,
        max_broken: int = 0,
    ) -> None:
        for option, function in {"read": read, "transform": transform}.items():
            if function is not None and not callable(function):
                raise TypeError(f"Shards' {option}= takes a function, not {function!r:.80}.")
        options = (
            transform,
            _count("window", window, 1, _LARGEST_WINDOW),
            _count("interleave", interleave, 1, _MOST_INTERLEAVED),
            _count("max_broken", max_broken, 0, 2**63),
            read,
        )
        found: Sequence[DataFile | Name] = list_files(files) if read is None else list_names(files)
        paths = [each.name if isinstance(each, DataFile) else each for each in found]
        listed = [each if isinstance(each, DataFile) else _local(each) for each in found]
        names, sizes = [remote.unsigned(os.fspath(path)) for path in paths], _sizes(listed)
        common = paths, names, sizes, _identity(names, sizes, listed), *options
        whole = [file for file in listed if file is not None]
        source = FormattedFiles(*common, whole) if read is None else UserFiles(*common)
        self._corpus = Corpus(("",), (source,))


def _count(option: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"Shards' {option} is an integer from {least} to {most:,}, not {value!r}.")
    return int(value)


def _local(path: Name) -> DataFile | None:
    """Only the user's `read` need understand a name, so any other name just has no size."""
    name = os.fspath(path)
    return DataFile(name, name, os.path.getsize(name), "", False) if os.path.isfile(name) else None


def _sizes(files: Sequence[DataFile | None]) -> Numbers:
    """They only balance the lanes, so a file that has none counts as an average one."""
    sizes = np.array([0 if file is None else file.size + 1 for file in files], np.int64)
    sizes[sizes == 0] = sizes[sizes > 0].mean() if sizes.any() else _ASSUMED_BYTES
    return sizes


def _identity(names: list[str], sizes: Numbers, files: Sequence[DataFile | None]) -> str:
    # Any query may be a signature, so it counts only where it tells the files apart.
    bare = [name.partition("?")[0] if "://" in name else name for name in names]
    distinct = bare if len(set(bare)) == len(bare) else names
    relative = below_common_folder([name.replace(os.sep, "/") for name in distinct])
    ends = []
    for file in files[:: -(-len(files) // _SAMPLED_FILES)]:
        with contextlib.suppress(OSError):  # The loop reports it when it comes to that file.
            ends += [] if file is None or file.is_remote else [file.checksum_of_ends()]
    return f"{len(names)} files, {zlib.crc32(ascii([relative, sizes.tolist(), ends]).encode()):08x}"
