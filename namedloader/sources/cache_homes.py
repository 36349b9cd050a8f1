"""Finds the file that a cache shares with other ranks, or with later runs.

A file is found by a *key*: a digest of a few of the dataset's samples, and of its tables of paths
and labels. So two datasets never meet in one file, and a dataset that has changed gets a new one.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from collections.abc import Sequence

from filelock import FileLock

from .sample_store import VERSION, SampleStore
from .sample_tables import digest_of_tables
from .shared_file import SharedFile
from .store.code_digest import digest_of_code
from .store.entries import entry_folder

# Together, these tell one launch of a program from another on the same machine.
_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")


def key_of(dataset: object, length: int, samples: Sequence[object]) -> str:
    tables = digest_of_tables(dataset)
    return digest_of_code((VERSION, type(dataset).__qualname__, length, samples, tables))


def made_folder(path: str | os.PathLike[str]) -> str:
    if "://" in os.fspath(path):
        raise ValueError(f"Cached's path= takes a local or mounted folder, not the URL {path}.")
    folder = os.path.abspath(os.path.expanduser(path))
    try:
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(13, "Permission denied")
    except OSError as error:
        text = f"cannot write in {folder} ({error.strerror}). Pass another folder as path=."
        raise OSError(error.errno, text) from error
    return folder


def on_disk(folder: str, key: str) -> SharedFile:
    # The underscore keeps the file out of a listing, if the folder lies among the data.
    path = os.path.join(folder, f"_{key[:32]}.v{VERSION}.samples")
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o666))
    return SharedFile(address=path)


def discard(file: SharedFile) -> None:
    """Take a stale file's name away. A run that still reads it keeps it until that run ends."""
    with FileLock(f"{file.address}.lock"), contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.stat(file.address), os.fstat(file.descriptor)):
            os.remove(file.address)


def in_memory(own: SampleStore, length: int, key: str, number: int) -> SampleStore:
    """Return the store of the first rank of this machine that has asked with this key.

    The memory has no name, so that a kill leaves none of it behind. The first rank leaves a link to
    its descriptor in the user's cache folder. Where there is no /proc, each rank keeps its own.

    :param number: tells apart the caches of one process.
    """
    name = hashlib.sha256(f"{socket.gethostname()} {key} {number}".encode()).hexdigest()
    launch = hashlib.sha256(repr([name, *map(os.environ.get, _LAUNCH)]).encode()).digest()
    with contextlib.suppress(OSError):
        link = os.path.join(entry_folder(None), f"{name[:32]}.ranks")
        with FileLock(f"{link}.lock"):
            room = 0 if own.header().key == launch else own.header().limit  # A rank adds it once.
            own.update(lambda header: header._replace(key=launch))
            address = os.readlink(link) if os.path.islink(link) else own.file.address
            if address != own.file.address and (theirs := joined(address, length, launch)):
                theirs.update(lambda header: header._replace(limit=header.limit + room))
                return theirs
            with contextlib.suppress(FileNotFoundError):
                os.remove(link)
            os.symlink(own.file.address, link)
    return own


def joined(address: str, length: int, key: bytes) -> SampleStore | None:
    """Open another rank's memory. By now its address may belong to any other file."""
    with contextlib.suppress(OSError):
        if "nl-data" in os.readlink(address):
            store = SampleStore(SharedFile(address=address), length)
            return store if store.header().key == key else None
    return None
