"""`build_plan`: the only code that asks which kind of source a loader has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.utils import data

from .._torch_private import index_sampler
from ..batching.batchers import Batcher, ByBudget, ByCount
from ..batching.budget_sampler import BudgetBatches, budget_batches_in
from ..batching.indexed_reader import IndexedReader
from ..batching.lane_reader import LaneReader
from ..batching.mix_reader import MixReader
from ..batching.packers import FittingPacker, SplittingPacker
from ..batching.planned_reader import PlannedReader
from ..batching.reader import Batching, Reader
from ..batching.stream_reader import StreamReader
from ..collate.budget import Sizing
from ..collate.collator import collator_behind
from ..collate.packed import PackCollate
from ..collate.transformed import collation_of, transform_of
from ..device import targets
from ..foreign.inspection import length_of
from ..foreign.wrappers import behind_recorder
from ..ranks import ALONE, Uneven, global_ranks, process_group, resolved
from ..schedule.lanes import LaneSchedule, SampledLaneSchedule
from ..schedule.last_steps import Splitter, by_halving, evenly
from ..schedule.listed import ListedSteps, is_listed
from ..schedule.mixture import MixSchedule
from ..schedule.ordering import Ordering, Schedule
from ..schedule.permutation import PermutationSchedule, is_plain
from ..schedule.planned_rows import PlannedRowSchedule
from ..schedule.rank_share import RankShare
from ..schedule.sampler import SamplerSchedule, SamplerSteps
from ..schedule.turns import StreamSchedule
from ..sources.corpus import Corpus
from ..sources.corpus_dataset import corpus_of
from ..sources.kinds import (
    CorpusSource,
    IndexedSource,
    MixSource,
    PlannedSource,
    Source,
    StreamSource,
)
from ..sources.lane_plans import LANES_FOR_A_RANK
from ..sources.samples import Cursor
from ..sources.shard_files import Files
from ..workers.interface import Staffing
from . import refusals
from .loader_options import Options
from .loader_plan import Plan

Loader = data.DataLoader[Any]

_SMALL_DATASET = 4096


def build_plan(loader: Loader, options: Options) -> Plan:
    """Read a loader's present arguments. A combination that cannot work is a ValueError."""
    refusals.require_fit_arguments(loader, options)
    corpus, plan = corpus_of(loader.dataset), _plan(loader, options, indexes_mix=False)
    if corpus is None or not corpus.is_indexed or options.pack or options.budget:
        return plan
    return dataclasses.replace(_plan(loader, options, indexes_mix=True), in_lanes=plan)


