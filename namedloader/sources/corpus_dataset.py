"""The base of `Shards` and `Mix`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ..collate.budget import Budget, Sizing
from ..notices import warn
from ..state.lane_position import LanePosition, Lanes, Stage
from .corpus import Corpus
from .host import Host
from .kinds import CorpusSource
from .lane import Lane, Sources, measure_by
from .lane_plans import lane_plan
from .mixed_rows import samples_in_order
from .samples import EndOfTask


class CorpusDataset(IterableDataset[Any]):
    """Outside a `NamedDataLoader`, a corpus divides itself among the workers, unshuffled."""

    _corpus: Corpus

    def __iter__(self) -> Iterator[Any]:
        info, corpus = get_worker_info(), self._corpus
        number, count = (0, 1) if info is None else (info.id, info.num_workers)
        if corpus.is_indexed:
            yield from samples_in_order(corpus, number, count)
            return
        source = CorpusSource(self, corpus=corpus, shuffles=False, seeds_reads=False)
        stage = Stage(1, dict(zip(corpus.names, corpus.weights, strict=True)), 0)
        lanes = Lanes(lane_plan(corpus, count, 1, None, shuffles=False), (stage,), {})
        measure = None if corpus.by is None else measure_by(Sizing(Budget(corpus.by, 1), None))
        with contextlib.closing(Sources(source, Host(), lanes, False, measure)) as sources:
            yield from _samples_of(Lane(sources, number, LanePosition()), corpus)


def _samples_of(lane: Lane, corpus: Corpus) -> Iterator[object]:
    while not lane.has_ended:
        try:
            yield from (item[0] for item in iter(lane.next, None))
        except EndOfTask as end:
            if end.read.error is not None:
                raise end.read.error from end.read.error.__cause__
            name = lane.broken[-1][0]
            error = lane.skipped[-1].exception
            if sum(each[0] == name for each in lane.broken) > corpus.max_broken(name):
                raise error from error.__cause__
            warn(f"the rest of a file is left out, from {lane.skipped[-1].index!r}: {error!r}")


def corpus_of(dataset: object) -> Corpus | None:
    """A subclass with its own `__iter__` is an ordinary stream, and has no corpus."""
    is_ours = getattr(type(dataset), "__iter__", None) is CorpusDataset.__iter__
    return dataset._corpus if is_ours and isinstance(dataset, CorpusDataset) else None
