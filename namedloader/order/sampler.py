"""The order that a sampler gives, be it torch's or the user's."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from torch.utils import data

from ..resume import version_1
from ..resume.accessors import GLOBALS, Role, StateAccessors, accessors_of
from ..resume.cursor import SourceCursor
from ..resume.digests import Digest, crc_of_items
from ..resume.generators import derived, preserving_globals
from ..resume.position import Position, Resumption, SourcePosition, Task
from ..resume.replay import Chunk, Source
from ..resume.seeding import Seeded
from ..wrappers import layers_of, set_epoch_of
from .base import IndexOrder

# These draw from no global generator but torch's, and from that only for their first index.
KNOWN_SAMPLERS = {
    list,
    range,
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
}


class SamplerOrder(IndexOrder):
    """Each task holds the sampler's next indices. To go back, the sampler is replayed."""

    @functools.cached_property
    def _is_known(self) -> bool:
        return KNOWN_SAMPLERS.issuperset(map(type, layers_of(self._settings.sampler)))

    def begin(self, position: Position) -> None:
        self._set_up(position)
        self._cursor.note_carried()
        self._cursor.note_opening_state()

    def _set_up(self, position: Position) -> None:
        sampler, seed = self._settings.sampler, self._settings.order_seed
        epoch = position.seeds.epoch
        self._order_seed = None if seed is None else derived(seed, epoch, "order")
        self._batch_seed = self._settings.seed_of(epoch)
        self._opens_late = type(sampler) is data.BatchSampler or seed is not None
        iterable: Iterable[object] = sampler
        cut: Callable[[Iterator[object], int], Chunk] = _one
        if type(sampler) is data.BatchSampler:
            # We do its work, and so see the state and the end of the sampler that it wraps.
            iterable = sampler.sampler
            cut = self._cut_batches(sampler)
        digested = _counted if type(iterable) is data.SequentialSampler else _digested
        seeding = functools.partial(_seeding, self._order_seed, self._is_known)
        self._source = Source(iterable, "sampler", self.accessors, cut, digested, seeding)
        self._cursor = SourceCursor(self._source, position.order, self._warn)
        self._can_rewind = not isinstance(iterable, Iterator)
        self._failed_at: int | None = None

    def _cut_batches(self, batching: data.BatchSampler) -> Callable[[Iterator[object], int], Chunk]:
        return functools.partial(several, batching.batch_size, batching.drop_last)

    def restore(self, resumption: Resumption) -> None:
        position, readings = resumption.position, dict(resumption.position.readings or {})
        self._set_up(position)
        last = deque[object](maxlen=1)
        with preserving_globals():
            digest = self._cursor.restore(lambda _, indices: last.append(indices))
            # The run that saved the state had drawn further ahead than the replay has.
            is_replayed = position.order.start is not None and position.order.state is None
            if self._settings.window() and is_replayed and not self._is_known:
                readings |= self.accessors.read(self.accessors.named(Role.GLOBAL))
        if position.phase == "before":
            self.accessors.write(readings, Role.GIVEN, Role.WATCHED, Role.DISTANT)
            self.accessors.raise_epochs(readings)
            if position.seeds.was_set:
                set_epoch_of(self._settings.sampler, position.seeds.epoch)
            self._cursor.note_carried()
            self._cursor.note_opening_state()
        self._saved_rng.adopt(readings)
        expected, checksum = position.order.digest, resumption.last_checksum
        if resumption.is_own_rank and position.order.taken > position.order.covered:
            if expected is not None and expected.crc is not None:
                is_same = digest == expected
            else:
                is_same = checksum is None or [checksum] == list(map(version_1.checksum, last))
            if not is_same:
                self._warn(
                    "order",
                    "the sampler did not repeat its order, so the rest of this epoch may repeat or "
                    "miss samples. Pass seed=, or give it state_dict() and load_state_dict().",
                )

    def open(self) -> None:
        if not self._opens_late:
            self._cursor.open()

    def next_task(self) -> Task | None:
        return self._next_of_sampler()

    def _next_of_sampler(self) -> Task | None:
        number = self._cursor.position.taken
        try:
            if (number and self._is_known) or (self._order_seed is None and not self._saved_rng):
                indices = self._cursor.take()
            else:
                with self._source.seeding(number), self._saved_rng.in_use():
                    indices = self._cursor.take()
        except StopIteration:
            return None
        except Exception:
            if self._failed_at != number or not self._can_rewind:
                self._failed_at = number
                raise
            # It has come again after a rewind, so it is the sampler's own, and has been raised.
            self._can_rewind = False
            return self._next_of_sampler()
        self._cursor.note_state()
        seed = None if self._batch_seed is None else derived(self._batch_seed, number)
        return Task(number, indices, seed)

    def snapshot(self) -> SourcePosition:
        return self._cursor.position

    def rewind(self, snapshot: SourcePosition) -> None:
        if not self._can_rewind:
            self._cursor.continue_as(snapshot)
            return
        self._cursor = SourceCursor(self._source, snapshot, self._warn)
        with preserving_globals():
            self._cursor.restore(lambda digest, indices: None)

    def _found_accessors(self) -> StateAccessors:
        settings = self._settings
        # A sampler's dataset is not searched, since reading samples may change it.
        accessors = accessors_of(
            settings.sampler, lambda part: part is settings.recipe.dataset, is_known=self._is_known
        )
        if settings.order_seed is None:
            accessors.update({"torch": GLOBALS["torch"]} if self._is_known else GLOBALS)
        return accessors


def _one(iterator: Iterator[object], number: int) -> Chunk:
    for indices in iterator:
        # A batch sampler may fill the same list again.
        return [indices.copy() if type(indices) is list else indices], False
    return [], True


def several(size: int, drop_last: bool, iterator: Iterator[object], number: int) -> Chunk:
    indices = list(itertools.islice(iterator, size))
    is_short = len(indices) < size
    return [indices] if indices and not (is_short and drop_last) else [], is_short


def _digested(digest: Digest, indices: object) -> Digest:
    items = indices if type(indices) is list else [indices]
    return Digest(crc_of_items(items, digest.crc or 0, every=True), digest.items + len(items))


def _counted(digest: Digest, indices: object) -> Digest:
    """For an order that follows from the dataset's length alone."""
    return digest


def _seeding(seed: int | None, is_known: bool, number: int) -> AbstractContextManager[object]:
    if seed is None or (number and is_known):
        return contextlib.nullcontext()
    return Seeded(derived(seed, number))
