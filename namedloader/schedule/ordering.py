"""The contract of a schedule, which says which task is next, and the options that it needs."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from .._torch_private import drawn_seed
from ..batching.reader import Batching
from ..foreign.inspection import length_of
from ..foreign.saved_attributes import SettableEpoch
from ..foreign.wrappers import layers_of
from ..notices import Warn
from ..ranks import Ranks, RanksOption, Uneven, resolved
from ..rng.accessors import Role, SavedAttributes, StateAccessors, generator_accessor
from ..rng.generators import SavedGlobalRng, derived
from ..sources.kinds import Source
from ..state.fingerprint import Fingerprint
from ..state.lane_position import LaneReport, Lanes
from ..state.position import BatchSizes, EpochSeeds, Position, Resumption, SourcePosition, Task
from ..state.stored import key_of_rank
from .dealing import Dealer
from .last_steps import Splitter

if TYPE_CHECKING:  # A build of torch may have no torch.distributed.
    from torch.distributed import ProcessGroup


LaneFinder = Callable[[Dealer, Lanes, range], Lanes]


@dataclass(frozen=True)
class Ordering:
    """What decides an epoch's order, and how the ranks divide that order."""

    kind: type[Schedule]
    whole_kind: (
        type[Schedule] | None
    )  # The schedule of the whole epoch, if `kind` takes a share of it.
    sampler: Iterable[Any]
    generator: torch.Generator | None
    seed: int | None  # Of the batches' random numbers.
    order_seed: int | None  # Threads cannot seed their batches, but all ranks still need one order.
    first_task: int  # Each epoch leaves out the tasks before this one.
    peek_batches: (
        int  # How many batches one `next(iter(loader))` takes. A framework may read ahead.
    )
    copies: int  # How many copies of the dataset there are.
    runs_ahead: bool  # Whether tasks are made before the loop asks for their batches.

    ranks_option: RanksOption  # What `ranks=` was given.
    ranks: Ranks  # The ranks that `ranks=` names, or without that option all ranks.
    group: ProcessGroup | None  # Of the ranks that `ranks=` names.
    share: Ranks  # Like `ranks`, but without `ranks=` each rank has the whole of a corpus.
    keeper: Ranks  # Whose state this is. Under `ranks=(0, 1)`, each process has a state of its own.
    uneven: Uneven
    splitter: Splitter | None  # It cuts the last steps again, if they are to be split and can be.
    last_step: Literal["pad", "drop", "keep"]  # What becomes of a step that is still short.
    is_dealt: bool  # Whether the loader, and not the dataset, gives each rank its batches.
    agrees_each_step: bool  # Whether the ranks must tell each other when their data ends.
    may_leave_out_batch: bool  # Whether the ranks stay in step if one of them loses a batch.
    lanes: int  # How many lanes a corpus gets, on all ranks together.
    has_fixed_lanes: bool  # Whether `lanes=` has chosen that number.

    @property
    def divides(self) -> bool:
        return self.ranks_option is not None

    @property
    def rewinds_peeks(self) -> bool:
        """Without `seed=` and `ranks=`, a sampler or stream goes on after a peek, as with stock."""
        return self.divides or self.seed is not None

    def has_stale_ranks(self) -> bool:
        return self.divides and resolved(self.ranks_option) != (self.ranks, self.group)

    def seed_of(self, epoch: int) -> int | None:
        """Return the seed from which the seeds of this epoch's batches are derived."""
        # Where the loader deals the batches out, their numbers tell the ranks' batches apart.
        rank = 0 if self.is_dealt else self.ranks.rank
        return None if self.seed is None else derived(self.seed, epoch, rank)


class Estimate(NamedTuple):
    """How far an epoch has come."""

    progress: float | None
    unread: dict[str, float] = {}  # noqa: RUF012  For each source of a Mix in lanes, its share.


