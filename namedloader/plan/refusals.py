"""Every combination of arguments that the loader refuses. `docs/combinations.rst` lists them."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils import data

from .._torch_private import index_sampler
from ..batching.budget_sampler import BudgetBatches
from ..collate.budget import Budget
from ..collate.collator import collator_behind
from ..collate.pack import MOST_ELEMENTS, Pack
from ..collate.pieces import too_long
from ..foreign.inspection import length_of
from ..foreign.open_files import require_no_unguarded_file
from ..foreign.search import reachable
from ..foreign.wrappers import layers_of, with_members
from ..limits import memory_limit
from ..schedule.sampler import KNOWN_SAMPLERS
from ..sources.corpus import Corpus
from ..sources.corpus_dataset import CorpusDataset
from ..sources.kinds import CorpusSource, Source
from ..sources.shard_files import Files
from .loader_options import Options
from .loader_plan import Plan

_MOST_WORKERS = 1024
_MOST_TASKS_IN_FLIGHT = 2**24
_MOST_RANKS_OF_A_CORPUS = 2**14
_MOST_LANES_OF_A_RANK = 1024
# What one index of a sampler's epoch takes while it is in a list.
_INDEX_BYTES = 64


def require_fit_arguments(loader: data.DataLoader[Any], options: Options) -> None:
    """Refuse what cannot work on any source."""
    if loader.num_workers > _MOST_WORKERS:
        raise ValueError(
            f"num_workers= is at most {_MOST_WORKERS:,}, not {loader.num_workers:,}. More workers "
            "than cores gain nothing. If the dataset waits for storage, pass concurrent_reads=."
        )
    if loader.num_workers * (loader.prefetch_factor or 0) > _MOST_TASKS_IN_FLIGHT:
        raise ValueError(
            f"prefetch_factor={loader.prefetch_factor:,} would keep more than "
            f"{_MOST_TASKS_IN_FLIGHT:,} batches in memory. Lower it; the default is 2."
        )
    if options.worker_method == "thread" and options.seed is not None:
        raise ValueError(
            "seed= cannot be combined with worker_method='thread', since threads share the global "
            "generators. Use processes."
        )
    if options.uneven in ("drop", "keep") and options.ranks is None:
        raise ValueError("uneven= is about the division that ranks= makes. Pass ranks='auto' too.")
    if options.ranks is not None and _has_distributed_sampler(loader):
        raise ValueError(
            "ranks= divides the data, and so does this loader's DistributedSampler. Drop the "
            "sampler, and pass shuffle= instead. If Lightning has added it, pass "
            "use_distributed_sampler=False to the Trainer."
        )
    if options.pack is not None:
        _require_packable(loader, options.pack.length)


def _has_distributed_sampler(loader: data.DataLoader[Any]) -> bool:
    layers = layers_of(index_sampler(loader))
    return any(isinstance(layer, data.DistributedSampler) for layer in layers)


def _require_packable(loader: data.DataLoader[Any], length: int) -> None:
    if loader.batch_size is None:
        raise ValueError(
            "pack= needs batch_size, which counts its rows. Drop batch_sampler= or budget=."
        )
    if collator_behind(loader.collate_fn) is None:
        raise ValueError(
            "pack= cannot be combined with a custom collate_fn. Pass names= and the other options "
            "to the loader, and your own function as batch_transform=."
        )
    if loader.batch_size * length > MOST_ELEMENTS:
        raise ValueError(
            f"{loader.batch_size:,} rows of {length:,} are more than the 2**31 - 1 elements "
            "that a packed batch may have. Lower batch_size, or Pack's length."
        )
    if _has_distributed_sampler(loader):
        raise ValueError(
            "pack= cannot follow a DistributedSampler, since the ranks' shares would fill "
            "different numbers of rows. Drop the sampler, and pass shuffle= and ranks='auto'. If "
            "Lightning has added it, pass use_distributed_sampler=False to the Trainer."
        )


def require_plannable(
    pack: Pack, dataset: object, gives_each_index_once: bool, may_skip: bool
) -> None:
    if not gives_each_index_once:
        raise ValueError(
            "Pack's sizes= plans an epoch in which each sample of one map-style dataset comes "
            "once, so it takes no sampler, Mix or stream. Drop sizes=, or pass shuffle= instead."
        )
    sizes = np.asarray(pack.sizes)
    if len(sizes) != length_of(dataset):
        raise ValueError(
            f"Pack's sizes= needs one size for each of the {length_of(dataset)} samples, but has "
            f"{len(sizes)}."
        )
    if not may_skip and pack._refuses(sizes.max(initial=0)):
        index = int(np.argmax(sizes > pack.length))
        raise too_long(pack, index, int(sizes[index]))


def require_fit_parts(
    plan: Plan, options: Options, corpus: Corpus | None, is_sampled: bool
) -> None:
    """Refuse what cannot work on this source.

    :param is_sampled: whether a sampler chooses the order of a packed dataset.
    """
    source, ordering, workers = plan.source, plan.ordering, plan.workers
    if source.concurrent_reads and (source.divides_itself or has_only_files(source)):
        raise ValueError(
            "concurrent_reads= needs a map-style dataset, since a stream gives one sample after "
            "another. Raise num_workers instead."
        )
    if workers.in_threads and source.divides_itself:
        raise ValueError(
            "worker_method='thread' needs a map-style dataset, Shards or a Mix, since threads "
            "would share one stream. Use processes."
        )
    if workers.in_threads and workers.count and ordering.divides and source.follows_sampler:
        _require_known_sampler(ordering.sampler)
    if corpus is not None and ordering.share.world_size > _MOST_RANKS_OF_A_CORPUS:
        raise ValueError(
            f"a corpus divides among up to {_MOST_RANKS_OF_A_CORPUS:,} ranks, not "
            f"{ordering.share.world_size:,}."
        )
    if options.lanes is not None and (source.is_indexed or source.divides_itself):
        raise ValueError(
            "lanes= is for Shards, a Mix that has no length, and pack= without sizes=. This "
            "loader's batches do not come from lanes, so drop it."
        )
    if options.lanes is not None and options.lanes % ordering.share.world_size:
        raise ValueError(
            f"{ordering.share.world_size} ranks cannot share lanes={options.lanes} equally. Pass a "
            "multiple of the number of ranks, or drop lanes=."
        )
    if (
        options.lanes is not None
        and options.lanes > _MOST_LANES_OF_A_RANK * ordering.share.world_size
    ):
        raise ValueError(
            f"lanes={options.lanes} would give a rank more than {_MOST_LANES_OF_A_RANK:,} lanes, "
            "each with open files and a window of samples. Lower it."
        )
    length = length_of(ordering.sampler) if is_sampled else 0
    if length is None or length * _INDEX_BYTES > memory_limit():
        found = "has no __len__" if length is None else f"gives {length:,}"
        raise ValueError(
            "pack= divides all of an epoch's indices among its lanes in advance, but this "
            f"{type(ordering.sampler).__name__} {found}. Give it an epoch that fits in memory, or "
            "pass a Mix with until='never' for an endless run."
        )
    if options.tunes_workers:
        _require_tunable(plan)


def has_only_files(source: Source) -> bool:
    sources = source.corpus.sources if isinstance(source, CorpusSource) else [source]
    return all(isinstance(each, Files) for each in sources)


def is_known_sampler(sampler: object) -> bool:
    return {*map(type, layers_of(sampler))} <= {*KNOWN_SAMPLERS, BudgetBatches}


def _require_known_sampler(sampler: object) -> None:
    """Torch's samplers and a budget draw all that they need before a thread has its first task."""
    for layer in layers_of(sampler):
        if type(layer) not in KNOWN_SAMPLERS and type(layer) is not BudgetBatches:
            raise ValueError(
                f"ranks= with worker_method='thread' takes only torch's own samplers, not "
                f"{type(layer).__name__}. It may draw from the global generators while the "
                "threads do, and so give each rank another order. Use processes."
            )


