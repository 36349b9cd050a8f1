"""Notices two ways in which a distributed run without `ranks=` repeats its data."""

from __future__ import annotations

from torch.utils import data

from ..batching.budget_sampler import BudgetBatches
from ..foreign.wrappers import layers_of
from ..schedule.ordering import Ordering
from ..state.position import Position
from ..tensor.containers import attributes_of
from .history import History

# A layer of any other type may deal the batches out among the ranks.
_BATCHING = (data.BatchSampler, BudgetBatches)


def check_for_repeats(
    ordering: Ordering,
    position: Position,
    before: Position | None,
    history: History,
) -> None:
    """`position` is after an epoch's first batch, and `before` where the epoch before was left."""
    *outer, sampler = layers_of(ordering.sampler)
    if ordering.divides or not all(type(layer) in _BATCHING for layer in outer):
        return
    held = attributes_of(sampler)
    is_shuffled = type(sampler) is data.DistributedSampler and held["shuffle"]
    # A peek is no epoch, and the loader's set_epoch may ask for one again on purpose.
    is_second = before is not None and (before.phase == "after" or before.batches > 1)
    earlier = _sampler_epochs(before) if before and is_second and not position.seeds.was_set else []
    if is_shuffled and earlier and earlier == _sampler_epochs(position):
        history.warn_once(
            "same order",
            "the DistributedSampler gives the same order as in the epoch before. Call "
            "loader.set_epoch(epoch) before each epoch, or replace the sampler with shuffle=True "
            "and ranks='auto'.",
        )
    is_random = type(sampler) in (data.RandomSampler, data.WeightedRandomSampler)
    is_seeded = ordering.seed is not None and held.get("generator") is None
    if is_random and is_seeded and ordering.ranks.world_size > 1:
        history.refuse(
            "same indices",
            f"with one seed=, each of the {ordering.ranks.world_size} ranks would get the same "
            "indices. Pass ranks='auto' to divide them, or ranks=(0, 1) if each rank has data of "
            "its own.",
        )


def _sampler_epochs(position: Position) -> list[str | int]:
    """As the sampler began to give indices. A program may set the epoch after `iter()`."""
    start = position.order.start
    return (
        [] if start is None else [n for name, n in start.at_first.items() if name.endswith("epoch")]
    )
