"""What crosses the socket between the main process and a worker.

Messages are encoded without their classes, whose names take longer to pickle than all the fields.
"""

from __future__ import annotations

import pickle
from typing import NamedTuple

from .loans import NewBlock

IN_BODY = -1
STATUS_BYTES = 64


class Packet(NamedTuple):
    """A value, taken apart. Its body holds the small segments and then the pickle."""

    body: bytes | int  # Or the id of the block that holds it.
    pickle_start: int
    end: int
    layout: bytes  # Empty if there are no tensors.
    blocks: list[int]  # For each segment, the id of its own block, or IN_BODY.


class Request(NamedTuple):
    """From the main process."""

    content: object  # A Packet, or data with no tensors in it, which needs none.
    freed: list[int]  # Blocks that the worker may use again.
    retired: list[int]  # Blocks that it must drop.

    def encoded(self) -> bytes:
        return pickle.dumps(self[:], 5)

    @classmethod
    def decoded(cls, data: bytearray) -> Request:
        return cls._make(pickle.loads(data))


class Reply(NamedTuple):
    """From a worker."""

    packet: Packet
    header: object  # Plain data about the packet, which arrives even if that cannot be unpacked.
    taken: list[int]  # The blocks that are now with the main process.
    created: list[NewBlock]  # Those of them that it has yet to open.
    evicted: list[int]  # Blocks that the worker has dropped.

    def encoded(self) -> bytes:
        return pickle.dumps((self.packet[:], *self[1:]), 5)

    @classmethod
    def decoded(cls, data: bytearray) -> Reply:
        packet, *rest = pickle.loads(data)
        return cls(Packet._make(packet), *rest)
