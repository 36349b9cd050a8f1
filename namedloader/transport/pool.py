"""A worker's blocks of shared memory.

A block is free, taken for the batch being made, or with the main process. It becomes free again
only when the main process says so. The pool never waits: with no block free, it makes one.
"""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..limits import LARGE_BYTES
from ..tensor.arrays import tensor_over
from .memory import Mapping, Source, shortage

_MOST_FIELD_BLOCKS = 32
_SMALLEST_STEP = 1 << 14
_LOOSEST_FIT = 8
_IDLE_BATCHES = 16


@dataclass(slots=True, eq=False)
class Block:
    id: int
    size: int
    mapping: Mapping
    descriptor: int | None
    last_used: int = 0


def size_class(nbytes: int) -> int:
    """Four classes to each power of two."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), _SMALLEST_STEP)
    return -(-nbytes // step) * step


class Pool:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._ids = itertools.count()
        self._batches = 0
        self._free: list[Block] = []
        self._taken: dict[int, Block] = {}  # By address.
        self._away: dict[int, Block] = {}  # By id.
        # What the main process has yet to be told.
        self.created: list[Block] = []
        self.evicted: list[int] = []

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        """A contiguous tensor that can be sent without a copy."""
        if nbytes < LARGE_BYTES or len(self._taken) >= _MOST_FIELD_BLOCKS:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return tensor_over(self.take(nbytes).mapping.window(), dtype, shape)

    def block_with(self, address: int, nbytes: int) -> Block | None:
        """A block that starts with these bytes, unless the batch has too many blocks."""
        block = self._taken.get(address)
        if block is None and len(self._taken) < _MOST_FIELD_BLOCKS:
            block = self.take(nbytes)
            ctypes.memmove(block.mapping.address, address, nbytes)
        return block

    def take(self, nbytes: int) -> Block:
        block, limit = None, nbytes * _LOOSEST_FIT
        for free in self._free:  # Among equals the latest wins, so that spare ones fall idle.
            if nbytes <= free.size <= limit:
                block, limit = free, free.size
        if block is None:
            block = self._create(size_class(nbytes))
        else:
            self._free.remove(block)
        self._taken[block.mapping.address] = block
        return block

    def _create(self, size: int) -> Block:
        # The new block can do the work of a somewhat smaller one, so the two need not add up.
        outgrown = [block for block in self._free if size // _LOOSEST_FIT < block.size < size]
        if outgrown:
            self._evict(max(outgrown, key=lambda block: block.size))
        number = next(self._ids)
        try:
            block = Block(number, size, *self._source.create(number, size))
        except OSError as error:
            raise shortage(size, error) from error
        self.created.append(block)
        return block

    def _evict(self, block: Block) -> None:
        self._free.remove(block)
        self.evicted.append(block.id)

    def taken_ids(self) -> list[int]:
        return [block.id for block in self._taken.values()]

    def commit(self) -> None:
        """The batch has been sent, with news of the created and evicted blocks."""
        self._batches += 1
        for block in self._taken.values():
            self._away[block.id] = block
        self._taken.clear()
        self._close_descriptors()
        self.evicted = []
        while self._free and self._batches - self._free[0].last_used > _IDLE_BATCHES:
            self._evict(self._free[0])

    def roll_back(self) -> None:
        """No block of the batch will be sent."""
        for block in self._taken.values():
            if block in self.created:
                self._source.forget(block.id)
            else:
                self._free.append(block)
        self._taken.clear()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        while self.created:
            descriptor = self.created.pop().descriptor
            if descriptor is not None:
                os.close(descriptor)

    def take_back(self, freed: Iterable[int], retired: Iterable[int]) -> None:
        for number in freed:
            block = self._away.pop(number)
            block.last_used = self._batches
            self._free.append(block)
        for number in retired:
            del self._away[number]

    def close(self) -> None:
        self.roll_back()
        for number in self._away:
            self._source.forget(number)
