"""Joins what several ranks know of a corpus's lanes."""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import START_AFRESH
from ..ranks import Ranks
from .lane_position import LanePosition, Lanes
from .position import Position, Resumption

# The steps of a rank that has finished the epoch.
_ALL_STEPS = 2**62


def merged(own: Resumption, by_rank: Mapping[int, Resumption]) -> Resumption:
    """The position with every lane that some rank's state has. It ends the stage that was on."""
    begun = [each for each in [own, *by_rank.values()] if each.position.lanes is not None]
    if not begun:
        return own
    base = begun[0].position
    assert base.lanes is not None
    *earlier, stage = base.lanes.stages
    positions, steps, files = (
        dict[int, LanePosition](),
        dict[int, int](),
        dict[tuple[str, int], None](),
    )
    for rank, each in by_rank.items():
        if rank < stage.world_size and each.last_epoch >= 0:
            lanes, steps[rank] = _lanes_of(rank, each.position, base, base.lanes)
            # A state that was loaded and saved again holds every lane, perhaps as it was earlier.
            own_lanes = {n: p for n, p in lanes.positions.items() if n % stage.world_size == rank}
            positions = lanes.positions | positions | own_lanes
            files |= dict.fromkeys(lanes.broken)
    usual = base.batches - stage.first_batch
    all_steps = tuple(steps.get(rank, usual) for rank in range(stage.world_size))
    stage = stage._replace(steps=(usual,) if set(all_steps) == {usual} else all_steps)
    lanes = base.lanes._replace(stages=(*earlier, stage), positions=positions, broken=tuple(files))
    return begun[0]._replace(position=base._replace(lanes=lanes))


def _lanes_of(rank: int, position: Position, base: Position, lanes: Lanes) -> tuple[Lanes, int]:
    """A rank's lanes and its steps in the stage, even if it is before the epoch or past it."""
    stage, theirs = lanes.stages[-1], position.lanes
    ahead = position.seeds.epoch - base.seeds.epoch
    if theirs is None and (ahead == 1 or (ahead == 0 and len(lanes.stages) == 1)):
        own = Ranks(rank, stage.world_size).of(lanes.plan.count)
        positions = dict.fromkeys(own, LanePosition(0, True, None) if ahead else LanePosition())
        return lanes._replace(positions=positions), _ALL_STEPS * ahead
    if theirs is None or ahead or (theirs.plan, theirs.stages[-1][:2]) != (lanes.plan, stage[:2]):
        raise ValueError(
            f"the state of rank {rank} is from another epoch or another run than the others. Pass "
            f"the states that all ranks took at one step. {START_AFRESH}"
        )
    return theirs, position.batches - theirs.stages[-1].first_batch
