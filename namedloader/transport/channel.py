"""Messages over a socket between the main process and one worker.

No lock is shared between processes and each end sees the other's death as the end of the stream,
so a killed process leaves nobody waiting.
"""

from __future__ import annotations

import array
import contextlib
import errno
import os
import queue
import selectors
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_MOST_DESCRIPTORS = 64

# The size of a message, and whether descriptors come with it.
_PREFIX = struct.Struct("=Q?")
_CHUNK_BYTES = 1 << 16
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_CONTROL_BYTES = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS) if hasattr(socket, "CMSG_SPACE") else 0
_TRUNCATED = int(getattr(socket, "MSG_CTRUNC", 0))
_PEER_GONE = (
    errno.EPIPE,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.ESHUTDOWN,  # Windows gives this after `hang_up`.
    errno.EPROTOTYPE,  # macOS gives this or the next while the other end is closing.
    errno.ENOTCONN,
)


class Message(NamedTuple):
    data: bytearray
    descriptors: list[int]


class _SelectSelector(selectors.SelectSelector):
    """For Windows, whose `select` refuses to wait on no sockets, as when every worker has died."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.get_map() or timeout is None:
            return super().select(timeout)
        time.sleep(max(timeout, 0))
        return []


def new_selector() -> selectors.BaseSelector:
    # Unlike epoll, poll takes no descriptor that a fork would share.
    selector: selectors.BaseSelector = getattr(selectors, "PollSelector", _SelectSelector)()
    return selector


class Channel:
    """One end of the socket. It frames messages, and the descriptors that go with them."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 18)
        if connection.family in (socket.AF_INET, socket.AF_INET6):  # A pair on Windows.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.messages: deque[Message] = deque()
        self.ended = False
        self._unread = bytearray()
        self._descriptors: deque[list[int]] = deque()
        self._backlog: deque[memoryview] = deque()
        self._backlog_grew: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._sender: threading.Thread | None = None

    def read(self) -> bool:
        """Add what has arrived to `messages` without waiting, and say whether anything had."""
        try:
            data = self._receive()
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _PEER_GONE:  # Such as the TimeoutError of a signal handler.
                raise
            data = b""
        if not data:
            self.ended = True
            return False
        unread = self._unread
        unread += data
        while len(unread) >= _PREFIX.size:
            size, has_descriptors = _PREFIX.unpack_from(unread)
            end = _PREFIX.size + size
            if len(unread) < end:
                break
            descriptors = self._descriptors.popleft() if has_descriptors else []
            self.messages.append(Message(unread[_PREFIX.size : end], descriptors))
            del unread[:end]
        return True

    def _receive(self) -> bytes:
        if not _CONTROL_BYTES:
            return self.socket.recv(_CHUNK_BYTES)
        data, control, flags, _ = self.socket.recvmsg(_CHUNK_BYTES, _CONTROL_BYTES, _CLOSE_ON_EXEC)
        if control or flags & _TRUNCATED:  # One call never returns those of two messages.
            self._descriptors.append(list(array.array("i", control[0][2] if control else b"")))
        return data

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        """Send, waiting for room. An OSError means that nothing was sent."""
        self._send_all(_PREFIX.pack(len(message), bool(descriptors)) + message, descriptors)

    def post(self, message: bytes) -> None:
        """Send without ever waiting: the other end may itself be waiting for us to read."""
        if self.ended:
            return
        data = _PREFIX.pack(len(message), False) + message
        # While there is a backlog, only its thread sends. So no lock is needed.
        sent = 0 if self._backlog else self._send_some(data)
        if sent < len(data):
            self._backlog.append(memoryview(data)[sent:])
            self._backlog_grew.put(True)
            if self._sender is None:
                sender = threading.Thread(target=self._send_backlog, daemon=True)
                sender.start()
                self._sender = sender

    def _send_backlog(self) -> None:
        while self._backlog_grew.get() and not self.ended:
            self._send_all(self._backlog[0], ())
            self._backlog.popleft()

    def _send_all(self, data: bytes | memoryview, descriptors: Sequence[int]) -> None:
        sent = self._send_some(data, descriptors)
        while sent < len(data) and not self.ended:
            self._wait_for_room()
            sent += self._send_some(memoryview(data)[sent:], () if sent else descriptors)

    def _send_some(self, data: bytes | memoryview, descriptors: Sequence[int] = ()) -> int:
        try:
            if not descriptors:
                return self.socket.send(data, _NO_SIGNAL)
            control = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            return self.socket.sendmsg([data], [control], _NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno not in _PEER_GONE:
                raise
            self.ended = True
            return len(data)

    def _wait_for_room(self) -> None:
        with new_selector() as selector:
            selector.register(self.socket, selectors.EVENT_WRITE)
            selector.select(1)

    def hang_up(self) -> None:
        """End the stream for both processes, and wake whoever waits on it."""
        self.ended = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Let go of this process's descriptors. In a forked child, the parent's stream goes on."""
        self.ended = True
        sender = self._sender
        if sender is not None and sender is not threading.current_thread() and sender.is_alive():
            self._backlog_grew.put(False)
            sender.join()
        self.socket.close()
        while self.messages:
            self._descriptors.append(self.messages.pop().descriptors)
        while self._descriptors:
            for descriptor in self._descriptors.pop():
                os.close(descriptor)
