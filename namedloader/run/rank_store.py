"""The loader's keys in the store of `torch.distributed`.

Sibling groups may share one prefix in that store, and torchrun's store outlives a restart, so a key
may be another group's or a dead run's. The functions here guard against both.
"""

from __future__ import annotations

import os
import time
import uuid
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import distributed

from .._torch_private import store_under, timeout_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .._torch_private import Store

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25


def _store_of(group: ProcessGroup, prefix: str = "") -> Store:
    members = zlib.crc32(repr(distributed.get_process_group_ranks(group)).encode())
    return store_under(f"namedloader/{members:08x}/{prefix}")


def store_of_attempt(group: ProcessGroup, prefix: str) -> Store:
    """Return keys that the ranks can use without waiting for each other, new after a restart."""
    return _store_of(group, f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{prefix}")


def new_store(group: ProcessGroup) -> Store:
    """Wait for the other ranks, and return keys that nobody has used.

    Rank 0 announces a random name. Each other rank signs up under every name that it sees, and rank
    0 confirms its name once all have. A dead run's name is never confirmed, or is already full.
    """
    store, others = _store_of(group), group.size() - 1
    if group.rank() == 0:
        store.set("name", name := uuid.uuid4().hex)
        next(True for _ in polls(group) if store.add(f"{name}/members", 0) == others)
        store.set(f"{name}/confirmed", "")
        return _store_of(group, name)
    has_place: dict[str, bool] = {}
    for _ in polls(group):
        name = store.get("name").decode() if store.check(["name"]) else ""
        if name and name not in has_place:
            has_place[name] = store.add(f"{name}/members", 1) <= others
        if name and has_place[name] and store.check([f"{name}/confirmed"]):
            break
    return _store_of(group, name)


def pauses() -> Iterator[float]:
    pause = _SHORTEST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def polls(group: ProcessGroup) -> Iterator[None]:
    """Yield again and again, with pauses, and raise once the group's timeout has passed."""
    deadline = time.monotonic() + timeout_of(group).total_seconds()
    for pause in pauses():
        yield
        if time.monotonic() > deadline:
            raise lost_touch()
        time.sleep(pause)


def lost_touch() -> RuntimeError:
    return RuntimeError(
        "the loader has lost touch with another rank, which has died or has not come to this step "
        "within the process group's timeout. With ranks=, every rank must take the same steps "
        "through a stream, though any rank may peek at the first batch."
    )