def _plan(loader: Loader, options: Options, indexes_mix: bool) -> Plan:
    dataset, in_threads = loader.dataset, options.worker_method == "thread"
    sampler, first_task = options.whole_order or (index_sampler(loader), 0)
    ranks, group = resolved(options.ranks)
    divides, generator = options.ranks is not None, loader.generator
    reading = (
        dataset,
        options.concurrent_reads or 0,
        options.is_read_ahead and not loader.num_workers,
    )
    is_stream, corpus = isinstance(dataset, data.IterableDataset), corpus_of(dataset)
    is_batched = loader.batch_sampler is not None or options.budget is not None

    source: Source
    reader: type[Reader]
    schedule: type[Schedule]
    whole: type[Schedule] | None = None
    if indexes_mix:
        source = MixSource(*reading, is_batched=is_batched, shuffles=options.shuffles_corpus)
        reader, schedule, whole = MixReader, RankShare, MixSchedule
    elif (pack := options.pack) is not None and pack.sizes is not None:
        is_whole = not is_stream and _gives_each_index_once(loader.sampler, dataset)
        refusals.require_plannable(pack, dataset, is_whole, options.max_skipped > 0)
        shuffles = type(loader.sampler) is data.RandomSampler
        generator = getattr(loader.sampler, "generator", None) or generator
        source = PlannedSource(*reading, pack=pack, shuffles=shuffles)
        reader, schedule, whole = PlannedReader, RankShare, PlannedRowSchedule
    elif corpus is not None or (options.pack is not None and not is_stream):
        reader, schedule, shuffles = LaneReader, LaneSchedule, options.shuffles_corpus
        if corpus is None:
            corpus = Corpus(("",), (dataset,))  # type: ignore[arg-type]
            if _gives_each_index_once(loader.sampler, dataset):
                shuffles = type(loader.sampler) is data.RandomSampler
                generator = getattr(loader.sampler, "generator", None) or generator
            else:
                schedule, sampler = SampledLaneSchedule, loader.sampler
        source = CorpusSource(
            *reading, corpus=corpus, shuffles=shuffles, seeds_reads=not in_threads
        )
    elif is_stream:
        source = StreamSource(*reading, pipe_ranks=ranks if divides else process_group())
        reader, schedule = StreamReader, StreamSchedule
    else:
        source, reader = IndexedSource(*reading, is_batched=is_batched), IndexedReader
        schedule = RankShare if divides else SamplerSchedule
        steps = ListedSteps if is_listed(sampler) else SamplerSteps
        whole = (PermutationSchedule if is_plain(sampler) else steps) if divides else None

    share = ranks if divides else ALONE
    is_dealt = divides and not source.divides_itself
    order_seed = 0 if is_dealt and options.seed is None else options.seed
    seed = None if in_threads else order_seed
    workers = Staffing(
        count=loader.num_workers,
        in_threads=in_threads,
        # A program may raise num_workers from 0, which leaves prefetch_factor unset.
        prefetch_factor=loader.prefetch_factor or 2,
        # One rank's state can stand for all ranks only if each takes its steps in order.
        in_order=loader.in_order or is_dealt or corpus is not None,
        is_persistent=loader.persistent_workers,
        timeout=loader.timeout,
        context=loader.multiprocessing_context or torch.multiprocessing,
        init_fn=loader.worker_init_fn,
        compares_streams=source.divides_itself and loader.num_workers > 1,
    )
    splitter, last_step = _last_steps(sampler, options.uneven, share.world_size)
    is_stepped = not source.is_indexed or options.uneven == "keep"
    ordering = Ordering(
        kind=schedule,
        whole_kind=whole,
        sampler=sampler,
        generator=generator,
        seed=seed,
        order_seed=order_seed,
        first_task=first_task,
        peek_batches=1 + options.is_read_ahead,
        copies=workers.copies,
        runs_ahead=workers.count > 0 or source.overlaps_batches,
        ranks_option=options.ranks,
        ranks=ranks,
        group=group,
        share=share,
        keeper=global_ranks() if options.ranks == ALONE else ranks,
        uneven=options.uneven,
        splitter=splitter,
        last_step=last_step,
        is_dealt=is_dealt,
        agrees_each_step=divides and not source.is_indexed and options.uneven != "keep",
        may_leave_out_batch=ranks.world_size == 1 or (divides and is_stepped),
        lanes=options.lanes or share.world_size * _lanes_for_a_rank(loader, options, source),
        has_fixed_lanes=options.lanes is not None,
    )
    plan = Plan(source, _batching(loader, options, source, reader, is_batched), ordering, workers)
    refusals.require_fit_parts(plan, options, corpus, schedule is SampledLaneSchedule)
    return plan


def _lanes_for_a_rank(loader: Loader, options: Options, source: Source) -> int:
    """Lanes that each pack or sort their own samples cannot keep the order of one unshuffled file,
    or of a small dataset, so those get one lane."""
    if (
        isinstance(source, CorpusSource)
        and not source.shuffles
        and (options.pack or options.budget)
    ):
        corpus = source.corpus
        if isinstance(corpus.sources[0], Files):
            is_short = corpus.lengths == [1]
        else:
            is_short = (length_of(loader.sampler) or 0) <= _SMALL_DATASET
        if is_short and not corpus.names[0]:
            return 1
    return max(LANES_FOR_A_RANK, 0 if options.tunes_workers else loader.num_workers)


