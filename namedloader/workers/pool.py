"""The interface of a pool of workers, and what its kinds share."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from ..ranks import process_group
from ..read.records import Delivery, Start
from ..resume.position import Task

# How long a worker may take over its last task when it is stopped.
STOP_SECONDS = 5.0


class Activity(NamedTuple):
    """What a worker is doing. `task` and `place` are those of its status."""

    label: str
    task: int
    place: int
    stack: str = ""


class Workers:
    """A pool that answers tasks. After an interrupt of anything but `wait`, it must be closed."""

    def begin(self, starts: list[Start]) -> None:
        raise NotImplementedError

    def submit(self, worker: int, task: Task) -> None:
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        """Until there may be something to collect."""
        raise NotImplementedError

    def collect(self) -> list[Delivery]:
        raise NotImplementedError

    def activity(self, worker: int) -> Activity:
        raise NotImplementedError

    def processes(self) -> list[BaseProcess]:
        return []

    def wake(self) -> None:
        """End a `wait` in another thread, before closing."""

    def close(self) -> None:
        pass


class Mailbox:
    """Deliveries from other threads. Waiting takes none, so an interrupt there loses none."""

    def __init__(self) -> None:
        self._deliveries: deque[Delivery] = deque()
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def put(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        self.wake()

    def wake(self) -> None:
        self._signals.put(None)

    def wait(self, seconds: float) -> None:
        if not self._deliveries:
            with contextlib.suppress(queue.Empty):
                self._signals.get(timeout=seconds)

    def take_all(self) -> list[Delivery]:
        while not self._signals.empty():
            self._signals.get()
        return [self._deliveries.popleft() for _ in range(len(self._deliveries))]


def shard_by_rank(dataset: object) -> None:
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        rank, world_size = process_group()
        graph_settings.apply_sharding(dataset, world_size, rank)
