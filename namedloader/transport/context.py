"""The main process's end of the transport, shaped as a multiprocessing context.

Torch's iterator asks a context for a result queue, an event, and then a task queue and a process
for each worker. Answering with these objects leaves ordering, timeouts and shutdown to torch.
"""

from __future__ import annotations

import multiprocessing.util
import os
import pickle
import queue
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from .._torch_private import ExceptionWrapper, task_indices
from . import memory
from .arguments import Arguments
from .channel import Channel, new_selector
from .loans import Ledger, WorkerBlocks
from .packing import pack, unpack
from .worker import Describe, WorkerEnd, work

# Takes a batch and the warnings, as (key, text), that were raised while it was made.
Wrap = Callable[[Any, list[tuple[str, str]]], Any]
_EXIT_SECONDS = 2


class _Queue:
    """Torch calls these while it shuts down. `Transport.close` does the work, afterwards."""

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass


class Link(_Queue):
    """The connection to one worker. To torch, it is that worker's task queue."""

    def __init__(self, ledger: Ledger) -> None:
        ours, self.far_end = socket.socketpair()
        self.channel = Channel(ours)
        self.blocks = WorkerBlocks(memory.new_source())
        self.process: Any = None
        self.dismissed = False
        self._ledger = ledger
        # A negative priority runs it at exit too, after multiprocessing has ended the workers.
        self.sweep = multiprocessing.util.Finalize(None, self.blocks.source.sweep, exitpriority=-1)

    def put(self, task: Any) -> None:
        self.dismissed = task is None
        if self.channel.ended:
            return
        indices = task_indices(task)
        if type(indices) is int or (type(indices) is list and set(map(type, indices)) <= _SIMPLE):
            packet = None
        else:  # Indices may be tensors, or anything else.
            task, packet = None, pack(task, None)
        self._ledger.settle()
        self.channel.post(pickle.dumps((*self.blocks.due(), task, packet), 5))

    def receive(self, wrap: Wrap) -> tuple[Any, Any]:
        message, descriptors = self.channel.messages.popleft()
        task, (body, *layout), unlent, created, evicted, warnings = pickle.loads(message)
        blocks, mappings = self.blocks, self.blocks.mappings

        def borrow(fields: list[tuple[int, int]]) -> list[Any]:
            has_room = self._ledger.has_room(len(fields), sum(nbytes for _, nbytes in fields))
            places = []
            for block, nbytes in fields:
                if has_room and 2 * nbytes >= mappings[block].size:
                    places.append(self._ledger.lend(blocks, block))
                    unlent.remove(block)
                else:
                    places.append(mappings[block].address)
            return places

        try:
            for block in evicted:
                mappings.pop(block, None)
            if created:
                blocks.open(created, descriptors)
            if type(body) is int:
                body = mappings[body].window()
            data = unpack(body, *layout, borrow=borrow)
        except Exception:
            return task, ExceptionWrapper(where="in the main process, receiving a batch")
        finally:
            for block in unlent:
                blocks.give_back(block)
        return task, data if warnings is None else wrap(data, warnings)

    def release(self) -> None:
        self.channel.close()
        self.far_end.close()
        self.blocks.mappings.clear()


_SIMPLE = {int, str, type(None)}


class Results(_Queue):
    """What all workers send, in the order of arrival."""

    def __init__(self, wrap: Wrap) -> None:
        self.links: list[Link] = []
        self._wrap = wrap
        self._selector = new_selector()
        self._readable: list[Link] = []
        self._current: Link | None = None
        self._stopped = threading.Event()

    def add(self, link: Link) -> None:
        self.links.append(link)
        self._selector.register(link.channel.socket, selectors.EVENT_READ, link)

    def get(self, timeout: float) -> tuple[Any, Any]:
        deadline = time.monotonic() + timeout
        while not self._stopped.is_set():
            link = self._current
            if link is not None and link.channel.messages:
                return link.receive(self._wrap)
            # One link at a time, so that few descriptors are open at once.
            if self._readable:
                link = self._current = self._readable.pop()
                if not link.channel.read() and link.channel.ended and self._has_died(link):
                    break  # Torch looks for dead workers when it gets nothing.
            elif not self._wait(max(deadline - time.monotonic(), 0)):
                break
        raise queue.Empty

    def _wait(self, timeout: float) -> bool:
        if not self._selector.get_map():
            return self._stopped.wait(timeout)
        self._readable = [key.data for key, _ in self._selector.select(timeout)]
        return bool(self._readable)

    def _has_died(self, link: Link) -> bool:
        self._selector.unregister(link.channel.socket)
        if link.dismissed or self._stopped.is_set():
            return False
        link.process.join(_EXIT_SECONDS)
        if link.process.is_alive():  # It has left its loop, but one of its threads lingers.
            link.process.kill()
            link.process.join()
        return True

    def put(self, _: Any) -> None:
        """Torch does this only at shutdown, to wake its pin thread."""
        self.hang_up()

    def hang_up(self) -> None:
        self._stopped.set()
        for link in self.links:
            link.channel.hang_up()

    def release(self) -> None:
        self._selector.close()  # It is in a cycle, which would hold each process's descriptors.


class DoneEvent:
    def __init__(self, results: Results) -> None:
        self._results, self._is_set = results, False

    def set(self) -> None:
        self._is_set = True
        self._results.hang_up()

    def is_set(self) -> bool:
        return self._is_set


class WorkerProcess:
    """A process that finishes setting up its link once it has started."""

    daemon = True

    def __init__(self, link: Link, arguments: Arguments) -> None:
        self._link = link
        self._pending = [arguments]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link.process, name)

    def start(self) -> None:
        arguments = self._pending.pop()
        self._link.process.start()
        self._link.far_end.close()
        if arguments.pickled is not None:
            self._link.channel.post(arguments.pickled)


class Transport:
    _open: ClassVar[weakref.WeakSet[Transport]] = weakref.WeakSet()

    def __init__(self, context: Any, in_flight: int, wrap: Wrap, describe: Describe) -> None:
        self._context, self._describe = context, describe
        self._ledger = Ledger(in_flight)
        self._results = Results(wrap)
        self._has_given_results = False
        self.is_inherited = False
        Transport._open.add(self)

    def Queue(self) -> Results | Link:
        if not self._has_given_results:
            self._has_given_results = True
            return self._results
        self._results.add(Link(self._ledger))
        return self._results.links[-1]

    def Event(self) -> DoneEvent:
        return DoneEvent(self._results)

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> WorkerProcess:
        link = self._results.links[-1]
        marked = [WorkerEnd if isinstance(arg, (_Queue, DoneEvent)) else arg for arg in args]
        arguments = Arguments((target, marked), self._context)
        link.process = self._context.Process(
            target=work,
            args=(link.far_end, link.blocks.source, self._describe, arguments),
            daemon=True,
        )
        return WorkerProcess(link, arguments)

    def close(self) -> None:
        """Loans outlive this."""
        Transport._open.discard(self)
        self._results.hang_up()
        for link in self._results.links:
            if link.process is not None and link.process.is_alive():  # The iterator did not start.
                link.process.kill()
                link.process.join()
            link.release()
            link.sweep()
        self._results.release()

    @classmethod
    def _abandon_all(cls) -> None:
        """In a forked child, whose copies would keep workers and idle memory alive."""
        for transport in list(cls._open):
            transport.is_inherited = True
            for link in transport._results.links:
                link.channel.close()
                link.blocks.mappings.clear()
        cls._open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Transport._abandon_all)
