"""Finds filler for a rank whose stream has no batch for one of the first steps.

The ranks do not wait for each other at those steps, so that a peek cannot hang. A rank that lacks a
batch therefore asks for one in the store, and a thread on each other rank watches for that request.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from .rank_store import pauses, polls, store_of_attempt

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .._torch_private import Store

# The store refuses a value of more than 8 MiB.
_CHUNK_BYTES = 4 << 20


class FirstStep:
    """One step, which has the same `name` on every rank."""

    def __init__(self, group: ProcessGroup, name: str) -> None:
        self._group = group
        self._store = store_of_attempt(group, f"first step/{name}")
        self.stop: Callable[[], object] = tuple

    def offer(self, pickled_batch: Callable[[], bytes]) -> None:
        """Give the batch to any rank that asks, until `stop` is called."""
        is_stopped = threading.Event()
        arguments = self._store, pickled_batch, is_stopped
        thread = threading.Thread(
            target=_serve, args=arguments, name="namedloader filler", daemon=True
        )
        self.stop = weakref.finalize(self, _stop, is_stopped, thread)
        thread.start()

    def request(self) -> bytes | None:
        """Wait for another rank's batch. Return None if no rank has a batch."""
        store, everyone = self._store, [f"lacks {rank}" for rank in range(self._group.size())]
        store.set(everyone[self._group.rank()], "")
        store.set("wanted", "")
        next(True for _ in polls(self._group) if store.check(["chunks"]) or store.check(everyone))
        if not store.check(["chunks"]):
            return None
        return b"".join(store.get(f"chunk {at}") for at in range(int(store.get("chunks"))))


def _serve(store: Store, pickled_batch: Callable[[], bytes], is_stopped: threading.Event) -> None:
    try:
        for pause in pauses():
            if is_stopped.wait(pause) or store.check(["wanted"]):
                break
        if store.check(["wanted"]) and store.add("givers", 1) == 1:
            data = pickled_batch()
            starts = range(0, len(data), _CHUNK_BYTES)
            for at, start in enumerate(starts):
                store.set(f"chunk {at}", data[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
            store.set("chunks", str(len(starts)))
    except RuntimeError:  # The store's server has gone, and so no rank is left to ask.
        pass


def _stop(is_stopped: threading.Event, thread: threading.Thread) -> None:
    is_stopped.set()
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()
