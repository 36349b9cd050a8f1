"""Finds the positions of lanes that a loaded state lacks, by making their batches again."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable

from ..errors import add_note
from ..plan.loader_plan import Plan
from ..ranks import Ranks
from ..sources.status import IDLE
from ..state.lane_position import LanePosition, Lanes, Stage
from ..state.position import SourcePosition, Start, Task
from ..workers.fetcher import Fetcher


def with_own_lanes(plan: Plan, warn: Callable[[str, str], None], lanes: Lanes) -> Lanes:
    """Every rank has taken as many steps as those whose state is here."""
    (rank, world_size), count = plan.ordering.share, lanes.plan.count
    if all(number in lanes.positions for number in plan.ordering.share.of(count)):
        return lanes
    warn(
        "replay",
        "the state lacks this rank's lanes, so the epoch is read again from its start, which is "
        "slow. Load all ranks' states: as a list, or with torch.distributed.checkpoint.",
    )
    # How far a lane has come depends on the others that have shared a rank with it.
    step = math.gcd(world_size, *(stage.world_size for stage in lanes.stages))
    found = lanes._replace(
        positions=dict.fromkeys(Ranks(rank % step, step).of(count), LanePosition())
    )
    for stage in lanes.stages:
        found = _after(stage, found._replace(stages=(stage,)), plan)
    return lanes._replace(
        positions=found.positions | lanes.positions, failed_files=found.failed_files
    )


def _after(stage: Stage, lanes: Lanes, plan: Plan) -> Lanes:
    count, fetcher = lanes.plan.count, Fetcher(plan.recipe, 0, [0, IDLE])
    fetcher.begin(Start(0, "resume", SourcePosition(), None, None, None, False, lanes=lanes))
    left = dict(enumerate(stage.steps * (stage.world_size // len(stage.steps))))
    due = sorted(p.turns * count + n for n, p in lanes.positions.items() if not p.has_ended)
    while due:
        number = heapq.heappop(due)
        rank = number % count % stage.world_size
        if left[rank] > 0:
            delivery = fetcher.fetch(Task(number, None, None))
            if delivery.error is not None:
                add_note(delivery.error, "The corpus was being read again, to find its place.")
                raise delivery.error
            assert delivery.lane is not None
            lanes = lanes.after(delivery.lane)
            left[rank] -= delivery.outcome == "batch"
            if delivery.outcome != "end":
                heapq.heappush(due, number + count)
    return lanes
