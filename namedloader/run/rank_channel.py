"""How the loaders of several ranks talk to each other.

Each loader has a gloo group of its own, since a collective in the loop's group would be confused
with the loop's. Every message says which loop it belongs to. So a rank that has left its loop,
or begun the next, is noticed, and never taken to be in step.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._torch_private import Unintercepted, separate_gloo_group
from .rank_store import lost_touch, new_store

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Work


class Status(IntEnum):
    HAS_BATCH = 1
    HAS_ENDED = 2
    HAS_LEFT = 3


class Message(NamedTuple):
    """What one rank says before a step."""

    serial: int  # Counts the loader's loops that have gone beyond a peek.
    status: int
    fingerprint: int
    batches: int  # How many it has in hand.


class _Round(NamedTuple):
    """One message of every rank's, which are in the table once the work is done."""

    work: Work
    table: torch.Tensor
    gloo: object


# A gloo group's destructor waits for its open rounds. The other ranks may not answer before they
# have seen this one go on or die, so these outlast their loader, and the interpreter too.
_OPEN_ROUNDS: dict[int, _Round] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_OPEN_ROUNDS))

# The destructor also joins the group's threads. A forked child lacks those threads, and would crash
# or hang if it collected a discarded loader. So each child holds on to every channel it inherits.
_CHANNELS: weakref.WeakSet[Channel] = weakref.WeakSet()
_HELD_OVER_FORKS: list[list[Channel]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_HELD_OVER_FORKS))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _HELD_OVER_FORKS.append(list(_CHANNELS)),
        after_in_parent=_HELD_OVER_FORKS.pop,
    )


class Channel:
    """Making one waits for the other ranks to make theirs."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.is_broken = group, False
        self._serial = 0
        self._unread: deque[_Round] = deque()  # They outlast an interrupt.
        self._left: set[int] = set()  # The serials of the loops that some rank has left.
        _CHANNELS.add(self)
        store = new_store(group)
        try:
            self._gloo = separate_gloo_group(group, store)
        except RuntimeError as error:  # Every rank was there a moment ago, so none is to blame.
            raise RuntimeError(
                "the ranks of a stream agree on each step over gloo, which could not connect them. "
                "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines, such as "
                "eth0. If the ranks need not end together, pass uneven='keep'."
            ) from error

    def next_serial(self) -> int:
        self._serial += 1
        return self._serial

    def exchange(self, mine: Message) -> list[Message] | None:
        """Every rank's message for this step, or None if a rank has left the loop."""
        while mine.serial not in self._left:
            with self._explained(), Unintercepted():
                if not self._unread:
                    self._post(mine)
                self._unread[0].work.wait()
                messages = list(map(Message._make, self._unread[0].table.tolist()))
            present = [each.serial for each in messages if each.status != Status.HAS_LEFT]
            latest = max(present, default=0)
            self._left.update(
                each.serial
                for each in messages
                if each.status == Status.HAS_LEFT or each.serial < latest
            )
            self._unread.popleft()
            # Otherwise a rank was still closing another loop, and has yet to come to this step.
            if present.count(mine.serial) == len(messages):
                return messages
        return None

    def leave(self, serial: int) -> None:
        """Say so without waiting, since the others may not ask for a long time."""
        if not self.is_broken and serial not in self._left:
            with Unintercepted():
                self._post(Message(serial, Status.HAS_LEFT, 0, 0))

    def _post(self, mine: Message) -> None:
        for key, earlier in list(_OPEN_ROUNDS.items()):
            if earlier.work.is_completed():
                _OPEN_ROUNDS.pop(key, None)
        copies = torch.tensor(mine, device="cpu").repeat(self._gloo.size(), 1)
        table = torch.empty_like(copies)
        # Gloo's all_gather and all_reduce form a ring, in which only its neighbours notice a death.
        posted = _Round(self._gloo.alltoall_base(table, copies, [], []), table, self._gloo)
        self._unread.append(posted)
        _OPEN_ROUNDS[id(posted)] = posted

    # These are no collectives, since the garbage collector may call `leave` between any two lines.

    def send(self, data: bytes, rank: int) -> None:
        with self._explained(), Unintercepted():
            self._gloo.send([torch.tensor([len(data)], device="cpu")], rank, 0).wait()
            self._gloo.send([torch.frombuffer(bytearray(data), dtype=torch.uint8)], rank, 0).wait()

    def receive(self, rank: int) -> bytes:
        with self._explained(), Unintercepted():
            size = torch.tensor([0], device="cpu")
            self._gloo.recv([size], rank, 0).wait()
            buffer = bytearray(int(size))
            self._gloo.recv([torch.frombuffer(buffer, dtype=torch.uint8)], rank, 0).wait()
        return bytes(buffer)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.is_broken = True
            raise lost_touch() from error
