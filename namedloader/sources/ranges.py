"""Reads each lane's range of one source of a corpus. The source is files, or a map-style dataset.

Going through a source once is a *pass*. If a `Mix` needs another pass, each lane moves on to the
next lane's range, so that a lane whose own range is empty gets samples too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..foreign.transforms import TransformSeeder
from ..foreign.wrappers import state_holder
from ..rng.generators import derived
from ..rng.seeding import Seeded
from ..state.lane_position import BlockStates, Lanes, Place, ShufflePosition
from ..state.own_state import OwnState, own_state
from .calls import Calls
from .concurrent_rows import row_reader
from .corpus import SOURCE_SHIFT, Files, source_seed
from .division import RECORD_BITS, WHOLE, part_of, shuffled
from .host import Host
from .kinds import CorpusSource
from .samples import LazyIndices
from .scan import Claim, Entry, Failure, Scan
from .status import PLACE, READING

# Samples are read in blocks of this many, since seeding the generators for each would be slow.
_BLOCK = 64
# Computing a permutation costs about the same for a few positions as for this many.
_SHUFFLED_AT_ONCE = 64 * _BLOCK
# How many shuffle windows one lane may fall behind another lane that reads the same file.
_MOST_WINDOWS_BEHIND = 4

Chunks = Iterator[list[Entry] | Failure]


@dataclass
class Ranges:
    """Gives each lane of this worker the samples of its range."""

    source: CorpusSource
    number: int  # Which of the corpus's sources this is.
    host: Host
    lanes: Lanes
    calls: Calls | None  # All map-style sources of a corpus share these concurrent reads.

    shuffle_window = _BLOCK  # How many samples a lane takes at a time.
    is_read_in_order = False  # If so, each shuffle window is read ahead, and is shuffled.
    pass_stride = 0  # What each pass adds to an offset, if the passes differ in their order.

    def __post_init__(self) -> None:
        corpus, plan, number = self.source.corpus, self.lanes.plan, self.number
        # This seeds the order and all random numbers. It is None outside our loader.
        self.seed = source_seed(plan.seed, corpus.names[number])
        self._order_seed = self.seed if self.source.shuffles else None
        self._read_seed = self.seed if self.source.seeds_reads else None
        self._index_of = functools.partial(corpus.index_of, number)
        self._first_index, self._cuts = number << SOURCE_SHIFT, plan.cuts[number]
        live = {n: lane for n, lane in self.lanes.positions.items() if not lane.has_ended}
        self._starts = {
            n: p.sources[number] if p.sources else ShufflePosition() for n, p in live.items()
        }

    def chunks(self, lane: int, start: Place, failed: Collection[Place]) -> Chunks:
        """Yield the rest of the lane's pass, without the samples that are known to have failed."""
        raise NotImplementedError

    def index_at(self, offset: int) -> object:
        """Return a sample's index, which is the same in every epoch.

        :param offset: includes `pass_stride` for each earlier pass.
        """
        raise NotImplementedError

    def block_states(self, lane: int, start: Place) -> BlockStates:
        """Return the dataset's own states that a resume from `start` needs, and forget the rest."""
        return ()

    def close(self) -> None:
        """Drop what has been read ahead."""

    def _range(self, lane: int, pass_number: int) -> tuple[int, int]:
        at = (lane + pass_number) % self.lanes.plan.count
        return self._cuts[at], self._cuts[at + 1]


@contextlib.contextmanager
def _seeding(transforms: TransformSeeder, seed: int | None, block: Place) -> Iterator[None]:
    if seed is None:
        yield
    else:
        with Seeded(own := derived(seed, *block)), transforms.seeding(own):
            yield


