"""The Plan: the four parts that a loader's arguments call for."""

from __future__ import annotations

import dataclasses
import functools
import math

from torch import distributed

from ..batching.reader import Batching
from ..notices import Warn
from ..rng.generators import SavedGlobalRng
from ..schedule.ordering import Ordering, Schedule
from ..sources.kinds import Source
from ..workers.interface import Recipe, Staffing


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that an iterator knows of its loader. `build_plan` makes it, and nothing changes it."""

    source: Source
    batching: Batching
    ordering: Ordering
    workers: Staffing
    # Release 0.3.0 read every Mix in lanes. An epoch that it began is finished under this plan.
    in_lanes: Plan | None = None

    def for_lanes(self, has_lanes: bool) -> Plan:
        """Return the plan that goes on from a position which has lanes, or has none."""
        if self.in_lanes is None or not has_lanes:
            return self
        return dataclasses.replace(self.in_lanes, workers=self.workers)

    def schedule(self, saved_rng: SavedGlobalRng, refuse: Warn) -> Schedule:
        return self.ordering.kind(self.ordering, self.source, self.batching, saved_rng, refuse)

    @property
    def recipe(self) -> Recipe:
        return Recipe(
            self.source, self.batching, self.workers.init_fn, self.workers.compares_streams
        )

    def with_workers(self, count: int) -> Plan:
        return dataclasses.replace(self, workers=dataclasses.replace(self.workers, count=count))

    def tasks_in_flight(self, calls: float = 1) -> int:
        """Return how many tasks are open at a time, or 0 if each is made as the loop asks for it.

        :param calls: how many calls of the dataset read one batch.
        """
        workers = self.workers
        if not self.source.overlaps_batches:
            return workers.count * workers.prefetch_factor
        # As many tasks again wait behind those being read, so that one slow sample stops no others.
        reading = math.ceil(self.source.concurrent_reads / max(calls, 1))
        return max(workers.count, 1) * (reading + max(reading, workers.prefetch_factor))

    @functools.cached_property
    def pipe_group(self) -> object:
        """The group over which the ranks agree on a DataPipe's seed."""
        is_joined = distributed.is_available() and distributed.is_initialized()
        return distributed.new_group(backend="gloo") if is_joined else None
