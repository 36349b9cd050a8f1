"""Reads a map-style dataset for the lanes of one worker.

A range's records are positions in the pass's order of the dataset. They are read in blocks, each
under its own seed, and a resume reads the blocks of the held samples again. If the dataset has a
state of its own, each such block is read under the state that the dataset had the first time.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..foreign.transforms import TransformSeeder
from ..foreign.wrappers import state_holder
from ..rng.generators import derived
from ..state.lane_position import BlockState, FilePlace, Held, Lanes, Range, SourcePlace
from ..state.own_state import OwnState, own_state
from .calls import Calls
from .concurrent_rows import row_reader
from .corpus import SOURCE_SHIFT
from .division import shuffled
from .host import Host
from .kinds import CorpusSource
from .ranges import BadSample, Passes, RangeCursor, RangeSource, seeding
from .samples import Item, LazyIndices
from .status import READING

# Computing a permutation costs about the same for a few positions as for this many.
_SHUFFLED_AT_ONCE = 2048
# Under `concurrent_reads=`, the reads of so many rows begin before a lane needs them.
_ROWS_AHEAD = 64


class Block(NamedTuple):
    pass_number: int
    first: int
    keys: list[Any]


class RowSource(RangeSource):
    """:param calls: the concurrent reads, which all map-style sources of a corpus share."""

    def __init__(
        self, passes: Passes, source: CorpusSource, host: Host, lanes: Lanes, calls: Calls | None
    ) -> None:
        super().__init__(passes)
        self._corpus, dataset = source.corpus, source.corpus.sources[passes.number]
        self._rows, self._chosen = row_reader(dataset, host, calls, goes_on=True), lanes.keys
        self._transforms = TransformSeeder(dataset)
        self._seed = passes.seed if source.seeds_reads else None
        # Threads share one dataset, so no state describes a block of one thread.
        self._holder = state_holder(dataset) if source.seeds_reads else None
        self.has_own_state = self._holder is not None
        self.reads_ahead = calls is not None and source.state_holder is None
        self._states: dict[tuple[int, int], OwnState] = {}
        for position in lanes.positions.values():
            self.adopt(position.block_states)

    def adopt(self, states: Sequence[BlockState]) -> None:
        self._states |= {
            each[1:3]: each.state for each in states if each.source == self.passes.name
        }

    def cursor(self, lane: int, place: SourcePlace) -> RowCursor:
        return RowCursor(self, lane, place)

    def close(self) -> None:
        self._rows.close()

    def blocks(self, pass_number: int, firsts: Sequence[int]) -> list[Block]:
        width, length = self.passes.width, self.passes.length
        spans = [range(first, min(first + width, length)) for first in firsts]
        positions = list(itertools.chain.from_iterable(spans))
        if self._chosen is None:
            keys = shuffled(positions, length, self.passes.order_seed(pass_number)).tolist()
        elif isinstance(self._chosen, np.ndarray):
            keys = self._chosen[positions].tolist()
        else:
            keys = [self._chosen[position] for position in positions]
        rest = iter(keys)
        return [Block(pass_number, s.start, list(itertools.islice(rest, len(s)))) for s in spans]

    def expect(self, block: Block) -> None:
        self._rows.expect(block[:2], block.keys)

    def read(self, block: Block) -> list[Item | BadSample]:
        number, (pass_number, first, keys) = self.passes.number, block
        first_index = number << SOURCE_SHIFT
        indices = LazyIndices(functools.partial(self._corpus.index_of, number), keys)
        places = [first_index + k if type(k) is int and k >= 0 else READING for k in keys]
        seed = None if self._seed is None else derived(self._seed, pass_number, first)
        with seeding(self._transforms, seed), self._own_state(block):
            read = self._rows.read_each(block[:2], keys, indices, places)
        if read.error is not None:
            raise read.error
        failures = read.failures or {}
        return [
            BadSample(key, failures[at])
            if at in failures
            else (sample, number, key, (pass_number, 0, first + at, 0))
            for at, (sample, key) in enumerate(zip(read.samples, keys, strict=True))
        ]

    @contextlib.contextmanager
    def _own_state(self, block: Block) -> Iterator[None]:
        now, then = own_state(0, source=self._holder), self._states.get(block[:2])
        if then is None or not isinstance(now, OwnState):
            self._states |= {block[:2]: now} if isinstance(now, OwnState) else {}
            yield
            return
        then.load_into("source", self._holder)
        try:
            yield
        finally:
            now.load_into("source", self._holder)

    def block_states(self, needed: Collection[tuple[int, int]]) -> list[BlockState]:
        width, name = self.passes.width, self.passes.name
        blocks = sorted({(number, row - row % width) for number, row in needed})
        return [
            BlockState(name, *each, self._states[each]) for each in blocks if each in self._states
        ]

    def keep_states(self, states: Sequence[BlockState]) -> None:
        self._states = {}
        self.adopt(states)

    def made_again(self, held: Sequence[Held]) -> list[Item]:
        width, found = self.passes.width, dict[tuple[int, int], Item | BadSample]()
        for each in held:
            if (each.pass_number, each.record) not in found:
                (block,) = self.blocks(each.pass_number, [each.record - each.record % width])
                rows = enumerate(self.read(block), block.first)
                found |= {(each.pass_number, row): item for row, item in rows}
        return [good(found[each.pass_number, each.record]) for each in held]


def good(item: Item | BadSample) -> Item:
    if isinstance(item, BadSample):
        try:
            raise item
        finally:  # The traceback refers to this frame, and so would keep the loader.
            del item
    return item


class RowCursor(RangeCursor):
    def __init__(self, source: RowSource, lane: int, place: SourcePlace) -> None:
        super().__init__(source.passes, lane, place)
        self._source = source
        self._blocks: Iterator[tuple[Block, Sequence[int]]] | None = None  # Of the first range.
        self._coming = deque[tuple[Block, Sequence[int]]]()
        self._waiting: list[tuple[int, Item | BadSample]] = []  # By position, last first.
        self._next = 0  # The position from which the first range is left.

    def next(self) -> Item | None:
        if not self._waiting and not self._read_block():
            return None
        self._next = self._waiting[-1][0] + 1
        return good(self._waiting.pop()[1])

    def _read_block(self) -> bool:
        source, coming = self._source, self._coming
        if self._blocks is None and self.ranges:
            self._next = self.ranges[0].files[0].start if self.ranges[0].files else 0
            self._blocks = _own_blocks(source, self.ranges[0], self._next)
        wanted = 1 + source.reads_ahead * _ROWS_AHEAD // self._passes.width
        for each in itertools.islice(self._blocks or (), wanted - len(coming)):
            coming.append(each)
            if source.reads_ahead:
                source.expect(each[0])
        if not coming:
            self.ranges, self._blocks = self.ranges[1:], None
            return False
        block, own = coming.popleft()
        items = source.read(block)
        self._waiting = [(position, items[position - block.first]) for position in reversed(own)]
        return True

    def left(self) -> tuple[Range, ...]:
        if self._blocks is None:
            return tuple(self.ranges)
        start = self._waiting[-1][0] if self._waiting else self._next
        return self.ranges[0]._replace(files=(FilePlace(start, start),)), *self.ranges[1:]


def _own_blocks(source: RowSource, part: Range, start: int) -> Iterator[tuple[Block, list[int]]]:
    """Yield each block that has rows of a range, with the positions of those rows."""
    width = source.passes.width
    step = -(-int(_SHUFFLED_AT_ONCE / part.share.fraction) // width) * width
    for first in range(start - start % width, part.limit, step):
        own = part.share.records(0, max(first, start), min(first + step, part.limit))
        rows = {k * width: list(run) for k, run in itertools.groupby(own, lambda n: n // width)}
        yield from zip(source.blocks(part.pass_number, list(rows)), rows.values(), strict=True)
