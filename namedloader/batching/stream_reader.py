"""Reads a user's stream. Each task asks for the next batch of this worker's copy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from ..errors import START_AFRESH, add_note
from ..foreign.saved_attributes import accessors_of
from ..foreign.wrappers import set_epoch_of
from ..rng.accessors import GLOBALS
from ..rng.generators import derived, preserving_globals
from ..sources.host import UNSEEDED, Host
from ..sources.samples import EndOfTask, Item, Read
from ..sources.streams import StreamCursor
from ..state.digests import SPARSE_PERIOD, Digest, crc_of_items
from ..state.own_state import HeldSamples, OwnState
from ..state.position import SourcePosition, Start, Task
from ..state.recorder import Recorder
from ..state.replay import Cutter, Replayable
from .reader import Batching, Reader

Seeding = Callable[[int], AbstractContextManager[object]]


class _StreamCutter(Cutter[Read]):
    """Runs a batcher over one iterator of the stream, and notes which samples the batcher holds."""

    def __init__(
        self,
        batching: Batching,
        host: Host,
        seeding: Seeding,
        salt: int,
        iterator: Iterator[object],
    ) -> None:
        self._cursor = StreamCursor(iterator, host, batching.max_skipped > 0)
        self._batcher = batching.new_batcher(self._cursor, salt)
        self._seeding = seeding
        self._batch_size = 0 if batching.sizing else batching.batch_size or 1
        # States of the stream that a resume may need, oldest first. Each has the stream's count of
        # samples when the state was taken, and after each later batch.
        self._states: list[tuple[bytes, list[int]]] = []

    def cut(self, number: int) -> list[Read]:
        read, _ = self._batcher.read()
        self.is_exhausted = self._cursor.has_ended
        for _, counts in self._states:
            counts.append(self._cursor.count)
        return [] if read is None else [read]

    def holds_samples(self) -> bool:
        return not self._batcher.is_empty()

    def completed(self, state: OwnState) -> OwnState | None:
        states, count = self._states, self._cursor.count
        if not states or states[-1][1][0] < count:
            states.append((state.pickled, [count]))
        held = [item[3] for item in self._batcher.held]
        oldest = min(held, default=count)
        while len(states) > 1 and states[1][1][0] <= oldest:
            del states[0]
        pickled, counts = states[0] if held else (state.pickled, [count])
        place = HeldSamples(tuple(counts), held, self._batcher.progress)
        return OwnState(pickled, state.taken, place) if counts[0] <= oldest else None

    def restore(self, state: OwnState) -> None:
        counts, ordinals, progress = state.held or HeldSamples([state.taken * self._batch_size])
        cursor, items = self._cursor, dict[int, Item]()
        cursor.count, self._states = counts[0], [(state.pickled, list(counts))]
        for number, count in enumerate(counts[1:], state.taken - len(counts) + 1):
            again: list[Item] = []
            with self._seeding(number):
                while cursor.count < count and not cursor.has_ended:
                    with contextlib.suppress(EndOfTask):  # The bad sample has been reported.
                        cursor.take(again, 1)
            items |= {item[3]: item for item in again}
        if not items.keys() >= set(ordinals):
            raise RuntimeError(
                "the stream cannot be resumed: after its own state was loaded, it did not give the "
                "samples that were waiting for a batch. Give it the data that it had. "
                + START_AFRESH
            )
        cursor.skipped = []
        self._batcher.restore([items[ordinal] for ordinal in ordinals], tuple(progress))


class StreamReader(Reader):
    """Returns to a position through the stream's own state, or else by reading it again."""

    _recorder: Recorder[Read] | None = None

    def restore(self, start: Start) -> None:
        dataset, host, position = self._source.dataset, self._host, start.position
        self._seeding = seeding = functools.partial(_seeding, host, start.seed)
        self._is_seeded = start.seed is not None
        if start.reason == "epoch" and self._recorder is not None:
            position = self._recorder.position.carried_over()  # It has read further than the loop.
        accessors = accessors_of(dataset)
        accessors.update(GLOBALS if start.seed is None else {})
        # A stream that repeats itself must get another jitter in each epoch all the same.
        salt = derived(start.seed, start.epoch_number) % 2**32
        cutter = functools.partial(_StreamCutter, self._batching, host, seeding, salt)
        stream = Replayable(dataset, "stream", accessors, cutter, _digested, seeding)
        recorder = Recorder(stream, position, is_private=host.is_private)
        self._recorder = recorder
        if start.epoch is not None:
            set_epoch_of(dataset, start.epoch)
        if start.reason != "epoch":
            is_resume = start.reason == "resume"
            # A state that was taken under seed= holds a batch's generators, not the program's.
            exempt = (
                GLOBALS if host.is_private else stream.loaded_globals if start.seed is None else ()
            )
            with (
                host.saved_rng.loading_dataset() if is_resume else UNSEEDED,
                preserving_globals(exempt),
            ):
                self._replay(recorder, position)
        if position.start is None:
            if start.epoch is not None and position.earlier is not None and start.reason != "epoch":
                set_epoch_of(dataset, start.epoch)  # The earlier epoch's state may have undone it.
            with host.saved_rng.in_use():
                recorder.note_carried()
                if start.seed is None:  # Otherwise iter() shares the first batch's seed.
                    recorder.open()
                recorder.note_opening_state()

    def _replay(self, recorder: Recorder[Read], position: SourcePosition) -> None:
        warn, expected = self._host.warn, position.digest
        if position.taken and position.state is None:
            warn(
                "replay",
                "to find its place, the stream is read again from its start, which is slow. Give "
                "it state_dict() and load_state_dict().",
            )
        batches = position.covered

        def require_sound(digest: Digest, read: Read) -> None:
            nonlocal batches
            batches += 1
            if read.error is not None and digest.failures > (expected or Digest()).failures:
                add_note(read.error, "The stream was being read again, to find its place.")
                raise read.error

        digest = recorder.restore(require_sound)
        if expected is None:  # The position is another rank's, whose stream may be longer.
            return
        if batches < position.taken or (recorder.has_ended and digest.items < expected.items):
            raise RuntimeError(
                f"the stream cannot be resumed: it had given {position.taken} batches when the "
                f"state was saved, but now ends within its batch {max(batches - 1, 0)}. Give it "
                f"the data that it had. {START_AFRESH}"
            )
        if expected.crc is not None and digest != expected:
            raise RuntimeError(
                "the stream did not repeat its samples when it was read again, so the rest of this "
                "epoch might repeat or miss some. To make later states resumable, pass seed= and "
                "let the stream draw from the global generators, or give it state_dict() and "
                f"load_state_dict(). {START_AFRESH}"
            )

    def read(self, task: Task) -> Read | None:
        assert self._recorder is not None
        try:
            return self._recorder.take()
        except StopIteration:
            return None

    def snapshot(self) -> SourcePosition:
        assert self._recorder is not None
        self._recorder.note_state()
        return self._recorder.position

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        assert self._recorder is not None
        if self._is_seeded:
            return self._seeding(self._recorder.position.taken)
        return self._host.saved_rng.in_use() if self._host.saved_rng else UNSEEDED

    def dataset_indices(self, read: Read) -> Sequence[object] | None:
        return None if self._batching.packing is None else read.indices


def _seeding(host: Host, seed: int | None, number: int) -> AbstractContextManager[object]:
    return UNSEEDED if seed is None else host.seeding(derived(seed, number))


def _digested(digest: Digest, read: Read) -> Digest:
    crc, number = digest.crc or 0, digest.items // (len(read.indices) or 1)
    if not digest.is_sparse or number < SPARSE_PERIOD or number % SPARSE_PERIOD == 0:
        crc = crc_of_items(read.samples, crc, every=False)
    items = digest.items + len(read.indices) + len(read.skipped or ())
    return Digest(crc, items, digest.failures + (read.error is not None), digest.is_sparse)
