"""The position in a corpus: that of each lane, and the plan that all lanes follow."""

from __future__ import annotations

from typing import NamedTuple


class Cursor(NamedTuple):
    """A place in a source. `data/division.py` says what a spot is."""

    lap: int = 0
    spot: int = 0


class FeedPosition(NamedTuple):
    """The place of one source in one lane. Samples are counted in their shuffled order."""

    start: Cursor = Cursor()  # Of the oldest window with a sample that is in no batch yet.
    first: int = 0  # The ordinal of that window's first sample.
    drawn: int = 0
    formed: int = 0  # How many samples have been in a window.
    end: Cursor = Cursor()  # Of the latest window.
    failed: tuple[Cursor, ...] = ()  # What has been left out since `start`.


class LanePosition(NamedTuple):
    """The place of one lane."""

    turns: int = 0  # The tasks that it has answered.
    has_ended: bool = False
    draws: int = 0  # From the mixture.
    feeds: tuple[FeedPosition, ...] = ()  # One for each source, once the lane has begun.
    # The samples that have been drawn and wait for a batch: their sources, and their ordinals.
    held_sources: tuple[int, ...] = ()
    held_ordinals: tuple[int, ...] = ()
    progress: tuple[int, ...] = ()  # What the batcher has decided about those.


class LaneReport(NamedTuple):
    """What a worker says of a lane, along with a batch."""

    lane: int
    position: LanePosition
    counts: dict[str, tuple[int, int]]  # By source: the batch's samples, and packed elements.
    failed_files: tuple[tuple[str, int], ...]  # Each with its place among the skipped samples.


class Plan(NamedTuple):
    """What is settled when an epoch begins, and holds on any hardware."""

    count: int  # type: ignore[assignment]
    seed: int | None
    cuts: tuple[tuple[int, ...], ...]  # For each source.


class Stage(NamedTuple):
    """A part of an epoch in which neither the ranks nor the weights have changed."""

    world_size: int
    weights: tuple[float, ...]
    first_batch: int  # The count of batches that each rank went on from.
    # Once it is over, the steps of each rank. One number stands for all.
    steps: tuple[int, ...] = ()


class Lanes(NamedTuple):
    """The lanes whose position is known here, and what a replay needs to find the others'."""

    plan: Plan
    stages: tuple[Stage, ...]
    positions: dict[int, LanePosition]
    failed_files: tuple[str, ...] = ()  # Each counts once, however many lanes share it.

    def after(self, report: LaneReport) -> Lanes:
        positions = self.positions | {report.lane: report.position}
        news = [file for file, _ in report.failed_files if file not in self.failed_files]
        return Lanes(self.plan, self.stages, positions, (*self.failed_files, *news))

    def of_worker(self, worker: int, workers: int) -> Lanes:
        own = sorted(self.positions)[worker::workers]
        return self._replace(positions={lane: self.positions[lane] for lane in own})
