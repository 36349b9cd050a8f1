"""The position in a corpus: the position of each lane, and the plan that all lanes follow.

A position lists what is *left*: ranges of records, and samples that wait for a batch. Whether a
record belongs to a range follows from its file and its number alone. The ranges can therefore be
divided again among any lanes, and a file that fails never moves another file's records.

These tuples are stored with their fields in this order, so any change needs a migration.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from .own_state import OwnState

RECORD_BITS = 32
WHOLE = 1 << RECORD_BITS
# Multiples of the golden ratio fill any part of 0 to 1 evenly, however few of them are taken.
GOLDEN = round(WHOLE * (5**0.5 - 1) / 2)
NO_LIMIT = 1 << 62
# The turns in which a rank joins its lanes' last samples are numbered from here.
FIRST_JOINED_TURN = 1 << 40

# The samples that a lane holds at its end, as bytes if they come from another process.
Rest = list[Any] | bytes | bytearray


class Share(NamedTuple):
    """Some of a file's records. They are counted in runs of `width`, and every `stride`-th run is a
    candidate. Each candidate has a fraction, which must lie between `low` and `high`."""

    low: int = 0
    high: int = WHOLE
    width: int = 1
    stride: int = 1
    phase: int = 0

    @property
    def fraction(self) -> Fraction:
        return Fraction(self.high - self.low, WHOLE * self.stride)

    def records(self, place: int, start: int, stop: int) -> Sequence[int]:
        """Return its records between two numbers. The file's place in the pass shifts the runs, or
        one lane would get every file's first record."""
        low, high, width, stride, phase = self
        first, end = start // width + place, (stop - 1) // width + place + 1
        own = range(first + (phase - first) % stride, end, stride)
        if high - low == WHOLE and 1 in (width, stride):
            is_all = stride == 1
            return range(start, stop) if is_all else range(own.start - place, stop, stride)
        runs = [run - place for run in own if low <= run // stride * GOLDEN % WHOLE < high]
        if width == 1:
            return runs
        return [n for r in runs for n in range(max(r * width, start), min(r * width + width, stop))]


class FilePlace(NamedTuple):
    """How far a lane has read one file, or one map-style dataset."""

    start: int = 0  # The present shuffle window has the records from `start` to `end`.
    end: int = 0
    is_done: bool = False  # Whether the file has no more records for this lane.
    checked: int = 0  # How many records `crc` covers.
    crc: int = 0


class Range(NamedTuple):
    """A share of some files in one pass over a source. A map-style dataset counts as one file."""

    pass_number: int
    first: int = 0  # The files are those from `first` to `stop` in the order of that pass.
    stop: int = 1
    share: Share = Share()
    limit: int = NO_LIMIT  # Only records with lower numbers belong to it.
    files: tuple[FilePlace, ...] = ()  # Once it has been begun, and is therefore one group.
    threshold: int = 0  # Of the present window, the records with lower sort keys have been taken.


class SourcePlace(NamedTuple):
    """The position of one source in one lane."""

    ranges: tuple[Range, ...] = ()
    next_pass: int = 0  # The lane takes its part of this pass from the plan, once it needs more.
    # What the lane has taken since the weights were set: its sum along `Mix(by=)`, and its count.
    size: int = 0
    samples: int = 0


class Held(NamedTuple):
    """A sample that has been taken, and is not yet wholly in a batch."""

    source: str
    pass_number: int
    place: int
    record: int
    seed: int  # Under which `transform=` ran.
    used: int = 0  # How much of it earlier packed batches hold.


class BlockState(NamedTuple):
    """A dataset's own state from before a block of rows that a resume would read again."""

    source: str
    pass_number: int
    first: int
    state: OwnState


class LanePosition(NamedTuple):
    """The position of one lane."""

    turns: int = 0  # How many tasks the lane has answered.
    has_ended: bool = False
    # By name. It is None if the lane's rank has finished the epoch, so that nothing is known of it.
    sources: dict[str, SourcePlace] | None = {}  # noqa: RUF012
    held: tuple[Held, ...] = ()
    progress: tuple[int, ...] = ()  # What the batcher has decided about the held samples.
    block_states: tuple[BlockState, ...] = ()
    version_2: dict[str, Any] | None = None  # In place of `sources` and `held`.


class LaneReport(NamedTuple):
    """What a worker says of a lane, along with a batch."""

    lane: int
    position: LanePosition
    # Each file that has failed, by source and number, with its place among the skipped samples.
    broken: tuple[tuple[str, int, int], ...] = ()
    rest: Rest | None = None
    reads: tuple[int, int] = (0, 0)  # The records that the user's `read` has given, and those kept.


class Joining(NamedTuple):
    """A task's order to make batches of the samples that a rank's ended lanes hold."""

    position: LanePosition
    rests: Sequence[Rest]  # Any sample that is not among them is read again.


class SourcePlan(NamedTuple):
    """How the lanes divide each new pass over a source."""

    groups: int
    width: int
    identity: str


class LanePlan(NamedTuple):
    """What holds on any hardware, until the ranges are dealt out again."""

    count: int  # type: ignore[assignment]
    ranks: int  # The lanes that so many ranks would each have lie side by side in the files.
    seed: int | None
    sources: dict[str, SourcePlan]
    deals: int = 0  # How often the lanes have begun to count their turns anew.
    version_2: dict[str, Any] | None = None  # The plan of an epoch that release 0.3.0 began.


class Stage(NamedTuple):
    """A part of an epoch in which neither the ranks nor the weights have changed."""

    world_size: int
    weights: dict[str, float]
    first_batch: int  # The count of batches that each rank went on from.
    # Once it is over, the steps of each rank. One number stands for all.
    steps: tuple[int, ...] = ()
    deal: tuple[int, ...] = ()  # If it began with new lanes: the `count` and `ranks` of their plan.


class Lanes(NamedTuple):
    """The lanes whose position is known here, and what a replay needs to find the others'."""

    plan: LanePlan
    stages: tuple[Stage, ...]
    positions: dict[int, LanePosition]
    broken: tuple[tuple[str, int], ...] = ()  # Each file counts once, however many lanes share it.
    options: str = ""  # Those that a replay depends on. It is empty if they have changed.
    # The keys that a sampler has chosen for a packed dataset. A resume runs the sampler again.
    keys: Sequence[object] | None = None

    def after(self, report: LaneReport) -> Lanes:
        positions, broken = self.positions, self.broken
        if report.position.turns > FIRST_JOINED_TURN:  # That lane holds the rest of all lanes.
            ended = {n: p for n, p in positions.items() if p.has_ended}
            positions = positions | {
                n: p._replace(held=(), block_states=()) for n, p in ended.items()
            }
        broken += tuple(each[:2] for each in report.broken if each[:2] not in broken)
        positions = positions | {report.lane: report.position}
        return Lanes(self.plan, self.stages, positions, broken, self.options, self.keys)

    def of_worker(self, worker: int, workers: int) -> Lanes:
        own = sorted(self.positions)[worker::workers]
        return self._replace(positions={lane: self.positions[lane] for lane in own})
