"""A worker's end of the transport.

Torch's own loop runs here, with one object in place of its two queues and its event. Batches are
pickled in the loop's thread, so a failure can be sent in their place.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import queue
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from .._torch_private import ExceptionWrapper, is_batch, keep_collation_private, task_indices
from .arguments import Arguments
from .channel import Channel, new_selector
from .failures import SentFailure, unsendable_field, without_unsendable_attributes
from .memory import Source
from .packing import pack, unpack
from .pool import Pool

# Takes the indices of a task, and says which samples it was for.
Describe = Callable[[Any], str]

_SHORT_WAIT_SECONDS = 0.0007
_SHORT_TASK_SECONDS = 0.0004
_CAN_YIELD = hasattr(os, "sched_yield")


class WorkerEnd:
    current: WorkerEnd

    def __init__(self, connection: socket.socket, source: Source, describe: Describe) -> None:
        self.pool = Pool(source)
        self.indices: Any = None
        self._describe = describe
        self._channel = Channel(connection)
        self._selector = new_selector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._is_busy = False
        self._task_began = 0.0
        self._tasks: deque[Any] = deque()
        self._warned: set[str] = set()
        self._warnings: list[tuple[str, str]] = []

    def warn(self, key: str, text: str) -> None:
        """Show a warning in the main process, where the user's filters are."""
        if key not in self._warned:
            self._warned.add(key)
            self._warnings.append((key, text))

    def _wait(self, timeout: float | None) -> None:
        start = time.perf_counter()
        # While tasks are this short and frequent, being woken costs more than the wait.
        spins = self._is_busy and start - self._task_began < _SHORT_TASK_SECONDS
        while spins and time.perf_counter() - start < _SHORT_WAIT_SECONDS:
            os.sched_yield()
            if self._channel.read() or self._channel.ended:
                return
        is_ready = self._selector.select(timeout)
        self._is_busy = _CAN_YIELD and time.perf_counter() - start < _SHORT_WAIT_SECONDS
        if not is_ready:
            raise queue.Empty
        self._channel.read()

    def first_message(self) -> bytearray | None:
        while not (self._channel.messages or self._channel.ended):
            self._wait(None)
        return None if self._channel.ended else self._channel.messages.popleft()[0]

    def get(self, timeout: float | None = None) -> Any:
        channel = self._channel
        while channel.read():  # To the end, so that a hang-up is seen before the tasks ahead of it.
            pass
        while not channel.ended:
            while channel.messages:
                freed, retired, task, packet = pickle.loads(channel.messages.popleft()[0])
                self.pool.take_back(freed, retired)
                self._tasks.append(task if packet is None else unpack(*packet))
            if self._tasks:
                task = self._tasks.popleft()
                self.indices, self._task_began = task_indices(task), time.perf_counter()
                return task
            self._wait(timeout)
        return None

    def is_set(self) -> bool:
        return self._channel.ended

    def put(self, result: tuple[Any, Any]) -> None:
        task, data = result
        if isinstance(data, ExceptionWrapper):
            self._send_failure(task, data, "")
            return
        try:
            self._send_batch(task, data)
        except Exception:
            failure = ExceptionWrapper(where="in a DataLoader worker process, sending a batch")
            self._send_failure(task, failure, unsendable_field(data))

    def _send_failure(self, task: Any, failure: ExceptionWrapper, note: str) -> None:
        self.pool.roll_back()
        self._send(task, SentFailure(failure, note + self._describe(self.indices)), False, None)

    def _send_batch(self, task: Any, data: Any) -> None:
        try:
            self._send(task, data, is_batch(task, data), self.pool)
        except Exception as error:
            self.pool.roll_back()
            # ETOOMANYREFS: the user has more descriptors in transit than `ulimit -n` allows.
            if getattr(error, "errno", None) != errno.ETOOMANYREFS:
                cleaned = without_unsendable_attributes(data, self.warn)
                if cleaned is data:
                    raise
                data = cleaned
            self._send(task, data, True, None)

    def _send(self, task: Any, data: Any, is_batch: bool, pool: Pool | None) -> None:
        packet = pack(data, pool)
        created = self.pool.created
        news = [(block.id, block.size) for block in created], self.pool.evicted
        warnings = self._warnings if is_batch else None
        header = pickle.dumps((task, packet, self.pool.taken_ids(), *news, warnings), 5)
        self._channel.send(header, [b.descriptor for b in created if b.descriptor is not None])
        self.pool.commit()
        if warnings:
            self._warnings = []

    def cancel_join_thread(self) -> None:
        """There is no thread."""

    def close(self) -> None:
        self.pool.close()
        self._channel.close()


def work(
    connection: socket.socket, source: Source, describe: Describe, given: Arguments | None
) -> None:
    """The main function of a worker. In torch's arguments, `WorkerEnd` stands for its instance."""
    end = WorkerEnd.current = WorkerEnd(connection, source, describe)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(end):
        loop, args = _received_arguments(end) if given is None else given.value
        keep_collation_private()
        loop(*[end if arg is WorkerEnd else arg for arg in args])


def _received_arguments(end: WorkerEnd) -> Any:
    pickled = end.first_message()
    try:
        return pickle.loads(pickled or b"")
    except Exception:
        where = "in a DataLoader worker process, unpickling the dataset"
        return _refuse_tasks, (end, ExceptionWrapper(where=where))


def _refuse_tasks(end: WorkerEnd, failure: ExceptionWrapper) -> None:
    while (task := end.get()) is not None:
        end.indices = None
        end.put((task[0], failure) if isinstance(task, tuple) else (task, None))
