"""The order that a sampler gives, be it torch's or the user's."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import WrapperDescriptorType

from torch.utils import data

from ..foreign.saved_attributes import accessors_of
from ..foreign.wrappers import layers_of, set_epoch_of
from ..ranks import Ranks
from ..rng.accessors import GLOBALS, Role, StateAccessors
from ..rng.generators import derived, preserving_globals
from ..rng.seeding import Seeded
from ..state import version_1
from ..state.digests import Digest, crc_of_items
from ..state.position import BatchSizes, Position, Resumption, SourcePosition, Task
from ..state.recorder import Recorder
from ..state.replay import Cutter, Replayable
from .ordering import IndexedSchedule, Step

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


class SamplerSchedule(IndexedSchedule):
    """Each task holds the sampler's next indices. To go back, the sampler is replayed."""

    disagreement = (
        "the sampler gives ranks 0 and {} different orders, so their shares would overlap. With "
        "ranks=, it must give the whole epoch, and the same one on every rank: seed its generator "
        "alike, and call set_epoch everywhere."
    )

    @functools.cached_property
    def _is_known(self) -> bool:
        return KNOWN_SAMPLERS.issuperset(map(type, layers_of(self._ordering.sampler)))

    def begin(self, position: Position) -> None:
        self._set_up(position)
        self._recorder.note_carried()
        self._recorder.note_opening_state()

    def _set_up(self, position: Position) -> None:
        sampler, seed = self._ordering.sampler, self._ordering.order_seed
        epoch = self._epoch = position.seeds.epoch
        self._plan_batch_sizes(position)
        self._order_seed = None if seed is None else derived(seed, epoch, "order")
        self._batch_seed = self._ordering.seed_of(epoch)
        self._opens_late = type(sampler) is data.BatchSampler or seed is not None
        iterable: Iterable[object] = sampler
        cutter: Callable[[Iterator[object]], Cutter[object]] = _OneAtATime
        if type(sampler) is data.BatchSampler:
            # We do its work, and so see the state and the end of the sampler that it wraps.
            iterable = sampler.sampler
            sizes = self.batch_sizes or ((0, sampler.batch_size),)
            cutter = functools.partial(_SeveralAtATime, sizes, sampler.drop_last)
        digested = _counted if type(iterable) is data.SequentialSampler else _digested
        seeding = functools.partial(_seeding, self._order_seed, self._is_known)
        self._sampler = Replayable(iterable, "sampler", self.accessors, cutter, digested, seeding)
        self._recorder = Recorder(self._sampler, position.order, self._warn)
        self._can_rewind = not isinstance(iterable, Iterator)
        self._failed_at: int | None = None

    def restore(self, resumption: Resumption) -> None:
        position, readings = resumption.position, dict(resumption.position.readings or {})
        self._set_up(position)
        last = deque[object](maxlen=1)
        with preserving_globals():
            digest = self._recorder.restore(lambda _, indices: last.append(indices))
            # The run that saved the state had drawn further ahead than the replay has.
            is_replayed = position.order.start is not None and position.order.state is None
            if self._ordering.runs_ahead and is_replayed and not self._is_known:
                readings |= self.accessors.read(self.accessors.named(Role.GLOBAL))
        if position.phase == "before":
            self.accessors.write(readings, Role.GIVEN, Role.WATCHED, Role.DISTANT)
            self.accessors.raise_epochs(readings)
            if position.seeds.was_set:
                set_epoch_of(self._ordering.sampler, position.seeds.epoch)
            self._recorder.note_carried()
            self._recorder.note_opening_state()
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
            self._recorder.open()

    def next_task(self) -> Task | None:
        number = self._recorder.position.taken
        try:
            if (number and self._is_known) or (self._order_seed is None and not self._saved_rng):
                indices = self._recorder.take()
            else:
                with self._sampler.seeding(number), self._saved_rng.in_use():
                    indices = self._recorder.take()
        except StopIteration:
            return None
        except Exception:
            if self._failed_at != number or not self._can_rewind:
                self._failed_at = number
                raise
            # It has come again after a rewind, so it is the sampler's own, and has been raised.
            self._can_rewind = False
            return self.next_task()
        self._recorder.note_state()
        seed = None if self._batch_seed is None else derived(self._batch_seed, number)
        return Task(number, indices, seed)

    def next_step(self, ranks: Ranks) -> Step:
        """Every rank runs the whole sampler, and keeps its own batch of each step."""
        count, crc, kept = 0, self._epoch % 2**32, None
        for task in itertools.islice(iter(self.next_task, None), ranks.world_size):
            kept = task if count in (0, ranks.rank) else kept
            count += 1
            if self.first_step_crc is None:
                crc = _digested(Digest(crc), task.indices).crc or 0
        if self.first_step_crc is None:
            self.first_step_crc = crc
        return Step(count, kept)

    def snapshot(self) -> SourcePosition:
        return self._recorder.position

    def rewind(self, snapshot: SourcePosition) -> None:
        if not self._can_rewind:
            self._recorder.continue_as(snapshot)
            return
        self._recorder = Recorder(self._sampler, snapshot, self._warn)
        with preserving_globals():
            self._recorder.restore(lambda digest, indices: None)

    def _found_accessors(self) -> StateAccessors:
        ordering = self._ordering
        # A sampler's dataset is not searched, since reading samples may change it.
        accessors = accessors_of(
            ordering.sampler, lambda part: part is self._source.dataset, is_known=self._is_known
        )
        if ordering.order_seed is None:
            accessors.update({"torch": GLOBALS["torch"]} if self._is_known else GLOBALS)
        return accessors


class _OneAtATime(Cutter[object]):
    """Each item of the sampler is one task's indices."""

    def __init__(self, iterator: Iterator[object]) -> None:
        # A loop calls the iterator's `__iter__`. One that is written in Python may start the
        # iterator again, as Lightning's does.
        is_built_in = isinstance(getattr(type(iterator), "__iter__", None), WrapperDescriptorType)
        self._items = iterator if is_built_in else map(next, itertools.repeat(iterator))

    def cut(self, number: int) -> list[object]:
        for indices in self._items:
            # A batch sampler may fill the same list again.
            return [indices.copy() if type(indices) is list else indices]
        self.is_exhausted = True
        return []


class _SeveralAtATime(_OneAtATime):
    """Does the work of torch's BatchSampler."""

    def __init__(self, sizes: BatchSizes, drop_last: bool, iterator: Iterator[object]) -> None:
        super().__init__(iterator)
        self._sizes, self._drop_last = sizes, drop_last

    def cut(self, number: int) -> list[object]:
        first, size = self._sizes[-1]
        if number < first:  # A replay passes through the batches that had an earlier size.
            size = max(each for each in self._sizes if each[0] <= number)[1]
        indices = list(itertools.islice(self._items, size))
        self.is_exhausted = len(indices) < size
        return [indices] if indices and not (self.is_exhausted and self._drop_last) else []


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
