"""The main process's side of the workers' blocks.

A block goes back to its worker only after the last storage over it has died, and never if the
process forked in the meantime, since the child may still be reading it.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from .memory import Mapping, Source, Window, shortage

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


class NewBlock(NamedTuple):
    id: int
    size: int


class _Loan(weakref.ref[Window]):
    __slots__ = ("block", "forks", "size")
    block: int
    size: int
    forks: int


class Ledger:
    """The loans from all workers of one iterator."""

    def __init__(self, batches_in_flight: int) -> None:
        self._in_flight = batches_in_flight
        self.loans: dict[int, _Loan] = {}

    def has_room(self, sizes: Collection[int]) -> bool:
        """Whether a batch may be lent whose large fields have these sizes."""
        held = [loan.size for loan in self.loans.copy().values() if loan() is not None]
        return (
            len(held) < (self._in_flight + _SPARE_BATCHES) * len(sizes)
            and sum(held) < max(_SPARE_BYTES, (self._in_flight + 2) * sum(sizes))
            and len(Mapping.live) < _MOST_MAPPINGS
        )


class WorkerBlocks:
    """The mapped blocks of one worker, and the ids that are due to go back to it.

    One thread may lend while another collects what is due. Neither takes a lock, which an
    interrupt could leave held.
    """

    def __init__(self, source: Source, ledger: Ledger) -> None:
        self.source, self.ledger = source, ledger
        self.mappings: dict[int, Mapping] = {}
        self._freed: deque[int] = deque()
        self._retired: deque[int] = deque()
        # Filled by a callback that runs no Python, so it cannot swallow a KeyboardInterrupt.
        self._ended: deque[_Loan] = deque()

    def open(self, created: list[NewBlock], descriptors: list[int]) -> RuntimeError | None:
        """Map new blocks and close their descriptors. Return the error if the system refuses."""
        failure = None
        for i, (block, size) in enumerate(created):
            descriptor = descriptors[i] if i < len(descriptors) else None
            try:
                self.mappings[block] = self.source.open(block, size, descriptor)
            except OSError as error:
                # Mapping memory fails with a code and never times out, so this is a handler's.
                if error.errno is None or isinstance(error, TimeoutError):
                    raise
                failure = shortage(size, error)
            finally:
                if descriptor is not None:
                    os.close(descriptor)
        return failure

    def lend(self, block: int) -> Window:
        """A buffer over the block, whose death ends the loan."""
        mapping = self.mappings[block]
        window = mapping.window()
        loan = _Loan(window, self._ended.append)
        loan.block, loan.size, loan.forks = block, mapping.size, _forks
        self.ledger.loans[id(loan)] = loan
        return window

    def give_back(self, block: int, reusable: bool = True) -> None:
        if reusable and block in self.mappings:
            self._freed.append(block)
        else:
            self.mappings.pop(block, None)
            self._retired.append(block)

    def due(self) -> tuple[list[int], list[int]]:
        """The blocks that the worker may use again, and those that it must drop."""
        while self._ended:
            loan = self.ledger.loans.pop(id(self._ended.popleft()))
            self.give_back(loan.block, reusable=loan.forks == _forks)
        return _drained(self._freed), _drained(self._retired)


def _drained(queue: deque[int]) -> list[int]:
    return [queue.popleft() for _ in range(len(queue))] if queue else []
