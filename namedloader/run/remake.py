"""Makes one batch again, for `loader.batch_at`."""

from __future__ import annotations

import dataclasses

from ..device.transfer import Mover
from ..foreign.inspection import is_stateful
from ..foreign.saved_attributes import undisturbed
from ..foreign.wrappers import detached_dataset, detached_sampler, set_epoch_of
from ..plan.loader_plan import Plan
from ..plan.refusals import require_repeatable
from ..rng.generators import SavedGlobalRng
from ..sources.status import IDLE
from ..state.position import EpochSeeds, Position, SourcePosition, Start
from ..workers.fetcher import Fetcher


def remade_batch(plan: Plan, step: int, epoch: int) -> object:
    """Works on copies of the sampler and the dataset, since a loop may be using them."""
    require_repeatable(plan)
    sampler = detached_sampler(plan.ordering.sampler)
    dataset = detached_dataset(plan.source.dataset)
    ordering = dataclasses.replace(plan.ordering, sampler=sampler)
    source = dataclasses.replace(plan.source, dataset=dataset)
    plan = dataclasses.replace(plan, ordering=ordering, source=source)
    with undisturbed(sampler), undisturbed(dataset):
        set_epoch_of(sampler, epoch)
        set_epoch_of(dataset, epoch)
        schedule = plan.schedule(SavedGlobalRng(), lambda key, text: None)
        schedule.begin(Position(EpochSeeds(epoch)))
        schedule.skip(step)
        task, snapshot = schedule.next_task(), schedule.snapshot()
        if snapshot.carried or snapshot.state or is_stateful(sampler):
            raise ValueError(
                "batch_at() needs an order that follows from the seed and the epoch, but this "
                "sampler has a generator or a state of its own. Let it draw from the global "
                "generators, or resume from a state instead."
            )
        if task is None:
            raise IndexError(f"epoch {epoch} has no step {step}. Steps count from 0 in each epoch.")
        fetcher = Fetcher(plan.recipe, 0, [0, IDLE])
        fetcher.begin(Start(0, "epoch", SourcePosition(), None, None, None, False))
        delivery = fetcher.fetch(task)
    if delivery.outcome != "batch":
        raise delivery.error or IndexError(f"every sample of step {step} is skipped.")
    if plan.workers.target is None:
        return delivery.batch
    mover = Mover(plan.workers.target)
    return mover.finish(mover.start(delivery.batch))
