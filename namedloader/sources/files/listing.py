"""Turns a `files` argument into a sorted list of files, in which no file comes twice."""

from __future__ import annotations

import functools
import glob
import math
import os
import re
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn

from braceexpand import braceexpand

from . import remote
from .data_file import DataFile, local_file, remote_file

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

FilesArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MOST_FILES = 10**7
_CONCURRENT_REQUESTS = 16
_WILDCARD = re.compile(r"[*?\[]")
_STAR_OR_BRACES = re.compile(r"\*|\{.*(,|\.\.).*\}")
_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def list_files(files: FilesArgument) -> list[DataFile]:
    """Find the files that paths, folders, globs, brace patterns and URLs stand for."""
    patterns = [each for given in _texts(files) for each in _without_braces(given)]
    found = _local_files(pattern for pattern in patterns if "://" not in pattern)
    if urls := [pattern for pattern in patterns if "://" in pattern]:
        found += _remote_files(urls[0])  # A wrong address then fails once, not for every file.
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            found += [file for listed in pool.map(_remote_files, urls[1:]) for file in listed]
    seen: dict[str, DataFile] = {}
    for file in found:
        if (first := seen.setdefault(file.location, file)) is not file:
            _refuse_twice(first.name, file.name)
    return sorted(found, key=lambda file: (_full_path(file), file.name))


def list_names(files: FilesArgument) -> list[str | os.PathLike[str]]:
    """List files for a user's `read`, which may understand names that we do not.

    A list's entries therefore stay as they are, unless they have a star or braces.
    """
    is_one = isinstance(files, (str, bytes, os.PathLike)) or not isinstance(files, Iterable)
    given = [files] if is_one else list(files)  # type: ignore[arg-type]
    names: list[str | os.PathLike[str]] = []
    for entry, text in zip(given, _texts(given), strict=True):  # type: ignore[arg-type]
        is_pattern = _STAR_OR_BRACES.search(text.partition("?")[0]) and not os.path.exists(text)
        if is_one or is_pattern:
            names += [each.address if each.is_remote else each.name for each in list_files(text)]
        else:
            names.append(entry)  # type: ignore[arg-type]
    names.sort(key=lambda name: os.fspath(name).replace(os.sep, "/"))
    seen: dict[object, int] = {}
    for at, name in enumerate(os.fspath(each) for each in names):
        status = os.stat(name) if os.path.exists(name) else None
        key = (status.st_dev, status.st_ino) if status and status.st_ino else remote.unsigned(name)
        if seen.setdefault(key, at) != at:
            _refuse_twice(*(remote.unsigned(os.fspath(names[n])) for n in (seen[key], at)))
    return names


def relative_paths(files: list[DataFile]) -> list[str]:
    """The files' paths below their common folder, which stay the same when that folder moves."""
    return below_common_folder(list(map(_full_path, files)))


def below_common_folder(paths: list[str]) -> list[str]:
    # `commonpath` would not leave a URL as it is.
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    return [path[start:] for path in paths]


def _full_path(file: DataFile) -> str:
    return file.path if file.is_remote else os.path.abspath(file.name).replace(os.sep, "/")


def _refuse_twice(first: str, second: str) -> NoReturn:
    raise ValueError(
        f"{first} and {second} are the same file, so its records would come twice. List it once."
    )


def _texts(files: FilesArgument) -> list[str]:
    listed: list[object] = [files]
    if isinstance(files, Iterable) and not isinstance(files, (str, bytes, os.PathLike)):
        listed = list(files)
    if not listed:
        raise ValueError("the list of files is empty. Check the pattern and the working directory.")
    texts = []
    for each in listed:
        text = os.fspath(each) if isinstance(each, os.PathLike) else each
        if not isinstance(text, str):
            raise TypeError(f"files are given as strings or paths, not as {each!r:.80}.")
        texts.append(os.path.expanduser(text.removeprefix("file://")))
    return texts


