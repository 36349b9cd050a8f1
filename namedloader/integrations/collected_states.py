"""Brings every rank's state to rank 0, whose state is the only one that Lightning saves.

A checkpoint may be saved by one rank alone, for example on an exception. So the states go through
the process group's store and not through a collective: the other ranks never wait, and rank 0 waits
for a limited time. It then saves its own state, from which the others find their place by a replay.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import Any

from torch import distributed

from ..ranks import process_group
from ..run.rank_store import pauses, store_of_attempt
from ..state.stored import ALL_RANKS, State, joined

_PATIENCE_SECONDS = 10.0
_PIECE_BYTES = 2**22  # The store closes its connection on a value of more than 8 MiB.


def with_all_ranks(state: State, name: str, moment: object) -> State:
    """On rank 0, return one state with the positions of all ranks.

    :param name: tells the program's loaders apart.
    :param moment: is equal on the ranks that save the same checkpoint.
    """
    rank, count = process_group()
    if count == 1 or ALL_RANKS in state["positions"]:
        return state
    assert distributed.group.WORLD is not None
    store = store_of_attempt(distributed.group.WORLD, f"states/{name}")
    stamp = repr(moment)
    with contextlib.suppress(RuntimeError):  # The store's process has died.
        if rank:
            _post(store, rank, stamp, pickle.dumps(state))
            return state
        states = [state]
        while len(states) < count and (data := _taken(store, len(states), stamp)):
            states.append(pickle.loads(data))
        if len(states) == count:
            return dict(joined(states, 0))
    return state


def _post(store: Any, rank: int, stamp: str, data: bytes) -> None:
    starts = range(0, len(data), _PIECE_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{rank}/{number}", data[start : start + _PIECE_BYTES])
    store.set(str(rank), f"{len(starts)} {stamp}")


def _taken(store: Any, rank: int, stamp: str) -> bytes | None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for pause in pauses():
        head = store.get(str(rank)).decode() if store.check([str(rank)]) else ""
        pieces, _, found = head.partition(" ")
        if found == stamp:
            store.set(str(rank), "taken")
            return b"".join(store.get(f"{rank}/{number}") for number in range(int(pieces)))
        if time.monotonic() > deadline:
            break
        time.sleep(pause)
    return None
