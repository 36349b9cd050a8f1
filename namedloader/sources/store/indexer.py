"""Writes the entries that the cache lacks, on all cores.

Whoever holds an entry's lock writes that entry. Helper processes and other ranks all go through the
same list and pass over what is locked or done, so they share the work with no messages. A helper
that fails just ends. The main process then tries that file itself, and raises the real error.
"""

from __future__ import annotations

import contextlib
import errno
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Iterator

import filelock
import torch
from tqdm import tqdm

from ...cpus import usable_cpus
from ...errors import add_note
from ...foreign.saved_attributes import undisturbed
from ..formats.problems import BadFile, with_name
from .entries import Summary, unwritable, writing
from .indexed_file import IndexedFile
from .storage_forms import StorageForm, UserRecords

_POLL_SECONDS = 0.02
_SAMPLED_FILES = 3
_NO_ROOM = "Pass a folder with more room as cache=, or stream the files with Shards."


def summaries_of(files: list[IndexedFile], folder: str) -> list[Summary]:
    """Return each file's summary. Index the files that need it."""
    summaries = {file: summary for file in files if (summary := file.summary()) is not None}
    if missing := [file for file in files if file not in summaries]:
        _check_room(missing, folder)
        total = sum(each.file.size for each in missing)
        with (
            undisturbed(None),  # Or a `read` that draws would make the first run unlike the next.
            _helpers(missing),
            tqdm(desc="indexing", total=total, unit="B", unit_scale=True, delay=2) as bar,
        ):
            for file, summary in _as_indexed(missing):
                summaries[file] = summary
                bar.update(file.file.size)
    return [summaries[file] for file in files]


def _as_indexed(files: list[IndexedFile]) -> Iterator[tuple[IndexedFile, Summary]]:
    untried, locked = files[::-1], list[IndexedFile]()
    while untried or locked:
        # Looking at the locked files again each time soon finds one whose writer has failed.
        candidates, locked = [*locked, untried.pop()] if untried else locked, []
        for file in candidates:
            if (summary := _try_to_index(file)) is None:
                locked.append(file)
            else:
                yield file, summary
        if locked and not untried:
            time.sleep(_POLL_SECONDS)


def _try_to_index(indexed: IndexedFile) -> Summary | None:
    """Return the file's summary, or None if another process is writing its entry."""
    if (summary := indexed.summary()) is not None:
        return summary
    lock = filelock.FileLock(f"{indexed.entry_path}.lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    except OSError as error:
        raise unwritable(os.path.dirname(indexed.entry_path), error) from error
    try:
        if indexed.summary() is None:
            _write(indexed)
        return indexed.summary()
    finally:
        lock.release()


def _write(indexed: IndexedFile) -> None:
    file = indexed.file
    with _naming(indexed), writing(indexed.entry_path, file.checksum_of_ends()) as entry:
        if not file.size and not indexed.form.may_be_empty:
            raise EOFError("it has no bytes")
        indexed.form.write(file, entry)
        if file.has_changed():
            raise BadFile("changed while it was being indexed. Wait until it is complete.")


@contextlib.contextmanager
def _naming(indexed: IndexedFile) -> Iterator[None]:
    """Make any error say which file it is about."""
    name = indexed.file.name
    try:
        yield
    except Exception as error:
        code = error.errno if isinstance(error, OSError) else None
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            folder = os.path.dirname(indexed.entry_path)
            raise OSError(code, f"{folder} has no room for {name}. {_NO_ROOM}") from error
        is_ours = isinstance(error, BadFile) or not isinstance(indexed.form, UserRecords)
        if is_ours and (named := with_name(error, name)) is not None:
            raise named from named.__cause__
        add_note(error, f"This was raised while indexing {name}.")
        raise


def _check_room(files: list[IndexedFile], folder: str) -> None:
    """Judge by a few files of each format, and by the one among them that grows least."""
    groups: dict[StorageForm, list[IndexedFile]] = {}
    for each in files:
        if each.file.size:
            groups.setdefault(each.form, []).append(each)
    needed = 0.0
    for form, group in groups.items():
        growths = []
        for each in sorted(group, key=lambda each: each.file.size)[-_SAMPLED_FILES:]:
            with _naming(each):
                growths.append(form.unpacked_bytes(each.file) / each.file.size)
        needed += min(growths) * sum(each.file.size for each in group)
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            errno.ENOSPC,
            f"these files must be unpacked, which takes about {needed / 1e6:,.0f} MB, but {folder} "
            f"has {free / 1e6:,.0f} MB free. {_NO_ROOM}",
        )


@contextlib.contextmanager
def _helpers(files: list[IndexedFile]) -> Iterator[None]:
    """Helpers are forked. A spawned process would run the user's script, and this call, again."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    helpers = []
    try:
        for _ in range(min(usable_cpus(), len(files)) - 1 if can_fork else 0):
            helper = multiprocessing.get_context("fork").Process(
                target=_help, args=(files, os.getpid()), daemon=True
            )
            helper.start()
            helpers.append(helper)
        yield
    finally:
        for helper in helpers:
            helper.kill()
            helper.join()


def _help(files: list[IndexedFile], parent: int) -> None:
    with contextlib.suppress(Exception, KeyboardInterrupt):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        for file in files:
            if os.getppid() == parent:
                _try_to_index(file)
