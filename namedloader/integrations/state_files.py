"""A prepared loader's state in a framework's checkpoint folder.

Each process writes a file of its own, so saving needs no communication and cannot hang.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..ranks import global_ranks
from ..serialization import load, save

Folder = str | os.PathLike[str]


class Saved(NamedTuple):
    """What the processes of an earlier run have saved of one loader."""

    processes: int
    # One for each process, or only this process's own if some of the files are not here.
    records: list[dict[str, Any]]

    def states(self, key: str = "state") -> Any:
        """Return the argument for `load_state_dict`."""
        states = [record.get(key, record["state"]) for record in self.records]
        return states if len(states) > 1 else states[0]

    @property
    def own(self) -> dict[str, Any]:
        rank = global_ranks().rank
        return self.records[rank if rank < len(self.records) else 0]


def _path(folder: Folder, number: int, rank: int) -> Path:
    return Path(folder, f"namedloader_{number}_rank_{rank}.pt")


def write(folder: Folder, number: int, record: Mapping[str, Any]) -> None:
    """Save this process's record of the loader with that number."""
    rank, processes = global_ranks()
    os.makedirs(folder, exist_ok=True)
    save({**record, "processes": processes}, _path(folder, number, rank))


def read(folder: Folder, number: int) -> Saved | None:
    """Return None if the checkpoint has nothing on this loader."""
    rank = global_ranks().rank
    present = [each for each in (0, rank) if _path(folder, number, each).exists()]
    if not present:
        return None
    # The folder may still have files of an earlier save by more processes.
    processes = load(_path(folder, number, present[0]))["processes"]
    paths = [_path(folder, number, each) for each in range(processes)]
    if not all(path.exists() for path in paths):  # Only one process saved, or each on its own disk.
        paths = [_path(folder, number, present[-1] if rank < processes else present[0])]
    return Saved(processes, [load(path) for path in paths])
