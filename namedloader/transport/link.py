"""The main process's end of the connection to one worker."""

from __future__ import annotations

import multiprocessing.util
import os
import pickle
import socket
import struct
import weakref
from collections import deque
from typing import ClassVar, NamedTuple

from ..tensor.arrays import ADDRESS_SPACE
from . import memory
from .channel import Channel
from .layout import new_layout_reader
from .loans import Ledger, WorkerBlocks
from .messages import STATUS_BYTES, Packet, Reply, Request
from .unpacking import Borrow, unpack


class Received(NamedTuple):
    header: object
    value: object
    error: Exception | None  # Why the value could not be unpacked.


class _Arrival(NamedTuple):
    reply: Reply
    error: Exception | None  # Why its new blocks could not be mapped.


class Link:
    """Sends requests to a worker and unpacks its replies.

    If a method raises, the record of who holds each block may be wrong, so the link must be closed.
    """

    _open: ClassVar[weakref.WeakSet[Link]] = weakref.WeakSet()

    def __init__(self, ledger: Ledger) -> None:
        ours, self.far_end = socket.socketpair()
        self.channel = Channel(ours)
        self.source = memory.new_source()
        self._blocks = WorkerBlocks(self.source, ledger)
        self.waiting: deque[_Arrival] = deque()
        self._read_layout = new_layout_reader()
        self._unlent: list[int] = []
        self._status_source = memory.new_source(holds_batches=False)
        self._status: memory.Mapping | None = None
        # A negative priority runs it at exit too, after multiprocessing has ended the workers.
        self._sweep = multiprocessing.util.Finalize(
            None, _sweep, (self.source, self._status_source), exitpriority=-1
        )
        Link._open.add(self)

    def send_status(self, numbers: tuple[int, ...]) -> None:
        """Share a few numbers that the worker can change at no cost, and that outlast its death.
        This must be the first message."""
        self._status, descriptor = self._status_source.create(0, STATUS_BYTES)
        struct.pack_into(f"{len(numbers)}q", self._status.window(), 0, *numbers)
        try:
            self.channel.send(
                pickle.dumps(self._status_source), [] if descriptor is None else [descriptor]
            )
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def status(self) -> list[int]:
        assert self._status is not None
        return memoryview(self._status.window()).cast("B").cast("q").tolist()

    def post(self, content: object) -> None:
        self.channel.post(Request(content, *self._blocks.due()).encoded())

    def read(self) -> bool:
        """Add what has arrived to `waiting` without waiting, and say whether anything had. Only
        blocks that come with descriptors are mapped at once, so that those do not stay open."""
        has_read = self.channel.read()
        while self.channel.messages:
            data, descriptors = self.channel.messages.popleft()
            reply, failure = Reply.decoded(data), None
            if descriptors:
                failure = self._blocks.open(reply.created, descriptors)
                reply = reply._replace(created=[])
            self.waiting.append(_Arrival(reply, failure))
        return has_read

    def receive(self, pins: bool) -> Received:
        """Unpack the oldest waiting reply. A fault of the batch is returned as its error, and any
        other exception, such as a signal handler's, is raised."""
        (packet, header, self._unlent, created, evicted), failure = self.waiting.popleft()
        blocks = self._blocks
        try:
            for block in evicted:
                blocks.mappings.pop(block, None)
            if created:
                failure = blocks.open(created, [])
            if failure is not None:
                return Received(header, None, failure)
            try:
                value = self._unpack(packet, self._borrow, pins)
            except Exception as error:
                if self._unpacks_on_retry(packet, pins):
                    raise
                return Received(header, None, error)
            return Received(header, value, None)
        finally:
            for block in self._unlent:
                blocks.give_back(block)

    def _unpack(self, packet: Packet, borrow: Borrow, pins: bool) -> object:
        body = self._body_of(packet)
        return unpack(body, *packet[1:], read_layout=self._read_layout, borrow=borrow, pins=pins)

    def _unpacks_on_retry(self, packet: Packet, pins: bool) -> bool:
        """A fault of the batch happens again, and an exception from a signal handler does not."""
        try:
            # The handle of a shared tensor or of a connection can be claimed only once.
            if b"multiprocessing." in bytes(self._body_of(packet)[packet.pickle_start :]):
                return False
            self._unpack(packet, self._borrow_to_copy, pins)
        except Exception:
            return False
        return True

    def _body_of(self, packet: Packet) -> bytes | memoryview:
        body = packet.body
        return self._bytes_of(body, packet.end) if isinstance(body, int) else body

    def _bytes_of(self, block: int, nbytes: int) -> memoryview:
        address = self._blocks.mappings[block].address
        return ADDRESS_SPACE[address : address + nbytes]

    def _borrow(self, sizes: dict[int, int]) -> list[memory.Window | memoryview]:
        blocks = self._blocks
        has_room = blocks.ledger.has_room(sizes.values())
        places: list[memory.Window | memoryview] = []
        for block, nbytes in sizes.items():
            if has_room and 2 * nbytes >= blocks.mappings[block].size:
                self._unlent.remove(block)
                places.append(blocks.lend(block))
            else:
                places.append(self._bytes_of(block, nbytes))
        return places

    def _borrow_to_copy(self, sizes: dict[int, int]) -> list[memory.Window | memoryview]:
        return [self._bytes_of(block, nbytes) for block, nbytes in sizes.items()]

    def close(self) -> None:
        """Batches that were lent stay valid. In a forked child, the parent's link stays open."""
        self.channel.close()
        self.far_end.close()
        self.waiting.clear()
        self._blocks.mappings.clear()
        self._status = None
        self._sweep()
        Link._open.discard(self)

    @classmethod
    def _leave_all_to_parent(cls) -> None:
        """A forked child's copies would keep workers and idle memory alive."""
        for link in list(cls._open):
            link.channel.close()
            link._blocks.mappings.clear()
            link._status = None
        cls._open.clear()


def _sweep(*sources: memory.Source) -> None:
    for source in sources:
        source.sweep()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Link._leave_all_to_parent)
