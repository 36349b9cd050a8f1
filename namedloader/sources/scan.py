"""One pass through one file, for all lanes of this process that have a share of it."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from ..errors import START_AFRESH, DatasetFault
from ..state.lane_position import Share
from .files import remote
from .formats.streaming import Raw
from .refills import Witness
from .shard_files import Files, RawRecords, may_pass

# A record's number, its size, its data, and the `checked` and `crc` of its block.
Entry = tuple[int, int, object, int, int]

# Records are read in blocks, since seeding the generators for each record would be slow.
_BLOCK_RECORDS, _BLOCK_BYTES = 64, 1 << 18
# For so many blocks of a source, the last record before a block is watched for changes too.
_WATCHED_BLOCKS = 8


@dataclasses.dataclass(slots=True)
class Backlog:
    """The bytes that all scans keep for one lane. Each record counts `overhead` bytes more."""

    most: int
    overhead: int
    size: int = 0


@dataclasses.dataclass(slots=True, eq=False)
class Claim:
    """The records of a file that one lane wants, and those that the scan keeps for it."""

    share: Share
    start: int
    limit: int
    checked: int  # The file must still have this `crc` after so many records.
    crc: int
    backlog: Backlog
    kept: deque[Entry] = dataclasses.field(default_factory=deque)
    is_dropped: bool = False

    def holds(self, count: int, size: int) -> bool:
        return len(self.kept) >= count or sum(entry[1] for entry in self.kept) >= size

    def drop(self) -> None:
        self.backlog.size -= sum(entry[1] + self.backlog.overhead for entry in self.kept)
        self.kept.clear()
        self.is_dropped = True


@dataclasses.dataclass(slots=True)
class ScanTotals:
    """What the scans of one source have found in this process."""

    lengths: dict[int, int] = dataclasses.field(default_factory=dict)  # Of the files that ended.
    has_records: bool = False
    blocks: int = 0
    read: int = 0
    kept: int = 0


class Scan:
    """Reads a file once. A lane that falls too far behind is dropped, and scans the file itself.

    Each block is read under its own seed, so a record is the same whoever reads it.

    :param around_block: takes the number of a block's first record.
    :param is_checked: whether the records repeat themselves, so that a checksum means something.
    """

    def __init__(
        self,
        files: Files,
        file: int,
        place: int,
        claims: list[Claim],
        around_block: Callable[[int], AbstractContextManager[object]],
        totals: ScanTotals,
        is_checked: bool,
    ) -> None:
        self._files, self._file, self._place, self._claims = files, file, place, claims
        self._around_block, self._totals, self._is_checked = around_block, totals, is_checked
        self._records: RawRecords | None = None
        self._last: list[object] = []  # The record before the next block, while that is watched.
        self._checked = self._crc = 0
        self.count = 0  # Of the records that have been read.
        self.has_ended = False
        # The first lane that comes to it takes it. Once raised, it refers to the loop's iterator.
        self.failure: Exception | None = None

    def read_block(self, asker: Claim) -> None:
        first, block, totals = self.count, list[Raw](), self._totals
        try:
            self._fill(block)
        except DatasetFault:
            raise
        except Exception as error:
            self.failure, self.has_ended = error, True
        self.count += len(block)
        totals.has_records |= bool(block)
        if self.failure is None and block and self._is_checked:
            self._checked, self._crc = self.count, self._files.crc(self._file, block, self._crc)
        if self.has_ended:
            self._records, self._last = None, []
            totals.lengths |= {self._file: self.count} if self.failure is None else {}
        self._claims = [claim for claim in self._claims if not claim.is_dropped]
        totals.read += len(block) * (self.count > asker.start)
        for claim in self._claims:
            if claim.checked and self._is_checked:
                self._verify(claim)
            start, stop = max(first, claim.start), min(self.count, claim.limit)
            own = claim.share.records(self._place, start, stop) if start < stop else ()
            if own and claim.backlog.size > claim.backlog.most and claim is not asker:
                claim.drop()
            elif own:
                self._deal(block, first, own, claim)

    def _deal(self, block: list[Raw], first: int, own: Sequence[int], claim: Claim) -> None:
        backlog, checked, crc = claim.backlog, self._checked, self._crc
        for number in own:
            size, data = block[number - first]
            claim.kept.append((number, size, data, checked, crc))
            backlog.size += size + backlog.overhead
        self._totals.kept += len(own)

    def _verify(self, claim: Claim) -> None:
        if self._checked >= claim.checked or self.has_ended:
            if (self._checked, self._crc) != (claim.checked, claim.crc):
                raise self.changed()
            claim.checked = 0

    def changed(self) -> Exception:
        """Return the error for a file that does not give the records that it gave before."""
        cause, self.failure = self.failure, None
        if cause is not None and may_pass(cause):
            return cause
        error = RuntimeError(
            "the corpus has changed since the state was saved: "
            f"{self._files.names[self._file]} gives other records than it gave. Give it the data "
            f"that it had, and let read= give the same records on every call. {START_AFRESH}"
        )
        error.__cause__ = cause
        return error

    def _fill(self, block: list[Raw]) -> None:
        """After a failure that may pass, open the file again and go on at the same record. The
        formats that we read ourselves have already tried each request several times."""
        for pause in remote.PAUSES if self._files.read is not None else ():
            try:
                return self._fill_once(block)
            except Exception as error:
                if not may_pass(error):
                    raise
            block.clear()
            self._records = None
            time.sleep(pause)
        return self._fill_once(block)

    def _fill_once(self, block: list[Raw]) -> None:
        if self._records is None:
            self._records, passed = self._files.records(self._file), 0
            while passed < self.count:
                if self._read(self._records, passed, again := list[Raw]()):
                    raise EOFError(f"the file has fewer than the {self.count} records that it had.")
                passed += len(again)
        self.has_ended = self._read(self._records, self.count, block)

    def _read(self, records: RawRecords, first: int, block: list[Raw]) -> bool:
        """Append one block of records. Return whether the file has ended."""
        is_users, room, has_ended = self._files.read is not None, _BLOCK_BYTES, True
        witnesses = list(map(Witness, self._last))
        with self._around_block(first):
            for raw in records:
                if is_users and not block:
                    witnesses.append(Witness(raw[1]))
                block.append(raw)
                room -= raw[0]
                if room <= 0 or len(block) == _BLOCK_RECORDS:
                    has_ended = False
                    break
        for witness in witnesses:
            witness.require_unchanged("read=")
        self._totals.blocks += 1
        is_watched = is_users and self._totals.blocks <= _WATCHED_BLOCKS
        self._last = [data for _, data in block[-1:] if is_watched]
        return has_ended