def _require_tunable(plan: Plan) -> None:
    if plan.workers.in_threads:
        raise ValueError("num_workers='auto' chooses processes. Drop worker_method='thread'.")
    if plan.source.divides_itself or plan.source.state_holder is not None:
        raise ValueError(
            "num_workers='auto' needs batches that do not depend on the number of workers, but "
            "each worker has its own copy of a stream, or of a dataset's state. Give a number, or "
            "read the files with Shards."
        )
    if plan.ordering.seed is None:
        raise ValueError(
            "num_workers='auto' needs seed=, so that the batches' random numbers do not depend on "
            "its choice. Pass seed=0, or any other number."
        )


def require_fit_budget(
    loader: data.DataLoader[Any], budget: Budget, is_stream: bool, has_batch_sampler: bool
) -> None:
    if loader.batch_size not in (1, None) or loader.drop_last or has_batch_sampler:
        raise ValueError("budget= takes the place of batch_size, batch_sampler and drop_last.")
    if is_stream and budget.sizes is not None:
        raise ValueError("a stream is measured as it is read. Drop Budget's sizes=.")
    if is_stream and budget.balance > 1:
        raise ValueError(
            "Budget's balance= needs the sizes of the whole epoch, which a stream does not tell. "
            "Drop it, or read the files with Records and give Budget their sizes=."
        )


def require_startable(loader: data.DataLoader[Any]) -> None:
    """Stock raises these two when the loop begins, and with this type."""
    if loader.timeout and not loader.num_workers:
        raise AssertionError("timeout= needs workers to wait for. Set num_workers, or drop it.")
    if loader.num_workers and loader.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be greater than 0.")


def require_safe_threads(plan: Plan) -> None:
    if plan.source.concurrent_reads > 1:
        require_no_unguarded_file(plan.source.dataset, "concurrent_reads=")
    if plan.workers.in_threads and plan.workers.count > 1:
        require_no_unguarded_file(plan.source.dataset, "worker_method='thread'")


def require_divided(plan: Plan) -> None:
    """Behind a wrapper, a corpus divides itself among workers but not among ranks. The user's own
    wrapper may do that, which the ranks check as they go if they have a process group."""
    ordering, dataset = plan.ordering, plan.source.dataset
    if plan.source.divides_itself and ordering.share.world_size > 1:
        is_unchecked = ordering.group is None
        found = (
            reachable([("dataset", dataset)]) if is_unchecked else with_members("dataset", dataset)
        )
        for path, each in found:
            if issubclass(type(each), CorpusDataset) and (each is not dataset or is_unchecked):
                raise ValueError(
                    f"ranks= cannot divide {path}, since the loader gets only the samples of that "
                    f"{type(each).__name__}. Give it to the loader directly: join several in one "
                    "list of files or in a Mix, and change samples with transform=. If each rank "
                    "has its own files, pass ranks=(0, 1)."
                )


def require_repeatable(plan: Plan) -> None:
    if plan.ordering.seed is None:
        raise ValueError("batch_at() needs seed=, since nothing else makes a batch repeatable.")
    if plan.source.is_indexed and not plan.source.follows_sampler and plan.ordering.generator:
        raise ValueError(
            "batch_at() needs an order that follows from the seed and the epoch, but generator= "
            "carries on from epoch to epoch. Drop it, or resume from a state instead."
        )
    if plan.source.has_position:
        raise ValueError(
            "batch_at() needs a map-style dataset with no state of its own, since any other's "
            "batches depend on those before them. Resume from a state instead."
        )