class FileRanges(Ranges):
    """Lanes that have parts of one file share a scan of that file."""

    is_read_in_order = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._files = files = cast(Files, self.source.corpus.sources[self.number])
        self.shuffle_window, self._order = files.shuffle_window, files.order(self._order_seed)
        self._places = {lane: position.start for lane, position in self._starts.items()}
        self._transforms = TransformSeeder(files.read)
        self._scans: dict[tuple[int, int, int], Scan] = {}  # By lane, pass and file.

    def chunks(self, lane: int, start: Place, failed: Collection[Place]) -> Chunks:
        pass_number, (begin, end) = start.pass_number, self._range(lane, start.pass_number)
        for file in range(max(begin, start.offset) >> RECORD_BITS, -(-end // WHOLE)):
            if part_of(file, begin, end):
                first = Place(pass_number, file * WHOLE)
                after = Place(pass_number, first.offset + WHOLE)
                stop = min((place for place in failed if first <= place < after), default=after)
                self._places[lane] = max(start, first)
                yield from self._file(lane, pass_number, file, stop.offset)
                self._scans.pop((lane, pass_number, file), None)
        self._places[lane] = Place(pass_number + 1, 0)

    def _file(self, lane: int, pass_number: int, file: int, stop: int) -> Chunks:
        while self._places[lane].offset < stop:
            scan = self._scans.get((lane, pass_number, file))
            if scan is None or not scan.serves(lane):
                scan = self._new_scan(pass_number, file)
            entries = scan.take(lane)
            if not entries:
                if scan.has_failed_before(stop):
                    yield scan.hand_over_failure()
                return
            self._places[lane] = Place(pass_number, entries[-1][1] + 1)
            yield entries if entries[-1][1] < stop else [e for e in entries if e[1] < stop]

    def _new_scan(self, pass_number: int, file: int) -> Scan:
        """The scan serves every lane that has yet to read this file, and that no other scan
        serves."""
        files, first, claims = self._files, file * WHOLE, {}
        for lane, place in self._places.items():
            other = self._scans.get((lane, pass_number, file))
            part = part_of(file, *self._range(lane, pass_number))
            is_due = Place(pass_number - 1, 0) <= place < Place(pass_number, first + WHOLE)
            if part and is_due and not (other and other.serves(lane)):
                claims[lane] = Claim(part, max(place, Place(pass_number, first)).offset)
        # These are not methods, since a cycle would keep the file open until the next collection.
        status, transforms, seed = self.host.status, self._transforms, self._read_seed
        index = self._first_index + int(self._order[file]) * WHOLE - first

        def before_block(offset: int) -> contextlib.AbstractContextManager[None]:
            status[PLACE] = index + offset
            return _seeding(transforms, seed, Place(pass_number, offset))

        read = functools.partial(files.read, files.paths[self._order[file]])
        window = files.shuffle_window
        scan = Scan(
            read, before_block, first, claims, min(_BLOCK, window), _MOST_WINDOWS_BEHIND * window
        )
        self._scans.update({(lane, pass_number, file): scan for lane in claims})
        return scan

    def index_at(self, offset: int) -> object:
        return self._index_of(int(self._order[offset >> RECORD_BITS]) * WHOLE + offset % WHOLE)


class RowRanges(Ranges):
    """An offset is a position in the epoch's order of the dataset.

    A resume reads the blocks of the held samples again. If the dataset has a state of its own, each
    such block is read under the state that the dataset had when the block was first read.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        source, dataset = self.source, self.source.corpus.sources[self.number]
        self._rows = row_reader(dataset, self.host, self.calls, goes_on=True)
        self._transforms = TransformSeeder(None if self.calls else dataset)
        # Threads share one dataset, so no state describes a block of one thread.
        self._holder = state_holder(dataset) if source.seeds_reads else None
        self._states = {lane: dict(start.block_states) for lane, start in self._starts.items()}
        self._reads_ahead = self.calls is not None and source.state_holder is None
        keys = functools.partial(_keys, self.lanes.keys, self._cuts[-1], self._order_seed)
        self.pass_stride = self._cuts[-1] if self.lanes.plan.reshuffles else 0
        self._keys = functools.lru_cache(maxsize=2 * self.lanes.plan.count)(keys)

    def close(self) -> None:
        self._rows.close()

    def chunks(self, lane: int, start: Place, failed: Collection[Place]) -> Chunks:
        pass_number, (begin, end) = start.pass_number, self._range(lane, start.pass_number)
        offset = max(begin, start.offset)
        for edge in range(offset - offset % _BLOCK, end if offset < end else 0, _BLOCK):
            block = Place(pass_number, max(edge, begin))
            with _seeding(self._transforms, self._read_seed, block), self._own_state(lane, block):
                samples, failures = self._read(block, end)
            entries = list(zip(samples, range(block.offset, end), strict=False))
            if failures or failed or offset > block.offset:
                entries = [
                    e for e in entries if e[1] >= offset and (pass_number, e[1]) not in failed
                ]
                bad = [at for _, at in entries if at - block.offset in failures]
                entries = [e for e in entries if e[1] not in bad]
                # No error stays here once it is raised, since its traceback refers to the loader.
                yield from (Failure(failures.pop(at - block.offset), at) for at in bad)
            yield entries

    def _read(self, block: Place, end: int) -> tuple[list[object], dict[int, Exception]]:
        keys = self._keys_of(block, end)
        indices = LazyIndices(self._index_of, keys)
        places = [self._first_index + k if type(k) is int and k >= 0 else READING for k in keys]
        following = Place(block.pass_number, block.offset + len(keys))
        self._rows.expect(block, keys)
        if self._reads_ahead and following.offset < end:
            self._rows.expect(following, self._keys_of(following, end))
        read = self._rows.read_each(block, keys, indices, places)
        return read.samples, read.failures or {}

    def _keys_of(self, place: Place, end: int) -> list[Any]:
        """Return the keys from this place to the end of its block."""
        offset, pass_number = place.offset, place.pass_number if self.pass_stride else 0
        number, first = divmod(offset, _SHUFFLED_AT_ONCE)
        count = min(_BLOCK - offset % _BLOCK, end - offset)
        return self._keys(pass_number, number)[first : first + count]

    @contextlib.contextmanager
    def _own_state(self, lane: int, block: Place) -> Iterator[None]:
        now, then = own_state(0, source=self._holder), self._states[lane].get(block)
        if then is None or not isinstance(now, OwnState):
            self._states[lane] |= {block: now} if isinstance(now, OwnState) else {}
            yield
            return
        then.load_into("source", self._holder)
        try:
            yield
        finally:
            now.load_into("source", self._holder)

    def block_states(self, lane: int, start: Place) -> BlockStates:
        oldest = Place(start.pass_number, start.offset - start.offset % _BLOCK)
        states = self._states[lane] = {b: s for b, s in self._states[lane].items() if b >= oldest}
        return tuple(states.items())

    def index_at(self, offset: int) -> object:
        pass_number, offset = divmod(offset, self.pass_stride) if self.pass_stride else (0, offset)
        return self._index_of(self._keys_of(Place(pass_number, offset), offset + 1)[0])


def _keys(
    chosen: Sequence[Any] | None, length: int, seed: int | None, pass_number: int, number: int
) -> list[Any]:
    seed = derived(seed, pass_number) if pass_number and seed is not None else seed
    positions = range(length)[number * _SHUFFLED_AT_ONCE :][:_SHUFFLED_AT_ONCE]
    keys = (
        shuffled(positions, length, seed)
        if chosen is None
        else chosen[positions.start : positions.stop]
    )
    return keys.tolist() if isinstance(keys, np.ndarray) else list(keys)
