"""How many CPUs this process may count on."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from .limits import control_groups, text_of
from .ranks import global_ranks

# What torchrun, Open MPI and Slurm call the number of ranks on this node.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def usable_cpus(root: Path = Path("/")) -> int:
    """Those of its affinity, within its share of the launcher's and of the container's quota."""
    own = shared = allowed_cpus()
    ranks = _ranks_on_node()
    # A launcher may have given each rank CPUs of its own, which must not be divided again.
    with contextlib.suppress(OSError):
        shared = max(allowed_cpus(os.getppid()), own)
    if not os.environ.get("LOCAL_WORLD_SIZE"):  # Slurm has bound a wrapper script like its child.
        shared = max(shared, _number("SLURM_CPUS_PER_TASK") * ranks, _number("SLURM_CPUS_ON_NODE"))
    return max(min(own, min([shared, *map(math.ceil, _quotas(root))]) // ranks), 1)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0


def allowed_cpus(pid: int = 0) -> int:
    """The number of CPUs in the affinity of a process, by default this one."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def _ranks_on_node() -> int:
    world_size = global_ranks().world_size
    for name in _LOCAL_SIZES:
        if size := _number(name):
            return size
    # Other launchers do not say, but start one rank for each device.
    return 1 if world_size < 2 else min(torch.accelerator.device_count() or world_size, world_size)


def _quotas(root: Path) -> Iterator[float]:
    for folder, is_version_2 in control_groups(root, "cpu"):
        names = ["cpu.max"] if is_version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = [word for name in names for word in text_of(folder / name).split()]
        if len(words) == 2 and all(word.isdigit() for word in words):
            yield int(words[0]) / int(words[1])
