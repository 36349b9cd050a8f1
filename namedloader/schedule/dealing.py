"""Plans the lanes of an epoch, and deals what is left of it out again when a resume needs that."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from ..errors import START_AFRESH
from ..sources.corpus import Corpus
from ..sources.division import Row, in_turns, place_in_row
from ..sources.lane_plans import lane_plan
from ..sources.ranges import Passes
from ..sources.remaining import left_in
from ..state.lane_position import (
    FilePlace,
    LanePlan,
    LanePosition,
    Lanes,
    Range,
    SourcePlace,
    Stage,
)

# The lanes may be many passes apart in a tiny source. Only its first and its latest are finished.
_FINISHED_PASSES = 3
_LEAST_WEIGHT = 1e-6

# Takes a lane's number, and returns that lane's part of some ranges.
Parts = Callable[[int], list[Range]]


@dataclasses.dataclass(frozen=True)
class Dealer:
    """Every rank comes to the same lanes, from the same position."""

    corpus: Corpus
    shuffles: bool
    run: int
    is_packed: bool

    def passes(self, plan: LanePlan) -> list[Passes]:
        return [Passes(self.corpus, n, plan, self.shuffles) for n in range(len(self.corpus.names))]

    def plan(self, count: int, ranks: int, seed: int | None) -> LanePlan:
        options = {"shuffles": self.shuffles, "run": self.run, "is_packed": self.is_packed}
        return lane_plan(self.corpus, count, ranks, seed, **options)  # type: ignore[arg-type]

    def entered(self, lanes: Lanes, stage: Stage, numbers: Callable[[int], range]) -> Lanes:
        """Return the lanes as a new stage begins.

        :param numbers: takes the count of all lanes, and returns those that are wanted.
        """
        old, stages = lanes.plan, (*lanes.stages, stage)
        plan, positions = old, lanes.positions
        if old.version_2 is None:
            new = self.plan(*stage.deal or old[:2], old.seed)  # type: ignore[call-arg]
            is_reweighed = bool(lanes.stages) and stage.weights != lanes.stages[-1].weights
            deals = old.deals + bool(lanes.stages and (stage.deal or is_reweighed))
            plan = old._replace(sources=new.sources | old.sources, deals=deals)
            if stage.deal:
                # A dataset's blocks stay as they are, since each has its own seed.
                kept = [p.name for p in self.passes(plan) if p.files is None]
                sources = plan.sources | {n: s for n, s in new.sources.items() if n not in kept}
                plan = new._replace(sources=sources, deals=deals)
                positions = self._dealt(lanes, plan, numbers(plan.count))
            elif is_reweighed:
                positions = {number: _reweighed(each) for number, each in positions.items()}
        own = {number: positions.get(number, LanePosition()) for number in numbers(plan.count)}
        if old.version_2 is None:
            own = self._begun(own, plan)
        return lanes._replace(plan=plan, stages=stages, positions=own)

    def _begun(self, positions: dict[int, LanePosition], plan: LanePlan) -> dict[int, LanePosition]:
        """List each lane's first ranges now, since a later loader may lack their source."""
        all_passes, begun = self.passes(plan), {}
        for number, position in positions.items():
            if (sources := position.sources) is not None:
                fresh = [each for each in all_passes if each.name not in sources]
                sources = sources | {
                    p.name: SourcePlace(tuple(p.part_of(number, 0)), 1) for p in fresh
                }
            begun[number] = position._replace(sources=sources)
        return begun

    def _dealt(self, lanes: Lanes, plan: LanePlan, numbers: range) -> dict[int, LanePosition]:
        positions = [each for _, each in sorted(lanes.positions.items())]
        held = [each for position in positions for each in position.held]
        states = tuple({s[:3]: s for p in positions for s in p.block_states}.values())
        places: dict[int, dict[str, SourcePlace]] = {number: {} for number in numbers}
        for name in lanes.plan.sources:
            found = {
                number: position.sources.get(name, SourcePlace())
                for number, position in sorted(lanes.positions.items())
                if position.sources is not None
            }
            next_pass = max([1, *(place.next_pass for place in found.values())])
            tiers = list(self._tiers(name, found, next_pass, lanes.plan, plan))
            for number in numbers:
                ranges = tuple(each for parts in tiers for each in parts(number))
                places[number][name] = SourcePlace(ranges, next_pass)
        return {
            n: LanePosition(0, False, places[n], tuple(held[n :: plan.count]), (), states)
            for n in numbers
        }

    def _tiers(
        self, name: str, found: dict[int, SourcePlace], next_pass: int, old: LanePlan, new: LanePlan
    ) -> Iterator[Parts]:
        """Each lane gets an equal part of each tier, so that the lanes stay level."""
        ranges = [each for place in found.values() for each in place.ranges]
        if name not in self.corpus.names:  # It has been removed, and may come back.
            if not all(place.next_pass for place in found.values()):
                raise ValueError(
                    f"a rank had not begun the epoch, so its part of the removed source {name!r} "
                    f"is unknown. Pass the states that all ranks took at one step. {START_AFRESH}"
                )
            yield lambda lane: sorted(ranges[lane :: new.count])
            return
        number = self.corpus.names.index(name)
        before, passes = (Passes(self.corpus, number, each, self.shuffles) for each in (old, new))
        for pass_number in sorted({0, *range(max(next_pass - _FINISHED_PASSES, 0), next_pass)}):
            parts = [each for each in ranges if each.pass_number == pass_number]
            for lane, place in found.items():
                parts += before.part_of(lane, pass_number) if place.next_pass <= pass_number else []
            is_one_file = passes.files is None or passes.length == 1
            yield from (
                _of_one_file(parts, passes) if is_one_file else _of_files(parts, before, passes)
            )


