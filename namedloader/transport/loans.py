"""The main process's side of the workers' blocks.

A block goes back to its worker only after the last storage over it has died, and never if the
process forked in the meantime, since the child may still be reading it.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from typing import Any

from .memory import Mapping, Source, shortage

# Beyond those in flight. A user who keeps more gets copies, so that workers never run dry.
_SPARE_BATCHES = 16
_SPARE_BYTES = 1 << 30
# For all iterators together. Linux allows a process 65,530 mappings.
_MOST_MAPPINGS = 8192

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    # Twice, because another thread may take a loan between the first hook and the fork.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class WorkerBlocks:
    """The mapped blocks of one worker, and the ids that are due to go back to it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.mappings: dict[int, Mapping] = {}
        self._freed: deque[int] = deque()
        self._retired: deque[int] = deque()

    def open(self, created: list[tuple[int, int]], descriptors: list[int]) -> None:
        failure = None
        for i, (block, size) in enumerate(created):
            descriptor = descriptors[i] if i < len(descriptors) else None
            try:
                self.mappings[block] = self.source.open(block, size, descriptor)
            except OSError as error:
                failure = shortage(size, error)
            finally:
                if descriptor is not None:
                    os.close(descriptor)
        if failure is not None:
            raise failure

    def give_back(self, block: int, reusable: bool = True) -> None:
        if reusable and block in self.mappings:
            self._freed.append(block)
        else:
            self.mappings.pop(block, None)
            self._retired.append(block)

    def due(self) -> tuple[list[int], list[int]]:
        """The blocks that the worker may use again, and those that it must drop."""
        return _drained(self._freed), _drained(self._retired)


def _drained(queue: deque[int]) -> list[int]:
    return [queue.popleft() for _ in range(len(queue))] if queue else []


class _Loan(weakref.ref[Any]):
    __slots__ = ("block", "forks", "owner", "size")
    owner: WorkerBlocks
    block: int
    size: int
    forks: int


class Ledger:
    """The loans of one iterator."""

    def __init__(self, batches_in_flight: int) -> None:
        self._in_flight = batches_in_flight
        self._loans: dict[int, _Loan] = {}
        self._bytes = 0
        self._lock = threading.Lock()  # The pin thread lends while the main thread settles.
        # Filled by a callback that runs no Python, so it cannot swallow a KeyboardInterrupt.
        self._ended: deque[_Loan] = deque()

    def has_room(self, blocks: int, nbytes: int) -> bool:
        """Whether a batch with this many large fields and bytes may be lent."""
        self.settle()
        return (
            len(self._loans) < (self._in_flight + _SPARE_BATCHES) * blocks
            and self._bytes < max(_SPARE_BYTES, (self._in_flight + 2) * nbytes)
            and len(Mapping.live) < _MOST_MAPPINGS
        )

    def lend(self, owner: WorkerBlocks, block: int) -> Any:
        """A buffer over the block, whose death ends the loan."""
        mapping = owner.mappings[block]
        window = mapping.window()
        loan = _Loan(window, self._ended.append)
        loan.owner, loan.block, loan.size, loan.forks = owner, block, mapping.size, _forks
        with self._lock:
            self._loans[id(loan)] = loan
            self._bytes += loan.size
        return window

    def settle(self) -> None:
        if not self._ended:
            return
        with self._lock:
            while self._ended:
                loan = self._ended.popleft()
                del self._loans[id(loan)]
                self._bytes -= loan.size
                loan.owner.give_back(loan.block, reusable=loan.forks == _forks)
