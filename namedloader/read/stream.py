"""Reads a user's `IterableDataset`, which decides its own order and divides itself."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter

from ..errors import add_note
from ..resume.accessors import GLOBALS, accessors_of
from ..resume.cursor import SourceCursor
from ..resume.digests import Digest, crc_of_items
from ..resume.generators import derived, preserving_globals
from ..resume.position import SourcePosition, Task
from ..resume.replay import Chunk, Source
from ..wrappers import set_epoch_of
from .duplicates import StreamWatch, Watch
from .reader import UNSEEDED, Read, Reader
from .records import Start
from .status import PLACE

# A digest costs as much as collating a small batch. So after this many, one in this many has one.
_DIGESTED_BATCHES = 32


class StreamReader(Reader):
    """Gives the stream's next batch for each task. A sample's index is its position in what this
    worker has read."""

    _cursor: SourceCursor[Read] | None = None
    _REPLAY_ADVICE = "Give it state_dict() and load_state_dict()."

    def restore(self, start: Start) -> None:
        super().restore(start)
        dataset, host, position = self._recipe.dataset, self._host, start.position
        self._seed, self._count = start.seed, 0
        # A stream that repeats itself must get another jitter in each epoch all the same.
        self._salt = derived(start.seed, start.epoch_number) % 2**32
        if start.reason == "epoch" and self._cursor is not None:
            position = self._cursor.position.carried_over()  # It has read further than the loop.
        accessors = accessors_of(dataset)
        accessors.update(GLOBALS if start.seed is None else {})
        source = Source(dataset, "stream", accessors, self._cut, _digested, self._seeding)
        cursor = SourceCursor(source, position, host.context.warn, is_private=host.is_private)
        self._cursor = cursor
        if start.epoch is not None:
            set_epoch_of(dataset, start.epoch)
        if start.reason != "epoch":
            is_resume = start.reason == "resume"
            # A state that was taken under seed= holds a batch's generators, not the program's.
            exempt = (
                GLOBALS if host.is_private else source.loaded_globals if start.seed is None else ()
            )
            with (
                host.saved_rng.loading_dataset() if is_resume else UNSEEDED,
                preserving_globals(exempt),
            ):
                self._replay(cursor, position)
        if position.start is None:
            if start.epoch is not None and position.earlier is not None and start.reason != "epoch":
                set_epoch_of(dataset, start.epoch)  # The earlier epoch's state may have undone it.
            with host.saved_rng.in_use():
                cursor.note_carried()
                if start.seed is None:  # Otherwise iter() shares the first batch's seed.
                    cursor.open()
                cursor.note_opening_state()

    def _replay(self, cursor: SourceCursor[Read], position: SourcePosition) -> None:
        warn, expected = self._host.context.warn, position.digest
        if position.taken and position.state is None:
            warn(
                "replay",
                "to find its place, the stream is read again from its start, which is slow and is "
                f"right only if it repeats itself. {self._REPLAY_ADVICE}",
            )
        batches = position.covered

        def require_sound(digest: Digest, read: Read) -> None:
            nonlocal batches
            batches += 1
            if read.error is not None and digest.failures > (expected or Digest()).failures:
                add_note(read.error, "The stream was being read again, to find its place.")
                raise read.error

        digest = cursor.restore(require_sound)
        if expected is None:  # It is another rank's, whose stream may be longer.
            return
        if batches < position.taken or (cursor.has_ended and digest.items < expected.items):
            raise RuntimeError(
                f"the stream cannot be resumed: it had given {position.taken} batches when the "
                f"state was saved, but now ends within its batch {max(batches - 1, 0)}. Give it "
                "the data that it had, or start afresh without the state."
            )
        if expected.crc is not None and digest != expected:
            warn(
                "order",
                "the stream did not repeat its samples when it was read again. If their order has "
                "changed, the rest of this epoch repeats or misses some. Pass seed=, or give it "
                "state_dict() and load_state_dict().",
            )

    def read(self, task: Task) -> Read | None:
        assert self._cursor is not None
        try:
            return self._cursor.take()
        except StopIteration:
            return None

    def snapshot(self) -> SourcePosition:
        assert self._cursor is not None
        self._cursor.note_state()
        return self._cursor.position

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        assert self._cursor is not None
        if self._seed is None:
            return self._host.saved_rng.in_use() if self._host.saved_rng else UNSEEDED
        return self._seeding(self._cursor.position.taken)

    def _seeding(self, number: int) -> AbstractContextManager[object]:
        return UNSEEDED if self._seed is None else self._host.seeding(derived(self._seed, number))

    def watch(self) -> Watch:
        return StreamWatch()

    def _cut(self, iterator: Iterator[object], number: int) -> Chunk:
        recipe, status = self._recipe, self._host.status
        wanted = recipe.sizing.window if recipe.sizing else recipe.batch_size or 1
        samples: list[object] = []
        failures: dict[int, Exception] = {}
        first, stamps, is_timed = self._count, [perf_counter()], self._timed_batches > 0
        for status[PLACE] in range(first, first + wanted):
            try:
                samples.append(next(iterator))
            except StopIteration:
                break
            except Exception as error:
                self._count = status[PLACE] + 1
                add_note(error, f"The stream raised this for its sample {status[PLACE]}.")
                # A generator that has raised is over, and skipping would hide the rest of it.
                if not recipe.may_skip or inspect.isgenerator(iterator):
                    before = self._finished(samples, range(first, status[PLACE]), stamps, failures)
                    read = Read((), (), error=error, before_error=(before, status[PLACE]))
                    return [read], False
                failures[len(samples)] = error
                samples.append(None)
            if is_timed:
                stamps.append(perf_counter())
        self._count, has_ended = first + len(samples), len(samples) < wanted
        if not samples or (has_ended and recipe.drop_last):
            return [], True
        read = self._finished(samples, range(first, self._count), stamps, failures)
        return self._by_size(read) if recipe.sizing else [read], has_ended

    def _by_size(self, window: Read) -> list[Read]:
        assert self._recipe.sizing is not None
        samples, indices = window.samples, window.indices
        groups, errors, refusals = self._recipe.sizing.grouped(samples, indices, self._salt)
        if self._recipe.may_skip:
            window.skip(refusals)
        else:
            errors += refusals.values()
        reads = [Read([samples[i] for i in group], [indices[i] for i in group]) for group in groups]
        reads = [*(Read((), (), error=error) for error in errors), *reads] or [Read((), ())]
        reads[0].slowest, reads[0].skipped = window.slowest, window.skipped
        return reads


def _digested(digest: Digest, read: Read) -> Digest:
    crc, number = digest.crc or 0, digest.items // (len(read.indices) or 1)
    if number < _DIGESTED_BATCHES or number % _DIGESTED_BATCHES == 0:
        crc = crc_of_items(read.samples, crc, every=False)
    items = digest.items + len(read.indices) + len(read.skipped or ())
    return Digest(crc, items, digest.failures + (read.error is not None))
