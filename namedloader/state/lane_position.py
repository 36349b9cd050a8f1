"""The position in a corpus: the position of each lane, and the plan that all lanes follow.

The names of these tuples' fields are keys of the stored state, so renaming one needs a migration.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .own_state import OwnState


class Place(NamedTuple):
    """A place in one source of a corpus. `sources/division.py` says what an offset in files is."""

    pass_number: int = 0
    offset: int = 0


# A dataset's own state from before each block of samples that a resume would read again.
BlockStates = tuple[tuple[Place, OwnState], ...]


class ShufflePosition(NamedTuple):
    """The position of one source in one lane. Samples are counted in their shuffled order."""

    start: Place = Place()  # Of the oldest shuffle window with a sample that is in no batch yet.
    first: int = 0  # The ordinal of that window's first sample.
    taken: int = 0  # How many samples the lane has taken.
    formed: int = 0  # How many samples have been in a window.
    end: Place = Place()  # Of the latest window.
    failed: tuple[Place, ...] = ()  # What has been left out since `start`.
    block_states: BlockStates = ()


class LanePosition(NamedTuple):
    """The position of one lane."""

    turns: int = 0  # How many tasks the lane has answered.
    has_ended: bool = False
    taken: int = 0  # How many samples it has taken from all its sources.
    sources: tuple[ShufflePosition, ...] = ()  # One for each source, once the lane has begun.
    # The source and the ordinal of each sample that has been taken and waits for a batch.
    held_sources: tuple[int, ...] = ()
    held_ordinals: tuple[int, ...] = ()
    progress: tuple[int, ...] = ()  # What the batcher has decided about the held samples.


class LaneReport(NamedTuple):
    """What a worker says of a lane, along with a batch."""

    lane: int
    position: LanePosition
    failed_files: tuple[tuple[str, int], ...]  # Each with its place among the skipped samples.


class LanePlan(NamedTuple):
    """What is settled when an epoch begins, and holds on any hardware."""

    count: int  # type: ignore[assignment]
    seed: int | None
    cuts: tuple[tuple[int, ...], ...]  # For each source.
    reshuffles: bool = True  # Whether each pass over a dataset has an order of its own.


class Stage(NamedTuple):
    """A part of an epoch in which neither the ranks nor the weights have changed."""

    world_size: int
    weights: tuple[float, ...]
    first_batch: int  # The count of batches that each rank went on from.
    # Once it is over, the steps of each rank. One number stands for all.
    steps: tuple[int, ...] = ()


class Lanes(NamedTuple):
    """The lanes whose position is known here, and what a replay needs to find the others'."""

    plan: LanePlan
    stages: tuple[Stage, ...]
    positions: dict[int, LanePosition]
    failed_files: tuple[str, ...] = ()  # Each counts once, however many lanes share it.
    # The keys that a sampler has chosen for a packed dataset. A resume runs the sampler again.
    keys: Sequence[object] | None = None

    def after(self, report: LaneReport) -> Lanes:
        positions = self.positions | {report.lane: report.position}
        news = [file for file, _ in report.failed_files if file not in self.failed_files]
        return Lanes(self.plan, self.stages, positions, (*self.failed_files, *news), self.keys)

    def of_worker(self, worker: int, workers: int) -> Lanes:
        own = sorted(self.positions)[worker::workers]
        return self._replace(positions={lane: self.positions[lane] for lane in own})
