"""What a source needs of the worker, thread or loop in which it is read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from ..collate.context import CollateContext, Destination
from ..foreign.transforms import TransformSeeder
from ..notices import Warn
from ..rng.generators import SavedGlobalRng
from ..rng.seeding import SampleSeeds, Seeded, seed_globals
from ..state.position import Task
from .status import IDLE, WorkerStatus
from .timing import SampleTimer

UNSEEDED = contextlib.nullcontext()

# Gives each task that waits behind the present one, once. It raises Abandoned if the loop has left.
Coming = Callable[[], Iterable[Task]]


class Abandoned(Exception):
    """Nobody waits any more for the batch that is being made."""


@dataclass
class Host:
    """The defaults serve a source that is read outside our loader."""

    status: WorkerStatus = field(default_factory=lambda: [0, IDLE])
    context: CollateContext = field(default_factory=lambda: CollateContext(Destination.CALLER))
    is_private: bool = False  # Whether it has a process, and so the global generators, to itself.
    must_repeat: bool = False  # Whether `seed=` has asked for the same batches in every run.
    saved_rng: SavedGlobalRng = field(default_factory=SavedGlobalRng)
    coming: Coming = tuple
    transforms: TransformSeeder = field(default_factory=lambda: TransformSeeder(None))
    timer: SampleTimer = field(default_factory=SampleTimer)
    warn: Warn = lambda key, text: None
    sample_seeds: SampleSeeds | None = None  # For the present task of a corpus.

    def seeding(self, seed: int, indices: object = None) -> AbstractContextManager[object]:
        """:param indices: the indices that will be read, if they are known."""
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
