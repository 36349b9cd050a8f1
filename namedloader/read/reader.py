"""The contract of a reader, and what all kinds share: noting which sample is slow or bad."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, NamedTuple

from ..collate.context import CollateContext, CollateError
from ..resume.generators import SavedGlobalRng
from ..resume.lanes import LaneReport
from ..resume.position import SourcePosition, Task
from ..resume.seeding import Seeded, seed_globals
from ..run.stats import MOST_SLOW
from .duplicates import Watch
from .recipe import Recipe
from .records import Skipped, Slow, Start
from .status import WorkerStatus, shown
from .transforms import TransformSeeder

UNSEEDED = contextlib.nullcontext()
# Timing a sample as quick as this would slow it down, so after so many batches of them it stops.
_QUICK_SAMPLE_SECONDS = 0.00002
_TIMED_BATCHES = 32

# Gives the tasks that wait behind the present one, each once. It raises if none is wanted any more.
Coming = Callable[[], Iterable[Task]]


class Abandoned(Exception):
    """Nobody waits any more for the batch that is being made."""


class Host(NamedTuple):
    """What a reader needs of the place where it runs."""

    status: WorkerStatus
    context: CollateContext
    is_private: bool  # Whether it has a process, and so the global generators, to itself.
    saved_rng: SavedGlobalRng
    coming: Coming
    transforms: TransformSeeder

    def seeding(self, seed: int, indices: object = None) -> AbstractContextManager[object]:
        """:param indices: those that will be read, if they are known."""
        if self.transforms.is_needed():
            return self._seeding_all(seed, indices)
        return self._seeding_globals(seed)

    @contextlib.contextmanager
    def _seeding_all(self, seed: int, indices: object) -> Iterator[None]:
        with self._seeding_globals(seed), self.transforms.seeding(seed, indices):
            yield

    def _seeding_globals(self, seed: int) -> AbstractContextManager[object]:
        if not self.is_private:
            return Seeded(seed)
        seed_globals(seed)
        return UNSEEDED


@dataclasses.dataclass(slots=True)
class Read:
    """The samples of one batch, or of one item where there is no batching."""

    samples: Any  # A sequence, unless the dataset's __getitems__ returns something else.
    indices: Sequence[object]
    slowest: Slow | None = None
    skipped: list[Skipped] | None = None
    error: Exception | None = None
    seconds: float | None = None  # The sum over its calls, where they ran at the same time.
    # If the error has ended a stream: what was read before it, and the index at which it came.
    before_error: tuple[Read, int] | None = None

    def skip(self, failures: Mapping[int, Exception]) -> None:
        """Leave out the samples at these positions."""
        if failures:
            samples, indices = list(self.samples), list(self.indices)
            gone = [Skipped(indices[at], failures[at]) for at in sorted(failures)]
            self.skipped = [*(self.skipped or ()), *gone]
            self.samples = [each for at, each in enumerate(samples) if at not in failures]
            self.indices = [each for at, each in enumerate(indices) if at not in failures]

    def skip_nones(self, failures: Mapping[int, Exception]) -> None:
        """A None stands for each of the failures, or is the dataset's own."""
        nones = [at for at, sample in enumerate(self.samples) if sample is None]
        self.skip({at: failures.get(at) or is_none(self.indices[at]) for at in nones})


def is_none(index: object) -> CollateError:
    error = CollateError(f"sample {shown(index)} is None.")
    error.index = index
    return error


class Inspector:
    """A `collate_fn` that is given all that was read, with the indices and the failures. The loader
    then neither raises those nor counts them as skipped."""

    def __call__(self, read: Read) -> object:
        raise NotImplementedError


class Reader:
    """Turns tasks into samples, from one copy of a dataset and for one epoch after another."""

    _last_good: Sequence[object] = ()  # An index, for filler where the keys are not numbers.

    def __init__(self, recipe: Recipe, host: Host) -> None:
        self._recipe, self._host = recipe, host
        self._slow_times = [0.0] * MOST_SLOW  # A heap.
        self._timed_batches = _TIMED_BATCHES  # While it is above 0, each sample is timed.

    def restore(self, start: Start) -> None:
        """Begin an epoch at the start's position."""
        self._slow_times, self._timed_batches = [0.0] * MOST_SLOW, _TIMED_BATCHES

    def read(self, task: Task) -> Read | None:
        """None at the end of a stream."""
        raise NotImplementedError

    def close(self) -> None:
        """Drop what has been read ahead."""

    def snapshot(self) -> SourcePosition | None:
        """The position after the last task, if the dataset has one."""
        raise NotImplementedError

    def lane_report(self) -> LaneReport | None:
        """Of a corpus: the position of the last task's lane."""
        return None

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        """The context in which the task's batch is read and collated."""
        raise NotImplementedError

    def watch(self) -> Watch | None:
        """What tells whether several workers repeat each other."""
        raise NotImplementedError

    def substitutes(self, task: Task) -> Iterator[Task]:
        """Tasks to try for filler, once every sample of this one has been skipped."""
        return iter(())

    def check_batch(self, read: Read, batch: object) -> None:
        """Warn of what only the collated batch shows."""

    def dataset_indices(self, read: Read) -> Sequence[object] | None:
        """Each sample's index in the dataset, if it has one."""
        return None

    def _slowest(self, stamps: list[float], indices: Sequence[object]) -> Slow | None:
        """The slowest sample between these times, if it is among the slowest so far."""
        if stamps[-1] - stamps[0] <= self._slow_times[0]:
            return None
        times = list(map(operator.sub, stamps[1:], stamps))
        seconds = max(times)
        if heapq.heappushpop(self._slow_times, seconds) == seconds:
            return None
        return Slow(indices[times.index(seconds)], seconds)

    def _slowest_of_batch(self, stamps: list[float], indices: Sequence[object]) -> Slow | None:
        """Without a time for each sample, a slow batch is reported whole."""
        was_timed = len(stamps) > 1
        seconds = (stamps[-1] if was_timed else perf_counter()) - stamps[0]
        if seconds > _QUICK_SAMPLE_SECONDS * len(indices):
            self._timed_batches = _TIMED_BATCHES
            if not was_timed:
                whole = indices[0] if len(indices) == 1 else list(indices)
                return self._slowest([0.0, seconds], [whole])
        elif was_timed:
            self._timed_batches -= 1
        return self._slowest(stamps, indices) if was_timed else None

    def _finished(
        self,
        samples: list[object],
        indices: Sequence[object],
        stamps: list[float],
        failures: dict[int, Exception],
    ) -> Read:
        read = Read(samples, indices, self._slowest_of_batch(stamps, indices))
        if self._recipe.may_skip:
            read.skip_nones(failures)
        if self._recipe.fills and len(read.indices):
            self._last_good = read.indices[:1]
        return read
