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
    """Those of this process's control group and of each one above it, in version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            below = Path(group.lstrip("/"))
            limits = [_text(mount / folder / name).strip() for folder in (below, *below.parents)]
            yield from (int(limit) for limit in limits if limit.isdigit())


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
