"""The ways in which Windows differs, imitated with Linux's sockets."""

import errno
import multiprocessing.reduction
import os
import select
import selectors
import socket
from multiprocessing.resource_sharer import DupFd

import pytest

from namedloader import NamedDataLoader
from namedloader.transport import channel

PIPE_BYTES = 4096  # The default of CreatePipe, through which multiprocessing starts a process.


def strict_select(readers, writers, others, timeout):
    if not (readers or writers or others):
        raise OSError(10022, "An invalid argument was supplied")
    return select.select(readers, writers, others, timeout)


@pytest.fixture
def no_poll(monkeypatch):
    monkeypatch.delattr(selectors, "PollSelector")
    monkeypatch.setattr(selectors.SelectSelector, "_select", staticmethod(strict_select))


def test_waiting_on_no_sockets(no_poll):
    with channel.new_selector() as selector:
        assert selector.select(0) == selector.select(0.01) == []


@pytest.mark.timeout(30)
def test_a_worker_that_dies_before_it_takes_its_socket(no_poll, monkeypatch):
    """As one does whose script has no `__main__` guard."""
    handles, shut = [], set()

    def reduce_socket(connection):  # Like DupSocket, it keeps a copy open until the child asks.
        handles.append(DupFd(connection.fileno()))
        return os._exit, (1,)

    def receive(self, receive=channel.Channel._receive):
        if self.socket in shut:
            raise OSError(errno.ESHUTDOWN, "Cannot receive after socket shutdown")
        return receive(self)

    reducers = multiprocessing.reduction.ForkingPickler._extra_reducers
    monkeypatch.setitem(reducers, socket.socket, reduce_socket)
    monkeypatch.setattr(socket.socket, "shutdown", lambda self, how: shut.add(self))
    monkeypatch.setattr(channel.Channel, "_receive", receive)
    loader = NamedDataLoader(["x" * 10**7], num_workers=1, multiprocessing_context="forkserver")
    try:
        with pytest.raises(RuntimeError, match="exited unexpectedly"):
            list(loader)
    finally:
        multiprocessing.resource_sharer.stop()
    assert len(handles) >= 2


def test_starting_a_worker_cannot_fill_the_pipe(monkeypatch):
    """Windows keeps the pipe's other end open, so a larger write to a dead worker would hang."""
    sizes = []

    def dump(value, file, dump=multiprocessing.reduction.dump):
        start = file.tell()
        dump(value, file)
        sizes.append(file.tell() - start)

    monkeypatch.setattr(multiprocessing.reduction, "dump", dump)
    loader = NamedDataLoader(["x" * 10**6], num_workers=1, multiprocessing_context="forkserver")
    assert len(next(iter(loader))[0]) == 10**6
    _, process_bytes = sizes  # The first part is Python's own, and is read before the script runs.
    assert process_bytes < PIPE_BYTES // 2
