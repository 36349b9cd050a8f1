"""A worker's end of the connection. It pickles in the calling thread, so that a failure can be
sent in the place of a batch."""

from __future__ import annotations

import errno
import os
import pickle
import selectors
import socket
from collections.abc import Callable, MutableSequence
from typing import cast

from .channel import Channel, new_selector
from .loans import NewBlock
from .memory import Source
from .messages import STATUS_BYTES, Packet, Reply, Request
from .packing import pack
from .pool import Pool
from .unpacking import unpack


class HungUp(Exception):
    """The main process has closed the connection, or died."""


class WorkerEnd:
    def __init__(self, connection: socket.socket, source: Source) -> None:
        self.pool = Pool(source)
        self._channel = Channel(connection)
        self._selector = new_selector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._requests: list[Request] = []

    def receive_status(self) -> MutableSequence[int]:
        self._await_message()
        data, descriptors = self._channel.messages.popleft()
        mapping = pickle.loads(data).open(0, STATUS_BYTES, next(iter(descriptors), None))
        for descriptor in descriptors:
            os.close(descriptor)
        return cast("MutableSequence[int]", memoryview(mapping.window()).cast("B").cast("q"))

    def receive_bytes(self) -> bytearray:
        self._await_message()
        return self._channel.messages.popleft().data

    def receive(self, waits: bool = True) -> object:
        """The next request, or None if none has arrived and it may not wait."""
        channel = self._channel
        channel.read()
        if channel.ended or (waits and not self._requests):
            self._await_message()
        while channel.messages:
            request = Request.decoded(channel.messages.popleft().data)
            self.pool.take_back(request.freed, request.retired)
            self._requests.append(request)
        content = self._requests.pop(0).content if self._requests else None
        return unpack(*content) if isinstance(content, Packet) else content

    def _await_message(self) -> None:
        channel = self._channel
        while not (channel.messages or channel.ended):
            self._selector.select()
            channel.read()
        if channel.ended:
            raise HungUp

    def send(self, value: object, header: Callable[[], object]) -> None:
        """`header` is called once the value is packed. After an error, nothing has been sent."""
        try:
            self._send(value, header, self.pool)
        except OSError as error:
            # The user has more descriptors in transit than `ulimit -n` allows.
            if error.errno != errno.ETOOMANYREFS:
                raise
            self._send(value, header, None)

    def _send(self, value: object, header: Callable[[], object], into: Pool | None) -> None:
        pool = self.pool
        try:
            packet = pack(value, into)
            created = [NewBlock(block.id, block.size) for block in pool.created]
            descriptors = [b.descriptor for b in pool.created if b.descriptor is not None]
            reply = Reply(packet, header(), pool.taken_ids(), created, pool.evicted)
            self._channel.send(reply.encoded(), descriptors)
        except Exception:
            pool.roll_back()
            raise
        pool.commit()

    def close(self) -> None:
        self.pool.close()
        self._channel.close()
