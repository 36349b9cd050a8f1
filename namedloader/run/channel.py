"""How the loaders of several ranks talk to each other.

Each loader has a gloo group of its own, since a collective in the loop's group would be confused
with the loop's. Every message says which `iter()` it belongs to. So a rank that has left its loop,
or begun the next, is noticed, and never taken to be in step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._torch_private import Unintercepted, separate_gloo_group

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Work


class Status(IntEnum):
    HAS_BATCH = 1
    HAS_ENDED = 2
    HAS_LEFT = 3


class Message(NamedTuple):
    """What one rank says before a step."""

    serial: int  # Counts the loader's calls of iter().
    status: int
    fingerprint: int


class Channel:
    """Making one waits for the other ranks to make theirs."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.is_broken = group, False
        self._serial = 0
        self._posted: tuple[Work, torch.Tensor] | None = None  # It outlasts an interrupt.
        with self._explained():
            self._gloo = separate_gloo_group(group)

    def next_serial(self) -> int:
        self._serial, self._posted = self._serial + 1, None
        return self._serial

    def exchange(self, mine: Message) -> list[Message] | None:
        """Every rank's message for this step, or None if a rank has left the loop."""
        while True:
            with self._explained(), Unintercepted():
                work, table = self._posted = self._posted or self._post(mine)
                work.wait()
                messages, self._posted = list(map(Message._make, table.tolist())), None
            left = {each.serial for each in messages if each.status == Status.HAS_LEFT}
            present = [each.serial for each in messages if each.status != Status.HAS_LEFT]
            if mine.serial in left or max(present) > mine.serial:
                return None
            # Otherwise a rank was still closing another loop, and has yet to come to this step.
            if present.count(mine.serial) == len(messages):
                return messages

    def leave(self, serial: int) -> None:
        """Say so without waiting, since the others may not ask for a long time."""
        if not self.is_broken:
            with Unintercepted():
                self._post(Message(serial, Status.HAS_LEFT, 0))

    def _post(self, mine: Message) -> tuple[Work, torch.Tensor]:
        table = torch.zeros(self._gloo.size(), len(mine), dtype=torch.int64, device="cpu")
        table[self._gloo.rank()] = torch.tensor(mine, device="cpu")
        return self._gloo.allreduce([table]), table

    def broadcast(self, data: bytes, root: int) -> bytes:
        """The root's data."""
        with self._explained(), Unintercepted():
            size = torch.tensor([len(data)], device="cpu")
            self._gloo.broadcast(size, root).wait()
            buffer = bytearray(data if self._gloo.rank() == root else int(size))
            self._gloo.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), root).wait()
        return bytes(buffer)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.is_broken = True
            raise RuntimeError(
                "the loader has lost touch with another rank, which has died or has not come to "
                "this step within the process group's timeout. With ranks=, every rank must "
                "iterate the loader at the same points of the program."
            ) from error
