"""Reads the files of `Shards` for the lanes of one worker.

A lane reads the files of a group together, in proportion to their sizes, until it has a window of
records. It takes those in the order of a key that follows from each record's place. So a position
needs only the window's bounds in each file, and the key that the lane has come to.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from .._torch_private import hidden_worker_info
from ..errors import add_note
from ..foreign.transforms import TransformSeeder
from ..rng.feistel import scrambled
from ..rng.generators import derived
from ..state.lane_position import NO_LIMIT, RECORD_BITS, FilePlace, Held, Range, Share, SourcePlace
from .corpus import SOURCE_SHIFT
from .host import Host
from .ranges import BadSample, BrokenFiles, Passes, RangeCursor, RangeSource, seeding
from .samples import Item
from .scan import Backlog, Claim, Entry, Scan, ScanTotals
from .status import PLACE, TRANSFORMING, WorkerStatus

# A window also ends at this many bytes for each record that it may have, or else at the fewest.
_BYTES_FOR_A_RECORD, _FEWEST_BYTES = 1 << 16, 32 << 20
# Scans keep up to so many windows' bytes for a lane, and up to so many windows of small records.
_BACKLOG_BYTES, _BACKLOG_WINDOWS = 3, 16
# Each file of a group takes about so many turns at filling a window.
_TURNS = 4
_UNSHUFFLED_WINDOW, _UNSHUFFLED_BYTES = 64, 1 << 18
# A lane does not open a file of up to so many records again, if none of those is the lane's.
_SHORT_FILE = 4096

# A record's sort key, its place and number as one offset, and its data.
Waiting = tuple[int, int, object]
_RECORD_MASK = (1 << RECORD_BITS) - 1


class FileSource(RangeSource):
    """Makes the scans that the lanes share, and turns records into samples.

    :param is_seeded: False in threads, which share the global generators.
    """

    def __init__(self, passes: Passes, host: Host, is_seeded: bool, may_repeat: bool) -> None:
        super().__init__(passes)
        assert passes.files is not None
        self.files, self._host, self.may_repeat = passes.files, host, may_repeat
        self._seed = passes.seed if is_seeded else None
        self._readers, self._transforms = map(
            TransformSeeder, (self.files.read, self.files.transform)
        )
        self._has_transforms = self._transforms.is_needed()
        self._first_index, self.totals = passes.number << SOURCE_SHIFT, ScanTotals()
        self.cursors: list[FileCursor] = []

    def cursor(self, lane: int, place: SourcePlace) -> FileCursor:
        self.cursors.append(cursor := FileCursor(self, lane, place))
        return cursor

    def close(self) -> None:
        while self.cursors:
            self.cursors[-1].close()

    def scan(self, pass_number: int, place: int, claims: list[Claim]) -> Scan:
        file, is_users = int(self.passes.order(pass_number)[place]), self.files.read is not None
        seed = self._seed if is_users else None
        # This is no method, since a cycle would keep the file open until the next collection.
        around_block = functools.partial(
            _around_block,
            self._host.status,
            self._first_index | file << RECORD_BITS,
            self._readers,
            None if seed is None else (seed, pass_number, place << RECORD_BITS),
        )
        is_checked = seed is not None or not is_users
        return Scan(self.files, file, place, claims, around_block, self.totals, is_checked)

    def sample(self, pass_number: int, file: int, offset: int, data: object) -> Item:
        key, seeds, seed = file << RECORD_BITS | offset & _RECORD_MASK, self._host.sample_seeds, 0
        if self.files.transform is not None and self._seed is not None and seeds is not None:
            seed = seeds.next(self._has_transforms)
        if self._has_transforms and seed:
            with self._transforms.seeding(seed):
                sample = self._made(file, key, data)
        else:
            sample = self._made(file, key, data)
        ticket = pass_number, offset >> RECORD_BITS, offset & _RECORD_MASK, seed
        return sample, self.passes.number, key, ticket

    def _made(self, file: int, key: int, data: object) -> object:
        transform = self.files.transform
        try:
            record = self.files.parse(file, data)
        except Exception as error:
            raise BadSample(key, error) from None
        if transform is None:
            return record
        self._host.status[PLACE] = self._first_index | TRANSFORMING | key
        try:
            return transform(record)
        except Exception as error:
            name = self.files.names[file]
            add_note(error, f"transform= raised this for record {key & _RECORD_MASK} of {name}.")
            raise BadSample(key, error) from None

    def entries(self, pass_number: int, place: int, share: Share, start: int) -> Iterator[Entry]:
        """Yield a share of a file from a scan of its own. If the file fails, raise `BadSample`."""
        claim = Claim(share, start, NO_LIMIT, 0, 0, Backlog(0, 0))
        scan = self.scan(pass_number, place, [claim])
        while not scan.has_ended:
            scan.read_block(claim)
            while claim.kept:
                yield claim.kept.popleft()
        if scan.failure is not None:
            raise self.broken(scan, int(self.passes.order(pass_number)[place]))

    def broken(self, scan: Scan, file: int) -> BadSample:
        error, scan.failure = scan.failure, None
        assert error is not None
        add_note(
            error,
            f"Raised while reading record {scan.count} of {self.files.names[file]}. Mend or remove "
            "that file, or give Shards max_broken= to leave out the rest of it.",
        )
        return BadSample(file << RECORD_BITS | scan.count, error)

    def made_again(self, held: Sequence[Held]) -> list[Item]:
        wanted = defaultdict[tuple[int, int], set[int]](set)
        found: dict[tuple[int, int, int], object] = {}
        for each in held:
            wanted[each.pass_number, each.place].add(each.record)
        for (pass_number, place), records in wanted.items():
            claim = Claim(Share(), min(records), max(records) + 1, 0, 0, Backlog(0, 0))
            scan = self.scan(pass_number, place, [claim])
            while scan.count < claim.limit:
                if scan.has_ended:
                    raise scan.changed()
                scan.read_block(claim)
                found |= {(pass_number, place, e[0]): e[2] for e in claim.kept if e[0] in records}
                claim.kept.clear()
        return [self._again(each, found[each[1:4]]) for each in held]

    def _again(self, held: Held, data: object) -> Item:
        file = int(self.passes.order(held.pass_number)[held.place])
        key = file << RECORD_BITS | held.record
        with seeding(self._transforms, held.seed or None):
            return self._made(file, key, data), self.passes.number, key, held[1:5]

    def has_samples(self) -> bool:
        for place in range(self.passes.length):
            if (
                not self.totals.has_records
                and self.passes.order(0)[place] not in self.totals.lengths
            ):
                with contextlib.suppress(BadSample):
                    next(self.entries(0, place, Share(), 0), None)
        # A file that has failed is reported as that.
        return self.totals.has_records or len(self.totals.lengths) < self.passes.length


@contextlib.contextmanager
def _around_block(
    status: WorkerStatus,
    first_index: int,
    readers: TransformSeeder,
    origin: tuple[int, int, int] | None,
    record: int,
) -> Iterator[None]:
    """WebDataset and others would divide a file among the workers once more, if they saw any."""
    status[PLACE] = first_index | record
    seed = None if origin is None else derived(*origin[:2], origin[2] | record)
    with seeding(readers, seed), hidden_worker_info():
        yield


@dataclasses.dataclass(slots=True)
class _Opened:
    claim: Claim
    scan: Scan


class FileCursor(RangeCursor):
    """Its first range is one group, once that has been begun."""

    def __init__(self, source: FileSource, lane: int, place: SourcePlace) -> None:
        super().__init__(source.passes, lane, place)
        self._source, window = source, source.files.shuffle_window
        most_bytes = max(window * _BYTES_FOR_A_RECORD, _FEWEST_BYTES)
        backlog = _BACKLOG_BYTES * most_bytes
        self._backlog = Backlog(backlog, backlog // (_BACKLOG_WINDOWS * max(window, 512)))
        shuffles = source.passes.shuffles
        self._most = (window, most_bytes) if shuffles else (_UNSHUFFLED_WINDOW, _UNSHUFFLED_BYTES)
        self._opened: dict[tuple[int, int, Share], _Opened] = {}  # By pass, place and share.
        self._window: list[Waiting] = []  # What is left of it, last first.
        self._window_size = 0
        self._places: list[FilePlace] = []  # Of the first range, once this cursor has come to it.
        self._numbers: list[int] = []  # Of that range's files.
        self._failures: list[BadSample] = []

    def close(self) -> None:
        self._opened, self._window = {}, []
        if self in self._source.cursors:
            self._source.cursors.remove(self)

    def open(self) -> None:
        if self.ranges and self.ranges[0].files:
            self._enter()

    def next(self) -> Item | None:
        if not self._window and not self._refill():
            return None
        _, offset, data = self._window.pop()
        part = self.ranges[0]
        file = self._numbers[(offset >> RECORD_BITS) - part.first]
        return self._source.sample(part.pass_number, file, offset, data)

    def left(self) -> tuple[Range, ...]:
        if not self._places:
            return tuple(self.ranges)
        if self._window:
            places, threshold = self._places, self._window[-1][0]
        else:
            places, threshold = [each._replace(start=each.end) for each in self._places], 0
        return self.ranges[0]._replace(files=tuple(places), threshold=threshold), *self.ranges[1:]

    def _refill(self) -> bool:
        if self.ranges and not self._places:
            self._enter()
        if self.ranges and not self._window:
            self._fill()
        if self._failures:
            failures, self._failures = self._failures, []
            raise BrokenFiles(failures)
        if not self._window:
            self.ranges, self._places = self.ranges[1:], []
        return bool(self._window)

    def _enter(self) -> None:
        """Come to the first range, and make again the window that it was left in."""
        whole = self.ranges[0]
        part = next(self._passes.groups_of(whole))
        self.ranges[:1] = [part, whole._replace(first=part.stop)][: 1 + (part.stop < whole.stop)]
        self._numbers = self._passes.order(part.pass_number)[part.first : part.stop].tolist()
        places, entries = list(part.files) or [FilePlace()] * len(self._numbers), []
        for place, (start, end, *_) in enumerate(places, part.first):
            if start < end:
                opened = self._open(part, place, places[place - part.first])
                while opened.scan.count < end:
                    if opened.scan.has_ended:
                        raise opened.scan.changed()
                    opened.scan.read_block(opened.claim)
                kept = opened.claim.kept
                count = sum(1 for _ in itertools.takewhile(lambda e: e[0] < end, kept))  # noqa: B023
                taken, _ = self._taken(opened.claim, count, NO_LIMIT)
                entries += [(place << RECORD_BITS | each[0], each[2]) for each in taken]
                if places[place - part.first].is_done:
                    self._opened.pop((part.pass_number, place, part.share)).claim.drop()
        self._places = places
        self._window = [each for each in self._sorted(entries) if each[0] >= part.threshold]

    def _fill(self) -> None:
        part, (most, room), entries = self.ranges[0], self._most, list[tuple[int, object]]()
        places = self._places = [each._replace(start=each.end) for each in self._places]
        sizes, shuffles = self._passes.sizes(part).tolist(), self._passes.shuffles
        # The file that is least far along comes next. Without a shuffle, that is always the first.
        due = [(shuffles * p.end / sizes[at], at) for at, p in enumerate(places) if not p.is_done]
        heapq.heapify(due)
        turns = _TURNS * max(len(due), 1) if shuffles else 1
        turn, turn_bytes = max(most // turns, 1), room // turns
        while due and len(entries) < most and room > 0:
            at = due[0][1]
            if (claim := self._with_records(part, at, turn if shuffles else 1, turn_bytes)) is None:
                heapq.heappop(due)
                continue
            (taken, size), first = (
                self._taken(claim, turn, turn_bytes),
                part.first + at << RECORD_BITS,
            )
            places[at] = FilePlace(places[at].start, taken[-1][0] + 1, False, *taken[-1][3:])
            entries += [(first | each[0], each[2]) for each in taken]
            room -= size
            if not shuffles:
                break
            heapq.heapreplace(due, (places[at].end / sizes[at], at))
        self._window = self._sorted(entries)

    def _with_records(self, part: Range, at: int, count: int, size: int) -> Claim | None:
        """Read a file of the group until its claim holds so many records or bytes, so that a window
        does not depend on what other lanes have read. Return None if the file has no more."""
        place, file, found = part.first + at, self._numbers[at], self._places[at]
        length = min(self._source.totals.lengths.get(file, NO_LIMIT), part.limit)
        if length > _SHORT_FILE or part.share.records(place, found.end, length):
            opened = self._open(part, place, found._replace(start=found.end))
            claim, scan = opened.claim, opened.scan
            while not (claim.holds(count, size) or scan.has_ended or scan.count >= part.limit):
                scan.read_block(claim)
            if claim.kept:
                return claim
            if scan.failure is not None and scan.count < part.limit:
                self._failures.append(self._source.broken(scan, file))
        if unused := self._opened.pop((part.pass_number, place, part.share), None):
            unused.claim.drop()
        self._places[at] = found._replace(is_done=True)
        return None

    def _taken(self, claim: Claim, most: int, room: int) -> tuple[list[Entry], int]:
        """Take records from a claim, and return them with their bytes."""
        kept, taken, size = claim.kept, list[Entry](), 0
        for _ in range(min(most, len(kept))):
            taken.append(entry := kept.popleft())
            if (size := size + entry[1]) >= room:
                break
        self._backlog.size -= size + self._backlog.overhead * len(taken)
        return taken, size

    def _sorted(self, entries: list[tuple[int, object]]) -> list[Waiting]:
        offsets, data = zip(*entries, strict=True) if entries else ((), ())
        if self._passes.shuffles and entries:
            seed = derived(self._passes.seed, self.ranges[0].pass_number, "window")
            keys = scrambled(np.array(offsets, np.uint64), seed).tolist()
        else:
            keys = offsets
        self._window_size = len(entries)
        return sorted(zip(keys, offsets, data, strict=True), reverse=True)

    def read_ahead(self) -> None:
        """Reading as the window empties spreads the work of a slow `read` over the batches."""
        if self._window and self._passes.shuffles and self._source.files.read is not None:
            part, used = self.ranges[0], 1 - len(self._window) / self._window_size
            for place, (start, end, *_) in enumerate(self._places, part.first):
                opened = self._opened.get((part.pass_number, place, part.share))
                if opened is not None and not opened.claim.is_dropped:
                    wanted = end + (end - start) * used - 1
                    while opened.scan.count < wanted and not opened.scan.has_ended:
                        opened.scan.read_block(opened.claim)

    # ---- sharing scans ----

    def _open(self, part: Range, place: int, found: FilePlace) -> _Opened:
        """A new scan also serves every other lane that is about to read the file."""
        key = part.pass_number, place, part.share
        if not self._is_served(key):
            claims = {self: (key, self._claim(part, found))}
            for other in self._source.cursors:
                if other is not self and (wish := other._wish(part.pass_number, place)):
                    claims[other] = wish
            scan = self._source.scan(part.pass_number, place, [c for _, c in claims.values()])
            for cursor, (theirs, claim) in claims.items():
                cursor._opened[theirs] = _Opened(claim, scan)
        return self._opened[key]

    def _is_served(self, key: tuple[int, int, Share]) -> bool:
        return key in self._opened and not self._opened[key].claim.is_dropped

    def _claim(self, part: Range, found: FilePlace) -> Claim:
        return Claim(part.share, found.start, part.limit, found.checked, found.crc, self._backlog)

    def _wish(self, pass_number: int, place: int) -> tuple[tuple[int, int, Share], Claim] | None:
        """Return a claim on a file, if that file is in this lane's present or next group."""
        ranges = self.ranges[:2]
        if len(ranges) < 2 and self._source.may_repeat and pass_number == self.next_pass:
            ranges += self._passes.part_of(self._lane, pass_number)[:1]
        groups = itertools.chain.from_iterable(map(self._passes.groups_of, ranges))
        for at, part in enumerate(itertools.islice(groups, 2)):
            key = pass_number, place, part.share
            if part.pass_number == pass_number and part.first <= place < part.stop:
                found = part.files[place - part.first] if part.files else FilePlace()
                if self._places and not at:
                    found = self._places[place - part.first]
                    found = found._replace(start=found.end)
                is_over = found.is_done and found.start == found.end
                return None if is_over or self._is_served(key) else (key, self._claim(part, found))
        return None
