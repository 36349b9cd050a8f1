"""The sizes of memory that several parts must agree on."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# From this size on, a field is made in shared memory of its own and lent. Below it, copying the
# field costs less, and keeping it then keeps no other field.
LARGE_BYTES = 1 << 17


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """The bytes that this machine, or the container around this process, has in all."""
    if sys.platform == "win32":  # It refuses by itself what it could not back with memory.
        return sys.maxsize
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_container_limits(root)])


def _container_limits(root: Path) -> Iterator[int]:
    for folder, is_version_2 in control_groups(root, "memory"):
        limit = text_of(folder / ("memory.max" if is_version_2 else "memory.limit_in_bytes"))
        if limit.strip().isdigit():
            yield int(limit)


def control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and of each above it, and whether each is version 2."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount, below = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
            yield from ((mount / folder, not controllers) for folder in (below, *below.parents))


def text_of(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