def _reweighed(position: LanePosition) -> LanePosition:
    """A lane that has ended may have more to give under other weights."""
    if position.sources is None:
        return position
    sources = {name: SourcePlace(*place[:2]) for name, place in position.sources.items()}
    return position._replace(turns=0, has_ended=False, sources=sources)


def _in_a_row(passes: Passes, groups: Sequence[Range], weigh: Callable[[Range], float]) -> Parts:
    groups, plan = sorted(groups), passes.plan
    row = Row(groups, [max(weigh(group), _LEAST_WEIGHT) for group in groups], plan.count)
    return lambda lane: row.part(place_in_row(lane, plan, passes.shuffles)) if groups else []


def _of_files(parts: list[Range], before: Passes, passes: Passes) -> Iterator[Parts]:
    def weigh(group: Range) -> float:
        # Lanes that share one group are equally far in it, so its records need not be estimated.
        return left_in(passes, group._replace(files=()) if before.groups == 1 else group)

    groups = [group for part in parts for group in passes.groups_of(part)]
    yield _in_a_row(passes, [group for group in groups if group.files], weigh)
    yield _in_a_row(passes, [group for group in groups if not group.files], weigh)


def _of_one_file(parts: list[Range], passes: Passes) -> Iterator[Parts]:
    """Beyond the lane that has come furthest, the new lanes go through the records together."""

    def place(part: Range) -> FilePlace:
        return part.files[0] if part.files else FilePlace()

    def weigh(part: Range) -> float:
        return float(part.share.fraction) * (part.limit - place(part).start)

    parts = [p._replace(limit=min(place(p).end, p.limit)) if place(p).is_done else p for p in parts]
    for limit, run in itertools.groupby(sorted(parts, key=lambda p: p.limit), lambda p: p.limit):
        same = list(run)
        front = max(map(place, same), key=lambda each: each.end)
        is_whole = sum(part.share.fraction for part in same) == 1 and front.end < limit
        behind = [part._replace(limit=front.end) for part in same] if is_whole else same
        yield _in_a_row(passes, [part for part in behind if weigh(part) > 0], weigh)
        if is_whole:
            rest = Range(same[0].pass_number, limit=limit, files=(front._replace(start=front.end),))
            yield lambda lane, rest=rest: [in_turns(rest, passes.width, lane, passes.plan.count)]  # type: ignore[misc]
