"""The interface of a pool of workers, and what its kinds share."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from ..batching.reader import Batching
from ..sources.kinds import Source
from ..state.position import Start, Task
from .delivery import Delivery

# How long a worker may take over its last task when it is stopped.
STOP_SECONDS = 5.0


@dataclass(frozen=True)
class Staffing:
    """How many workers there are, of which kind, and where their batches go."""

    count: int
    in_threads: bool
    prefetch_factor: int
    in_order: bool
    is_persistent: bool
    timeout: float
    context: Any  # A multiprocessing context, or the module.
    init_fn: Callable[[int], None] | None
    compares_streams: bool  # Whether each worker must be seen to read a share of its own.
    target: torch.device | None = None
    pins_for: torch.device | None = None

    @property
    def uses_processes(self) -> bool:
        return self.count > 0 and not self.in_threads

    @property
    def copies(self) -> int:
        """How many copies of the dataset there are, each with a position of its own."""
        return self.count if self.uses_processes else 1


class Recipe(NamedTuple):
    """The parts of a plan that a worker needs to make batches."""

    source: Source
    batching: Batching
    worker_init_fn: Callable[[int], None] | None
    compares_streams: bool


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


def shard_by_rank(source: Source) -> None:
    if isinstance(source.dataset, (IterDataPipe, MapDataPipe)):
        graph_settings.apply_sharding(
            source.dataset, source.pipe_ranks.world_size, source.pipe_ranks.rank
        )