@dataclass(eq=False)
class Schedule:
    """Decides the tasks of one epoch.

    Making a schedule costs nothing. It gives tasks once `begin` or `restore` has been called.
    """

    _ordering: Ordering
    _source: Source
    _batching: Batching
    _saved_rng: SavedGlobalRng
    _refuse: Warn  # It raises, unless a framework has said that the ranks are meant to read alike.

    batch_sizes: BatchSizes = field(default=(), init=False)

    def begin(self, position: Position) -> None:
        """Begin an epoch that follows the last one in this process."""
        raise NotImplementedError

    def restore(self, resumption: Resumption) -> None:
        """Go to a position that has been loaded."""
        raise NotImplementedError

    def open(self) -> None:
        """This is called at the moment at which stock calls `iter()` on its sampler."""

    def refitted(self, position: Position) -> Position:
        """Return a position that has just been loaded, as it stands under the present arguments."""
        return position

    def draw_order(self, position: Position, seeds: EpochSeeds) -> None:
        """This is called once the seeds are drawn, for an order that follows from them."""

    def _drawn_seed(self, seeds: EpochSeeds) -> int:
        """Return the seed of an epoch that no sampler orders. This draws from a `generator=`."""
        ordering = self._ordering
        if ordering.share.world_size < ordering.ranks.world_size:
            self._refuse(
                "undivided corpus",
                f"each of the {ordering.ranks.world_size} ranks would read the whole corpus. Pass "
                "ranks='auto' to divide it, or ranks=(0, 1) if each rank has data of its own or is "
                "meant to read all of it.",
            )
        seed = seeds.base_seed if ordering.order_seed is None else ordering.order_seed
        if ordering.order_seed is not None and ordering.generator is not None:
            seed = derived(seed, drawn_seed(ordering.generator))
        return derived(seed, seeds.epoch, "corpus")

    def lanes(self, position: Position, seeds: EpochSeeds, found: LaneFinder) -> Lanes | None:
        """Return this rank's lanes, if there are any. This is called once the seeds are drawn.

        :param found: adds the positions of those of these lanes that a loaded state lacks.
        """
        return None

    def next_task(self) -> Task | None:
        raise NotImplementedError

    def skip(self, tasks: int) -> None:
        deque(itertools.islice(iter(self.next_task, None), tasks), maxlen=0)

    def snapshot(self) -> SourcePosition:
        """Return the position after the last task."""
        raise NotImplementedError

    def rewind(self, snapshot: SourcePosition) -> None:
        """Go back to a snapshot, because an exception has struck within `next_task`."""
        raise NotImplementedError

    def fingerprint(self) -> Fingerprint:
        layers, sizing = layers_of(self._ordering.sampler), self._batching.sizing
        sizes = [self._batching.batch_size, *(getattr(each, "batch_size", None) for each in layers)]
        shares = [s.num_replicas for s in layers if isinstance(s, DistributedSampler)]
        always: dict[str, object] = {
            "batch_size": next((size for size in sizes if type(size) is int), None),
            "drop_last": bool(self._batching.drop_last),
            "budget": sizing and (sizing.signature or sizing.total),
            "seed": self._ordering.seed,
        }
        if self._source.file_digests:
            always["record_files"] = self._source.file_digests
        within: dict[str, object] = {"replicas": int(shares[0]) if shares else 1}
        if self._ordering.is_dealt and self._source.state_holder is not None:
            within["stateful_ranks"] = self._ordering.ranks.world_size
        return Fingerprint(always, within, key_of_rank(self._ordering.keeper.rank))

    def order_digest(self) -> int | None:
        """Return a digest of how the epoch begins, if the ranks might differ in that."""
        return None

    def length(self, stock_length: Callable[[], int]) -> int:
        """Return what `len(loader)` gives."""
        return stock_length()

    def count_left(self, position: Position) -> int | None:
        """Return how many batches of the position's epoch are still to come, if that is known."""
        return None

    def estimate(self, position: Position, length: int | None) -> Estimate:
        """Say how far the position's epoch has come. `length` is that of the loader."""
        left = self.count_left(position) if position.phase == "during" else None
        total = length if left is None else position.batches + left
        return Estimate(min(position.batches / total, 1.0) if total else None)

    def is_spent(self, position: Position) -> bool:
        """Whether the position's epoch is known to have no batch left for any rank."""
        return self.count_left(position) == 0

    # ---- workers ----

    def workers_for(self, task: Task, count: int) -> Sequence[int]:
        """Return the workers that could make the batch. The first is the one that stock chooses."""
        turn = task.number % count
        return [*range(turn, count), *range(turn)]

    def lane_of(self, task: Task, worker: int) -> int:
        """Return the lane of a sequential source that a task of this worker reads."""
        return worker

    def end_lane(self, lane: int, report: LaneReport | None = None) -> None:
        """Give this lane no more tasks."""

    def seed_for_new_workers(self, position: Position) -> int:
        """Workers that take over should not repeat the augmentation of the workers before them."""
        return derived(position.seeds.base_seed, position.seeds.epoch, position.order.taken) >> 1

    # ---- what decides the order, besides the position ----

    @functools.cached_property
    def accessors(self) -> StateAccessors:
        accessors = self._found_accessors()
        if self._ordering.generator is not None:
            accessors["generator"] = generator_accessor(self._ordering.generator, Role.GIVEN)
        return accessors

    def _found_accessors(self) -> StateAccessors:
        return StateAccessors()

    def readings(self, position: SourcePosition) -> SavedAttributes:
        """Return the present values of all that a state must hold to go on from here."""
        names = self.accessors.named(Role.GLOBAL, Role.GIVEN, Role.EPOCH)
        with self._saved_rng.in_use():
            return self.accessors.read([*names, *position.carried])

    def sampler_epochs(self, position: SourcePosition) -> SavedAttributes:
        """Return what the program has given to `set_epoch`, but no epoch that iterating changes."""
        names = [name for name, each in self.accessors.items() if isinstance(each, SettableEpoch)]
        return self.accessors.read(name for name in names if name not in position.carried)


