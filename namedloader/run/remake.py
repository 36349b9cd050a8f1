"""Makes one batch again, for `loader.batch_at`."""

from __future__ import annotations

import dataclasses

from ..device.transfer import Mover
from ..inspection import is_stateful
from ..order.kinds import order_for
from ..read.fetcher import Fetcher
from ..read.records import Start
from ..read.status import IDLE
from ..resume.accessors import undisturbed
from ..resume.generators import SavedGlobalRng
from ..resume.position import EpochSeeds, Position, SourcePosition
from ..settings import Settings
from ..wrappers import detached_dataset, detached_sampler, set_epoch_of


def remade_batch(settings: Settings, step: int, epoch: int) -> object:
    """Works on copies of the sampler and the dataset, since a loop may be using them."""
    if settings.options.seed is None:
        raise ValueError("batch_at() needs seed=, since nothing else makes a batch repeatable.")
    if settings.recipe.has_position:
        raise ValueError(
            "batch_at() needs a map-style dataset with no state of its own, since any other's "
            "batches depend on those before them. Resume from a state instead."
        )
    sampler, dataset = detached_sampler(settings.sampler), detached_dataset(settings.recipe.dataset)
    settings = dataclasses.replace(settings, sampler=sampler, num_workers=0)
    with undisturbed(sampler), undisturbed(dataset):
        set_epoch_of(sampler, epoch)
        set_epoch_of(dataset, epoch)
        order = order_for(settings, SavedGlobalRng(), lambda key, text: None)
        order.begin(Position(EpochSeeds(epoch)))
        order.skip(step)
        task, snapshot = order.next_task(), order.snapshot()
        if snapshot.carried or snapshot.state or is_stateful(sampler):
            raise ValueError(
                "batch_at() needs an order that follows from the seed and the epoch, but this "
                "sampler has a generator or a state of its own. Let it draw from the global "
                "generators, or resume from a state instead."
            )
        if task is None:
            raise IndexError(f"epoch {epoch} has no step {step}. Steps count from 0 in each epoch.")
        fetcher = Fetcher(settings.recipe._replace(dataset=dataset), 0, [0, IDLE])
        fetcher.begin(Start(0, "epoch", SourcePosition(), None, None, None, False))
        delivery = fetcher.fetch(task)
    if delivery.outcome != "batch":
        raise delivery.error or IndexError(f"every sample of step {step} is skipped.")
    if settings.target is None:
        return delivery.batch
    mover = Mover(settings.target)
    return mover.finish(mover.start(delivery.batch))
