"""The schedule of a corpus. The ranks divide its lanes, and each rank's lanes take turns."""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils.data import BatchSampler

from ..errors import START_AFRESH
from ..foreign.inspection import length_of
from ..rng.accessors import GLOBALS, StateAccessors
from ..sources.corpus import Corpus
from ..sources.kinds import CorpusSource
from ..sources.lane_plans import LANES_FOR_A_RANK
from ..sources.lanes_version_2 import require_same_corpus
from ..sources.remaining import share_left
from ..sources.shard_files import USUAL_INTERLEAVE, Files
from ..state.fingerprint import Fingerprint, Overlapping
from ..state.lane_position import LanePlan, Lanes, Stage
from ..state.position import EpochSeeds, Position, Resumption, SourcePosition, Task
from .dealing import Dealer
from .ordering import Estimate, LaneFinder
from .sampler import UNREPEATED, SamplerSchedule
from .turns import LaneTurns, TurnSchedule

# Each lane has files open and a window in memory, so a rank keeps no more than this many.
_MOST_KEPT_LANES = 32


class LaneSchedule(TurnSchedule):
    """Plans the lanes when an epoch begins, or takes them over from a loaded position."""

    _source: CorpusSource
    _turns: LaneTurns

    def lanes(self, position: Position, seeds: EpochSeeds, found: LaneFinder) -> Lanes:
        dealer, own = self._dealer(), self._ordering.share.of
        if position.lanes is None:
            stage = self._stage(0)._replace(deal=self._deal())
            lanes = Lanes(LanePlan(0, 0, self._drawn_seed(seeds), {}), (), {}, (), self._options())
        else:
            stage, needed = self._resumed(position, position.lanes)
            lanes = found(dealer, position.lanes._replace(keys=self._keys()), needed)
            lanes = lanes._replace(options=lanes.options if self._can_replay(position) else "")
        lanes = dealer.entered(lanes._replace(keys=self._keys()), stage, own)
        last = lanes.stages[-2] if len(lanes.stages) > 1 else None
        if last is not None and last[:2] == stage[:2] and len(last.steps) < 2 and not stage.deal:
            lanes = lanes._replace(stages=(*lanes.stages[:-2], last._replace(steps=())))
        self._turns = LaneTurns(lanes)
        self._places = {number: at for at, number in enumerate(lanes.positions)}
        self._digest = zlib.crc32(
            repr((lanes.plan, stage.weights, self.snapshot().digest)).encode()
        )
        return lanes

    def order_digest(self) -> int:
        return self._digest

    def _keys(self) -> Sequence[object] | None:
        """Return the keys that a sampler has chosen, if there is one."""
        return None

    def _dealer(self) -> Dealer:
        corpus, batching, keys = self._source.corpus, self._batching, self._keys()
        corpus = corpus if keys is None else corpus._replace(sources=(keys,))
        run = 1 if batching.packing else batching.batch_size or 1
        return Dealer(corpus, self._source.shuffles, run, batching.packing is not None)

    def _deal(self) -> tuple[int, int]:
        """With `lanes=`, nothing about the plan may depend on the real number of ranks."""
        count, ordering = self._ordering.lanes, self._ordering
        usual = 1 if count % LANES_FOR_A_RANK else count // LANES_FOR_A_RANK
        return count, usual if ordering.has_fixed_lanes else ordering.share.world_size

    def _stage(self, batches: int) -> Stage:
        corpus = self._source.corpus
        weights = dict(zip(corpus.names, corpus.weights, strict=True))
        return Stage(self._ordering.share.world_size, weights, batches)

    def _options(self) -> str:
        corpus, packing = self._source.corpus, self._batching.packing
        files = [each for each in corpus.sources if isinstance(each, Files)]
        windows = [each.shuffle_window for each in files]
        groups = [each.interleave for each in files if each.interleave != USUAL_INTERLEAVE]
        rows = packing and packing.signature
        return json.dumps([self._batching.batch_size, rows, corpus.names, windows, groups])

    def _can_replay(self, position: Position) -> bool:
        lanes = position.lanes
        return lanes is not None and lanes.options == self._options() and not position.has_traded

    def _resumed(self, position: Position, lanes: Lanes) -> tuple[Stage, range]:
        """Return the stage that begins now, and the lanes whose positions that stage needs."""
        stage, count = self._stage(position.batches), lanes.plan.count
        if lanes.plan.version_2 is None and not self._keeps_lanes(position, lanes, stage):
            stage = stage._replace(deal=self._deal())
        needed = range(count) if stage.deal else self._ordering.share.of(count)
        if not (lanes.positions.keys() >= set(needed) or self._can_replay(position)):
            raise ValueError(
                "the state lacks other ranks' lanes, which this resume needs. They cannot be found "
                "by reading the epoch again, since the loader's options have changed, or a rank "
                "had run out of data. Load all ranks' states: as a list, or with "
                f"torch.distributed.checkpoint. {START_AFRESH}"
            )
        return stage, needed

    def _keeps_lanes(self, position: Position, lanes: Lanes, stage: Stage) -> bool:
        ordering, count, last = self._ordering, lanes.plan.count, lanes.stages[-1]
        has_idle_lanes = stage.weights != last.weights and any(
            each.sources is None for each in lanes.positions.values()
        )
        if len(lanes.positions) == count and (position.has_traded or has_idle_lanes):
            return False
        if ordering.has_fixed_lanes:
            return count == ordering.lanes
        each, odd = divmod(count, stage.world_size)
        fewest = min(ordering.lanes // stage.world_size, max(ordering.copies, 1))
        return stage.world_size == last.world_size or (
            not odd and fewest <= each <= _MOST_KEPT_LANES
        )

    def refitted(self, position: Position) -> Position:
        if (lanes := position.lanes) is not None:
            if lanes.plan.version_2 is not None:
                require_same_corpus(self._source.corpus, lanes.plan.version_2["loader"])
            else:
                _require_same_sources(self._source.corpus, lanes.plan)
            self._resumed(position, lanes)
        return position

    def fingerprint(self) -> Fingerprint:
        corpus, (always, within, key, _) = self._source.corpus, super().fingerprint()
        lengths, files, packing = Overlapping(), Overlapping(), self._batching.packing
        for name, source in zip(corpus.names, corpus.sources, strict=True):
            if isinstance(source, Files):
                files[name] = source.identity
            else:
                lengths[name] = length_of(source)
        del always["batch_size"], within["pack"]
        always = {"kind": "corpus", "source_lengths": lengths} | always
        if digests := self._source.file_digests:
            always["record_files"] = Overlapping(digests)
        within |= {
            "shard_files": files,
            "shuffle": self._source.shuffles,
            "until": corpus.ending.until,
            "is_in_lanes": True,
            "is_mix": bool(corpus.names[0]),
            "by": corpus.by,
            "packing": packing and [packing.pack.dim, packing.pack.split],
        }
        return Fingerprint(always, within, key, self._ordering.keeper == self._ordering.share)

    def estimate(self, position: Position, length: int | None) -> Estimate:
        corpus, lanes = self._source.corpus, position.lanes
        if lanes is None or lanes.plan.version_2 is not None:
            return Estimate(None if lanes or corpus.is_endless else 0.0)
        divided = corpus if lanes.keys is None else corpus._replace(sources=(lanes.keys,))
        passes = Dealer(divided, self._source.shuffles, 1, False).passes(lanes.plan)
        left = [share_left(each, lanes) for each in passes]
        done = [
            1 - each if weight else None for each, weight in zip(left, corpus.weights, strict=True)
        ]
        unread = {name: each for name, each in zip(corpus.names, left, strict=True) if name}
        return Estimate(None if corpus.is_endless else corpus.ending.progress(done), unread)

    def length(self, stock_length: Callable[[], int]) -> int:
        raise TypeError("a corpus, or a packed dataset, has no length before it has been read.")

    def workers_for(self, task: Task, count: int) -> Sequence[int]:
        return [self._places[task.number % self._turns.count] % count]

    def lane_of(self, task: Task, worker: int) -> int:
        return self._turns.lane_of(task)

    def _found_accessors(self) -> StateAccessors:
        is_seeded = self._ordering.order_seed is not None
        return StateAccessors({} if is_seeded else {"torch": GLOBALS["torch"]})


def _require_same_sources(corpus: Corpus, plan: LanePlan) -> None:
    """The fingerprint knows nothing of a source that has been removed from a Mix."""
    removed = {s.identity: name for name, s in plan.sources.items() if name not in corpus.names}
    for name, source in zip(corpus.names, corpus.sources, strict=True):
        if not isinstance(source, Files):
            continue
        if name in plan.sources and plan.sources[name].identity != source.identity:
            raise ValueError(
                f"the source {name!r} had other files earlier in this epoch. Give it another name. "
                + START_AFRESH
            )
        if name not in plan.sources and source.identity in removed:
            raise ValueError(
                f"the source {name!r} has the files of {removed[source.identity]!r}, and would "
                f"repeat their samples. Give it its earlier name. {START_AFRESH}"
            )


class SampledLaneSchedule(LaneSchedule):
    """The lanes of a packed dataset whose order a sampler chooses.

    The sampler's whole epoch is taken as one batch, so the sampler resumes as it does without
    lanes. The lanes go through its order together.
    """

    @functools.cached_property
    def _sampler(self) -> SamplerSchedule:
        whole = BatchSampler(self._ordering.sampler, sys.maxsize, drop_last=False)
        ordering = dataclasses.replace(self._ordering, sampler=whole, ranks_option=None)
        return SamplerSchedule(
            ordering, self._source, self._batching, self._saved_rng, self._refuse
        )

    @functools.cached_property
    def _chosen(self) -> Sequence[object]:
        keys = [key for task in iter(self._sampler.next_task, None) for key in task.indices]
        are_numbers = all(isinstance(key, (int, np.integer, torch.Tensor)) for key in keys)
        # An array takes a fifth of the list's memory.
        return np.array(keys, np.int64) if are_numbers else keys  # type: ignore[return-value]

    def _keys(self) -> Sequence[object]:
        return self._chosen

    def begin(self, position: Position) -> None:
        super().begin(position)
        self._sampler.begin(position)

    def restore(self, resumption: Resumption) -> None:
        position = resumption.position
        super().begin(position)
        at_start = position._replace(order=position.order._replace(taken=0, has_ended=False))
        self._sampler.restore(resumption._replace(position=at_start))
        if (
            position.lanes is not None
            and len(self._chosen)
            and position.order.digest not in (None, self.snapshot().digest)
        ):
            raise RuntimeError(UNREPEATED)

    def snapshot(self) -> SourcePosition:
        return self._sampler.snapshot()._replace(taken=self._taken)

    def fingerprint(self) -> Fingerprint:
        fingerprint = super().fingerprint()
        return fingerprint._replace(within_epoch=fingerprint.within_epoch | {"shuffle": "sampler"})

    def _found_accessors(self) -> StateAccessors:
        return self._sampler.accessors
