"""The base of the indexed schedules that need no sampler, since a seed decides their order."""

from __future__ import annotations

import zlib
from collections.abc import Callable

from ..rng.accessors import GLOBALS, Role, StateAccessors
from ..rng.generators import derived
from ..sources.mix_order import ENDLESS
from ..state.position import DrawnOrder, EpochSeeds, Position, Resumption, SourcePosition
from .ordering import batches_in, items_before, plain_batching
from .permutation import PermutationSchedule


class DrawnSchedule(PermutationSchedule):
    """Keeps its seed in the position, since without `seed=` that seed is drawn for each epoch.

    An *item* is what `batch_size` counts.
    """

    def _fresh_order(self, seed: int) -> DrawnOrder:
        return DrawnOrder(seed)

    def _item_count(self, drawn: DrawnOrder) -> int:
        """Return how many items an epoch with this order has, or `ENDLESS`."""
        raise NotImplementedError

    def _follow(self, drawn: DrawnOrder) -> None:
        """Prepare `_indices_at` for this order."""
        raise NotImplementedError

    def _order_of(self, position: Position) -> DrawnOrder:
        if position.phase != "before" and position.order.drawn is not None:
            return position.order.drawn
        return self._fresh_order(derived(self._ordering.order_seed, position.seeds.epoch, "corpus"))

    def _set_order(self, position: Position) -> int:
        self._drawn = self._order_of(position)
        self._follow(self._drawn)
        return self._item_count(self._drawn)

    def draw_order(self, position: Position, seeds: EpochSeeds) -> None:
        if position.phase == "before":
            self._drawn = self._fresh_order(self._drawn_seed(seeds))
            self._follow(self._drawn)

    def restore(self, resumption: Resumption) -> None:
        super().restore(resumption)
        readings = resumption.position.readings or {}
        self.accessors.write(readings, Role.GIVEN)
        self._saved_rng.adopt(readings)

    def _found_accessors(self) -> StateAccessors:
        is_seeded = self._ordering.order_seed is not None
        return StateAccessors({} if is_seeded else {"torch": GLOBALS["torch"]})

    def snapshot(self) -> SourcePosition:
        return SourcePosition(self._taken, drawn=self._drawn)

    def order_digest(self) -> int:
        return zlib.crc32(repr(self._drawn).encode())

    def _items_done(self, position: Position) -> int:
        """Return how many items the batches before the position hold."""
        taken = position.order.taken if position.phase != "before" else 0
        return items_before(taken, position.batch_sizes or ((0, 1),))

    def count_left(self, position: Position) -> int | None:
        items = self._item_count(self._order_of(position))
        if items >= ENDLESS or position.lanes is not None:
            return None
        split = position.order.split if position.phase != "before" else None
        items -= self._items_done(position) + (split.used if split else 0)
        batches = plain_batching(self._ordering.sampler)
        return (
            items if batches is None else batches_in(items, batches.batch_size, batches.drop_last)
        )

    def length(self, stock_length: Callable[[], int]) -> int:
        if (count := self.count_left(Position())) is None:
            raise TypeError("a loader over a Mix that never ends has no length.")
        return count