def _without_braces(pattern: str) -> Iterable[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    count = math.prod(abs(int(b) - int(a)) + 1 for a, b in _NUMBER_RANGE.findall(pattern))
    if count > _MOST_FILES:
        raise ValueError(f"{pattern} stands for {count:,} files. The most is {_MOST_FILES:,}.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        raise ValueError(f"the braces in {pattern} do not match.") from None


def _is_left_out(path: str, pattern: str, is_folder: bool = False) -> bool:
    """A folder, or a pattern that ends in `*`, leaves out what begins with "." or "_" below it.
    Any other pattern gives what it would in a shell."""
    fixed = f"{pattern.rstrip('/')}/" if is_folder else _WILDCARD.split(pattern)[0]
    marks = (".", "_") if is_folder or pattern.endswith("*") else (".",)
    spelled_out = {part[:1] for part in pattern.split("/")[fixed.count("/") :]}
    parts = path.split("/")[fixed.count("/") :]
    return any(part.startswith(marks) and part[0] not in spelled_out for part in parts)


def _local_files(patterns: Iterable[str]) -> list[DataFile]:
    found, real_folder = list[DataFile](), functools.cache(os.path.realpath)
    hard_links: dict[tuple[int, int], str] = {}
    for name in (name for pattern in patterns for name in _local_names(pattern)):
        status = os.lstat(name)
        if stat.S_ISLNK(status.st_mode):
            address, status = os.path.realpath(name), os.stat(name)
        else:
            folder, base = os.path.split(name)
            address = os.path.join(real_folder(folder), base)
        if status.st_nlink > 1 and status.st_size:
            if (inode := (status.st_dev, status.st_ino)) in hard_links:
                _refuse_twice(hard_links[inode], name)
            hard_links[inode] = name
        found.append(local_file(name, address, status))
    return found


def _local_names(pattern: str) -> Iterable[str]:
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    names: dict[str, None] = {}  # `**` matches a folder and also the files in it.
    for match in matches:
        if match == pattern or not _is_left_out(match, pattern):
            names.update(dict.fromkeys(_below(match) if os.path.isdir(match) else [match]))
    if not names:
        raise FileNotFoundError(
            f"no file was found for {pattern!r}. The working directory is {os.getcwd()}."
        )
    return names


def _below(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "_"))]
    for entry in shown:
        yield from _below(entry.path) if entry.is_dir() else [entry.path]


def _remote_files(url: str) -> list[DataFile]:
    is_pattern = _WILDCARD.search(url.partition("?")[0] if remote.is_http(url) else url)
    if not is_pattern and not url.endswith("/"):
        info = remote.info_of(url)
        if info["type"] != "directory":
            return [remote_file(url, info)]
    system, path = remote.file_system(url)
    listed = remote.retried(url, _matching if is_pattern else _remote_below)
    if not listed:
        raise FileNotFoundError(f"no file was found for {remote.unsigned(url)}.")
    # What stands around the path, such as a host, belongs in each file's URL too.
    before, was_found, after = url.rpartition(path.rstrip("/") or "\0")
    files = []
    for name, info in listed.items():
        each = before + name + after.lstrip("/") if was_found else system.unstrip_protocol(name)
        files.append(remote_file(each, remote.info_of(each) if info["size"] is None else info))
    return files


def _matching(system: AbstractFileSystem, pattern: str) -> dict[str, remote.Info]:
    system.invalidate_cache()
    found: dict[str, remote.Info] = {}
    for name, info in system.glob(pattern, detail=True).items():
        if not _is_left_out(name, pattern):
            found |= _remote_below(system, name) if info["type"] == "directory" else {name: info}
    return found


def _remote_below(system: AbstractFileSystem, folder: str) -> dict[str, remote.Info]:
    system.invalidate_cache()
    return {
        name: info
        for name, info in system.find(folder, detail=True).items()
        if not name.endswith("/") and not _is_left_out(name, folder, is_folder=True)
    }