class Step(NamedTuple):
    """What one rank needs to know of a step."""

    batches: int  # There are fewer batches than ranks only at the epoch's end.
    task: Task | None  # This rank's task if it has one, and otherwise the step's first.


class IndexedSchedule(Schedule):
    """A schedule over a map-style dataset, whose tasks hold indices."""

    order_name = "sampler"  # What the fingerprint calls the order.

    def fingerprint(self) -> Fingerprint:
        always, within, key, _ = super().fingerprint()
        dataset = {"kind": "map-style", "length": length_of(self._source.dataset)}
        order = {"order": self.order_name, "is_divided": self._ordering.divides}
        return Fingerprint(dataset | always, order | within, key)

    def count_left(self, position: Position) -> int | None:
        sampler, batches = self._ordering.sampler, plain_batching(self._ordering.sampler)
        if (length := length_of(sampler)) is None:
            return None
        if batches is None or not position.batch_sizes:
            return length - position.order.taken - len(position.ahead)
        items = len(batches.sampler) - items_before(position.order.taken, position.batch_sizes)  # type: ignore[arg-type]
        items -= position.order.split.used if position.order.split else 0
        return batches_in(items, batches.batch_size, batches.drop_last)

    def _plan_batch_sizes(self, position: Position) -> None:
        """Give the coming batches the present size, whatever the earlier ones had."""
        batches, taken = plain_batching(self._ordering.sampler), position.order.taken
        if batches is not None and self._ordering.whole_kind is not None:
            earlier = tuple(each for each in position.batch_sizes if each[0] < taken)
            is_same = earlier and earlier[-1][1] == batches.batch_size
            self.batch_sizes = earlier if is_same else (*earlier, (taken, batches.batch_size))


def plain_batching(sampler: object) -> BatchSampler | None:
    return sampler if type(sampler) is BatchSampler else None


def batches_in(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


def items_before(number: int, sizes: BatchSizes) -> int:
    """Return how many indices the batches before this one hold."""
    ends = [*(first for first, _ in sizes[1:]), number]
    return sum((end - first) * size for (first, size), end in zip(sizes, ends, strict=True))
