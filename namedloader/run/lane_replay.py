"""Finds the positions of lanes that a loaded state lacks, by making their batches again."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import add_note
from ..plan.loader_plan import Plan
from ..ranks import Ranks
from ..schedule.dealing import Dealer
from ..schedule.turns import LaneTurns
from ..sources.status import IDLE
from ..state.lane_position import LanePlan, Lanes
from ..state.position import SourcePosition, Start
from ..workers.fetcher import Fetcher


def with_lanes(
    plan: Plan, warn: Callable[[str, str], None], dealer: Dealer, lanes: Lanes, needed: range
) -> Lanes:
    """Every rank has taken as many steps as those whose state is here."""
    missing = [number for number in needed if number not in lanes.positions]
    if not missing:
        return lanes
    warn(
        "replay",
        "the state lacks other ranks' lanes, so the epoch is read again from its start, which is "
        "slow. Load all ranks' states: as a list, or with torch.distributed.checkpoint.",
    )
    unplanned = lanes.plan if lanes.plan.version_2 else LanePlan(0, 0, lanes.plan.seed, {})
    found = lanes._replace(plan=unplanned, stages=(), positions={}, broken=())
    for stage in lanes.stages:
        found, count = dealer.entered(found, stage, range), stage.world_size
        is_last = len(found.stages) == len(lanes.stages)
        for rank in sorted({number % count for number in missing}) if is_last else range(count):
            own = {n: found.positions[n] for n in Ranks(rank, count).of(found.plan.count)}
            steps = stage.steps[rank % len(stage.steps)]
            after = _after(steps, found._replace(positions=own), plan)
            found = after._replace(positions=found.positions | after.positions)
    positions = {number: found.positions[number] for number in missing} | lanes.positions
    return lanes._replace(positions=positions, broken=found.broken)


def _after(steps: int, lanes: Lanes, plan: Plan) -> Lanes:
    fetcher, turns, number = Fetcher(plan.recipe, 0, [0, IDLE]), LaneTurns(lanes), 0
    fetcher.begin(Start(0, "resume", SourcePosition(), None, None, None, False, lanes=lanes))
    try:
        while steps > 0 and (task := turns.task_from(number)) is not None:
            delivery, number = fetcher.fetch(task), task.number + 1
            if delivery.error is not None:
                add_note(delivery.error, "The corpus was being read again, to find its place.")
                raise delivery.error
            assert delivery.lane is not None
            lanes, steps = lanes.after(delivery.lane), steps - (delivery.outcome == "batch")
            if delivery.outcome == "end":
                turns.end(turns.lane_of(task), delivery.lane)
    finally:
        fetcher.close()
    return lanes
