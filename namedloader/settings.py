"""A loader's arguments as the pipeline needs them, read once for each iterator."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import distributed
from torch.utils.data import DataLoader

from ._torch_private import index_sampler
from .collate.budget import Budget
from .collate.pack import Pack
from .collate.transformed import BatchTransform, transform_of
from .device import targets
from .ranks import Ranks, RanksOption, Uneven, resolved
from .read.recipe import Recipe
from .resume.generators import derived

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

WorkerMethod = Literal["process", "thread"]


class RunOptions(NamedTuple):
    """Kept apart from the loader's attributes, which a subclass may use for ends of its own."""

    seed: int | None = None
    max_skipped: int = 0
    worker_method: WorkerMethod = "process"
    budget: Budget | None = None
    ranks: RanksOption = None
    uneven: Uneven = "pad"
    index: str | None = None  # type: ignore[assignment]
    batch_transform: BatchTransform | None = None
    concurrent_reads: int | None = None
    pack: Pack | None = None


@dataclasses.dataclass
class Settings:
    """What one iterator needs to know of its loader."""

    recipe: Recipe
    options: RunOptions
    sampler: Iterable[Any]
    generator: torch.Generator | None
    num_workers: int
    prefetch_factor: int
    in_order: bool
    is_persistent: bool
    timeout: float
    context: Any  # A multiprocessing context, or the module.
    ranks: Ranks  # Those that divide the data, or without `ranks=` all.
    group: ProcessGroup | None  # Of those ranks, with `ranks=`.
    first_task: int = 0  # Each epoch leaves out the tasks before this one.
    target: torch.device | None = None
    pins_for: torch.device | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any], options: RunOptions) -> Settings:
        # A framework's sampler that only leaves out another's first batches is seen through.
        sampler, first_task = vars(loader).get("_whole_order") or (index_sampler(loader), 0)
        fills = options.ranks is not None and options.uneven == "pad"
        recipe = Recipe.of(loader, options.budget, options.max_skipped > 0, fills, options.index)
        recipe = recipe.with_lanes(loader, options.pack)
        recipe = recipe._replace(
            batch_transform=transform_of(loader.collate_fn, options.batch_transform),
            concurrent_reads=options.concurrent_reads or 0,
            kept_key=options.index if fills and recipe.is_stream else None,
        )
        ranks, group = resolved(options.ranks)
        is_dealt = options.ranks is not None and not recipe.divides_itself
        if is_dealt and options.seed is None and options.worker_method == "process":
            options = options._replace(seed=0)
        return cls(
            recipe=recipe._replace(is_seeded=options.seed is not None),
            options=options,
            sampler=sampler,
            generator=loader.generator,
            num_workers=loader.num_workers,
            # A program may raise num_workers from 0, which leaves prefetch_factor unset.
            prefetch_factor=loader.prefetch_factor or 2,
            # One rank's state can stand for all only if each takes its steps in order.
            in_order=loader.in_order or is_dealt or recipe.corpus is not None,
            is_persistent=loader.persistent_workers,
            timeout=loader.timeout,
            context=loader.multiprocessing_context or torch.multiprocessing,
            ranks=ranks,
            group=group,
            first_task=first_task,
        )

    def update_ranks(self) -> bool:
        """Persistent workers may be older than the process group. Say whether the ranks changed."""
        before = self.ranks
        if self.divides:
            self.ranks, self.group = resolved(self.options.ranks)
        return self.ranks != before

    def choose_devices(self, loader: DataLoader[Any], target: torch.device | None) -> None:
        self.target = target
        if target is not None and targets.has_streams(target):
            self.pins_for = target
        elif loader.pin_memory:
            self.pins_for = targets.pinning_target(loader.pin_memory_device)

    def choose_workers(self, count: int) -> None:
        """Those that are running must be replaced next."""
        self.num_workers = count

    def window(self, calls: float = 1) -> int:
        """How many tasks are in flight at a time, or 0 if each is made as the loop asks for it.

        :param calls: how many calls of the dataset read a batch.
        """
        if not self.recipe.overlaps_batches:
            return self.num_workers * self.prefetch_factor
        # As many again wait behind those being read, so that one slow sample stops no others.
        reading = math.ceil(self.recipe.concurrent_reads / max(calls, 1))
        return max(self.num_workers, 1) * (reading + max(reading, self.prefetch_factor))

    @property
    def uses_processes(self) -> bool:
        return self.num_workers > 0 and self.options.worker_method == "process"

    @property
    def copies(self) -> int:
        """How many copies of the dataset there are, each with a position of its own."""
        return self.num_workers if self.uses_processes else 1

    def seed_of(self, epoch: int) -> int | None:
        """With `seed=`: what the seeds of this epoch's batches are derived from."""
        seed = self.options.seed
        # Where the loader deals the batches out, their numbers tell the ranks' apart.
        is_dealt = self.divides and not self.recipe.divides_itself
        return None if seed is None else derived(seed, epoch, 0 if is_dealt else self.ranks.rank)

    @property
    def divides(self) -> bool:
        return self.options.ranks is not None

    @property
    def share(self) -> Ranks:
        """Without `ranks=`, each rank has the whole of a corpus."""
        return self.ranks if self.divides or self.recipe.corpus is None else Ranks(0, 1)

    @property
    def order_seed(self) -> int | None:
        """All ranks need one order, even with threads, which cannot seed their batches."""
        return 0 if self.divides and self.options.seed is None else self.options.seed

    @functools.cached_property
    def pipe_group(self) -> object:
        """The group over which the ranks agree on a DataPipe's seed."""
        is_joined = distributed.is_available() and distributed.is_initialized()
        return distributed.new_group(backend="gloo") if is_joined else None
