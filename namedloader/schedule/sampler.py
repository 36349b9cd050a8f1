"""The order that a sampler gives, be it torch's or the user's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import WrapperDescriptorType

from torch.utils import data

from ..errors import START_AFRESH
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

UNREPEATED = (
    "the sampler did not repeat its order, so the rest of this epoch would repeat or miss samples. "
    "To make later states resumable, pass seed= and let the sampler draw from the global "
    f"generators, or give it state_dict() and load_state_dict(). {START_AFRESH}"
)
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

    @functools.cached_property
    def _is_known(self) -> bool:
        return KNOWN_SAMPLERS.issuperset(map(type, layers_of(self._ordering.sampler)))

    def begin(self, position: Position) -> None:
        self._set_up(position)
        self._recorder.note_carried()
        self._recorder.note_opening_state()

    def _set_up(self, position: Position) -> None:
        sampler, seed = self._ordering.sampler, self._ordering.order_seed
        epoch = position.seeds.epoch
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
        self._recorder = Recorder(self._sampler, position.order)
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
        if position.order.taken > position.order.covered:
            if expected is not None and expected.crc is not None:
                is_same = digest[:3] == expected[:3]
            else:
                is_same = checksum is None or [checksum] == list(map(version_1.checksum, last))
            if not is_same:
                raise RuntimeError(UNREPEATED)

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

    def snapshot(self) -> SourcePosition:
        return self._recorder.position

    def rewind(self, snapshot: SourcePosition) -> None:
        if not self._can_rewind:
            self._recorder.continue_as(snapshot)
            return
        self._recorder = Recorder(self._sampler, snapshot)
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


class SamplerSteps(SamplerSchedule):
    """Every rank runs the whole sampler, and keeps its own batch of each step.

    To see the epoch's end in time, the sampler may run ahead of the position.
    """

    def _set_up(self, position: Position) -> None:
        super()._set_up(position)
        # The tasks that the sampler has given, each with the position after it. Those from `_next`
        # on are in no step yet. The ones before it are kept for one step, for `rewind`.
        self._given: list[tuple[Task, SourcePosition]] = []
        self._next, self._digest = 0, list[int]()
        self._before: SourcePosition | None = None  # The position before the first of those tasks.

    def left(self, most: int) -> int:
        """Return how many batches are left, but no more than `most`."""
        given = self._given
        while len(given) - self._next < most:
            before = super().snapshot()
            if (task := super().next_task()) is None:
                break
            after = super().snapshot()
            if not given:  # The first task has also noted how the epoch began.
                self._before = before._replace(start=after.start, carried=after.carried)
            given.append((task, after))
        return min(len(given) - self._next, most)

    def _take(self, count: int) -> list[tuple[SourcePosition, Task]]:
        if self._next:
            self._before, self._given, self._next = (
                self._given[self._next - 1][1],
                self._given[self._next :],
                0,
            )
        taken = self._given[: self.left(count)]
        befores = [self._before, *(after for _, after in taken)]
        if not self._digest:
            indices = (task.indices for task, _ in taken[: self._ordering.ranks.world_size])
            self._digest = [functools.reduce(_digested, indices, Digest()).crc or 0]
        self._next = len(taken)
        return [(before, task) for before, (task, _) in zip(befores, taken) if before]  # noqa: B905

    def next_step(self, ranks: Ranks) -> Step:
        tasks = [task for _, task in self._take(ranks.world_size)]
        return Step(
            len(tasks), tasks[ranks.rank if ranks.rank < len(tasks) else 0] if tasks else None
        )

    def rest(self) -> list[tuple[SourcePosition, Task]]:
        """Take every task that is left. Return each with the position before it."""
        return self._take(sys.maxsize)

    def snapshot(self) -> SourcePosition:
        if self._next == len(self._given):
            return super().snapshot()
        return self._given[self._next - 1][1] if self._next else self._before or SourcePosition()

    def rewind(self, snapshot: SourcePosition) -> None:
        self._next = sum(task.number < snapshot.taken for task, _ in self._given)
        super().rewind(self._given[-1][1] if self._given else snapshot)

    def order_digest(self) -> int | None:
        return self._digest[0] if self._digest else None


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