def _last_steps(
    sampler: object, uneven: Uneven, ranks: int
) -> tuple[Splitter | None, Literal["pad", "drop", "keep"]]:
    """A user's own batch sampler may group its samples for a reason, so its batches stay whole."""
    if uneven != "split":
        return None, uneven
    batches = behind_recorder(sampler)
    if type(batches) is data.BatchSampler and batches.drop_last:
        # The user has asked for full batches, at the price of the last samples.
        return None, "drop"
    if type(batches) is data.BatchSampler and ranks > 1:
        return functools.partial(evenly, batches.batch_size), "pad"
    return by_halving if type(batches) is BudgetBatches and ranks > 1 else None, "pad"


def _gives_each_index_once(sampler: object, dataset: object) -> bool:
    """Whether it is the sampler that DataLoader makes, with `shuffle=` or without it."""
    if getattr(sampler, "data_source", None) is not dataset:
        return False
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return type(sampler) is data.SequentialSampler or (
        is_random and length_of(sampler) == length_of(dataset)
    )


def _batching(
    loader: Loader,
    options: Options,
    source: Source,
    reader: type[Reader],
    is_batched: bool,
) -> Batching:
    collator, packing, sizing = collator_behind(loader.collate_fn), None, None
    count = loader.batch_size or 1
    new_batcher: Callable[[Cursor, int], Batcher] = functools.partial(
        ByCount, count, loader.drop_last
    )
    if options.pack is not None and collator is not None:
        collator = packing = PackCollate(collator, options.pack)
        packer = SplittingPacker if options.pack.split else FittingPacker
        new_batcher = functools.partial(packer, packing, count, loader.drop_last)
    elif (batches := budget_batches_in(loader.batch_sampler)) is not None:
        sizing = batches.sizing  # A framework may have kept this sampler, and dropped budget=.
    elif options.budget is not None:
        sizing = Sizing(options.budget, collator)
        new_batcher = functools.partial(ByBudget, sizing)
    pads = options.ranks is not None and options.uneven in ("split", "pad")
    return Batching(
        reader=reader,
        new_batcher=new_batcher,
        is_batched=is_batched,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        sizing=sizing,
        packing=packing,
        collate_fn=collation_of(loader.collate_fn),
        collator=collator,
        batch_transform=transform_of(loader.collate_fn, options.batch_transform),
        index_key=options.index,
        kept_key=options.index if pads and not source.is_indexed else None,
        max_skipped=options.max_skipped,
        fills=pads and source.is_indexed,
        must_repeat=options.seed is not None,
    )


def with_devices(plan: Plan, loader: Loader, target: torch.device | None) -> Plan:
    """Add the devices, which are looked up only when batches are about to be made."""
    pins_for = None
    if target is not None and targets.has_streams(target):
        pins_for = target
    elif loader.pin_memory:
        pins_for = targets.pinning_target(loader.pin_memory_device)
    workers = dataclasses.replace(plan.workers, target=target, pins_for=pins_for)
    return dataclasses.replace(plan, workers=workers)


def shuffles_as_corpus(dataset: object, shuffle: bool | None) -> bool:
    """DataLoader refuses to shuffle any stream, so it must not hear that a corpus is shuffled."""
    return bool(shuffle) and corpus_of(dataset) is not None


def install_budget(loader: Loader, options: Options, batch_sampler: object) -> None:
    """Put the budget in the place of a new loader's `batch_size`."""
    ours = budget_batches_in(batch_sampler)
    if options.budget is not None:
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        refusals.require_fit_budget(
            loader, options.budget, is_stream, batch_sampler is not None and ours is None
        )
        if ours is None:
            ours = None if is_stream else BudgetBatches(loader.sampler)
            vars(loader).update(batch_size=None, batch_sampler=ours)
        if ours is not None:
            collator = collator_behind(loader.collate_fn)
            ours.bind(options.budget, collator, loader.dataset, options.ranks is not None)
    if ours is not None and options.max_skipped:
        ours.may_skip = True
