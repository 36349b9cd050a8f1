"""The contract of an order."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence

from torch.utils.data import DistributedSampler

from ..inspection import length_of
from ..resume.accessors import Readings, Role, SettableEpoch, StateAccessors, generator_accessor
from ..resume.generators import SavedGlobalRng, derived
from ..resume.lanes import Lanes
from ..resume.position import (
    BatchSizes,
    EpochSeeds,
    Position,
    Resumption,
    SourcePosition,
    Task,
)
from ..resume.stored import key_of_rank
from ..settings import Settings
from ..state.fingerprint import Fingerprint
from ..wrappers import layers_of


class Order:
    """Decides which samples make each batch of one epoch.

    Making one costs nothing. It gives tasks once `begin` or `restore` has been called.

    :param warn: takes a key under which the warning is shown once, and its text.
    """

    batch_sizes: BatchSizes = ()
    # Where the ranks may fail to agree on the order: a digest of their first step, once drawn.
    first_step_crc: int | None = None
    may_differ_between_ranks = False
    DISAGREEMENT = (
        "the sampler gives ranks 0 and {} different orders, so their shares would overlap. With "
        "ranks=, it must give the whole epoch, and the same one on every rank: seed its generator "
        "alike, and call set_epoch everywhere."
    )

    def __init__(
        self, settings: Settings, saved_rng: SavedGlobalRng, warn: Callable[[str, str], None]
    ) -> None:
        self._settings, self._saved_rng, self._warn = settings, saved_rng, warn

    def begin(self, position: Position) -> None:
        """Begin an epoch that follows the last one in this process."""
        raise NotImplementedError

    def restore(self, resumption: Resumption) -> None:
        """Go to a position that has been loaded."""
        raise NotImplementedError

    def open(self) -> None:
        """Called at the moment at which stock calls `iter()` on its sampler."""

    def lanes(self, position: Position, seeds: EpochSeeds) -> Lanes | None:
        """Called once the seeds are drawn. A corpus returns this rank's lanes."""
        return None

    def next_task(self) -> Task | None:
        raise NotImplementedError

    def skip(self, steps: int) -> None:
        """Pass over this many tasks."""
        deque(itertools.islice(iter(self.next_task, None), steps), maxlen=0)

    def snapshot(self) -> SourcePosition:
        """The position after the last task."""
        raise NotImplementedError

    def rewind(self, snapshot: SourcePosition) -> None:
        """Go back, since an exception has struck within `next_task`."""
        raise NotImplementedError

    def fingerprint(self) -> Fingerprint:
        options, layers = self._settings.options, layers_of(self._settings.sampler)
        sizes = [getattr(layer, "batch_size", None) for layer in layers]
        shares = [s.num_replicas for s in layers if isinstance(s, DistributedSampler)]
        total = None if options.budget is None else options.budget.total
        sizing = self._settings.recipe.sizing
        always: dict[str, object] = {
            "batch_size": next((size for size in sizes if type(size) is int), None),
            "drop_last": bool(self._settings.recipe.drop_last),
            # A key of their own would not do for the options: older states lack it, and so pass.
            "budget": (sizing and sizing.signature) or total,
            "seed": options.seed,
        }
        within: dict[str, object] = {"replicas": int(shares[0]) if shares else 1}
        return Fingerprint(always, within, key_of_rank(self._settings.ranks.rank))

    def length(self, stock_length: Callable[[], int]) -> int:
        """What `len(loader)` gives."""
        return stock_length()

    def count_left(self, position: Position) -> int | None:
        """How many batches of the position's epoch are still to come, if that is known."""
        return None

    # ---- workers ----

    @property
    def _workers(self) -> range:
        """Under `num_workers="auto"` they may change within the epoch."""
        return range(self._settings.num_workers or 1)

    def workers_for(self, task: Task) -> Sequence[int]:
        """Those that could make the batch. The first is the one that stock would choose."""
        turn = task.number % len(self._workers)
        return [*self._workers[turn:], *self._workers[:turn]]

    def retire(self, worker: int) -> bool:
        """A worker's stream has ended, or the worker has died. Say whether to go on without it."""
        return False

    def note_end(self, task: Task, worker: int) -> bool:
        """A task has been answered with the end of a stream. Say whether to go on."""
        return self.retire(worker)

    def seed_for_new_workers(self, position: Position) -> int:
        """Workers that take over should not repeat the augmentation of those before them."""
        return derived(position.seeds.base_seed, position.seeds.epoch, position.order.taken) >> 1

    # ---- what decides the order, besides the position ----

    @functools.cached_property
    def accessors(self) -> StateAccessors:
        accessors = self._found_accessors()
        if self._settings.generator is not None:
            accessors["generator"] = generator_accessor(self._settings.generator, Role.GIVEN)
        return accessors

    def _found_accessors(self) -> StateAccessors:
        raise NotImplementedError

    def readings(self, position: SourcePosition) -> Readings:
        """The present values of all that a state must hold to go on from here."""
        names = self.accessors.named(Role.GLOBAL, Role.GIVEN, Role.EPOCH)
        with self._saved_rng.in_use():
            return self.accessors.read([*names, *position.carried])

    def sampler_epochs(self, position: SourcePosition) -> Readings:
        """What the program has given to `set_epoch`. An epoch that iterating changes is not it."""
        names = [name for name, each in self.accessors.items() if isinstance(each, SettableEpoch)]
        return self.accessors.read(name for name in names if name not in position.carried)


class IndexOrder(Order):
    """An order over a map-style dataset, whose tasks hold indices."""

    def fingerprint(self) -> Fingerprint:
        always, within, key, _ = super().fingerprint()
        length = length_of(self._settings.recipe.dataset)
        dataset = {"kind": "map-style", "length": length}
        return Fingerprint(
            dataset | always, {"order": "sampler", "is_divided": False} | within, key
        )

    def count_left(self, position: Position) -> int | None:
        length = length_of(self._settings.sampler)
        return None if length is None else length - position.order.taken - len(position.ahead)
