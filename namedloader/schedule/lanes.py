"""The schedule of a corpus. The ranks divide its lanes, and each rank's lanes take turns."""

from __future__ import annotations

import dataclasses
import functools
import sys
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils.data import BatchSampler

from ..foreign.inspection import length_of
from ..rng.accessors import GLOBALS, StateAccessors
from ..sources.corpus import Corpus, Files
from ..sources.division import FEWEST_LANES
from ..sources.kinds import CorpusSource
from ..state.fingerprint import AnyOf, Fingerprint
from ..state.lane_position import LanePosition, Lanes, Stage
from ..state.position import EpochSeeds, Position, Resumption, SourcePosition, Task
from .sampler import UNREPEATED, SamplerSchedule
from .turns import TurnSchedule

# Where the ranks do not divide the usual count, each gets this many lanes, for its workers.
_LANES_FOR_A_RANK = 4


class LaneSchedule(TurnSchedule):
    """Plans the lanes when an epoch begins, or takes them over from a loaded position."""

    _source: CorpusSource

    def lanes(
        self, position: Position, seeds: EpochSeeds, found: Callable[[Lanes], Lanes]
    ) -> Lanes:
        if position.lanes is None:
            lanes = self._with_keys(self._fresh(seeds))
        else:
            lanes = self._resumed(found(self._with_keys(position.lanes)), position.batches)
        count = self._count = lanes.plan.count
        own = {n: lanes.positions[n] for n in self._ordering.share.of(count)}
        self._places = {number: at for at, number in enumerate(own)}
        self._firsts = {n: p.turns * count + n for n, p in own.items() if not p.has_ended}
        described = lanes.plan, self._described(False), self.snapshot().digest
        self._digest = zlib.crc32(repr(described).encode())
        return lanes._replace(positions=own)

    def order_digest(self) -> int:
        return self._digest

    def _corpus_to_divide(self) -> Corpus:
        return self._source.corpus

    def _with_keys(self, lanes: Lanes) -> Lanes:
        return lanes

    def _fresh(self, seeds: EpochSeeds) -> Lanes:
        ordering, source, corpus = self._ordering, self._source, self._corpus_to_divide()
        world_size = ordering.share.world_size
        is_bare = not ordering.divides and source.corpus.sources[0] is source.dataset
        count = corpus.lane_count(1 if is_bare else FEWEST_LANES)
        if count % world_size:
            usual, count = count, _LANES_FOR_A_RANK * world_size
            while count < usual:
                count *= 2
        return Lanes(
            corpus.plan(count, self._drawn_seed(seeds), source.shuffles),
            (Stage(world_size, corpus.weights, 0),),
            dict.fromkeys(ordering.share.of(count), LanePosition()),
        )

    def _resumed(self, lanes: Lanes, batches: int) -> Lanes:
        world_size = self._ordering.share.world_size
        if lanes.plan.count % world_size and world_size != lanes.stages[-1].world_size:
            self._warn(
                "uneven lanes",
                f"this epoch has {lanes.plan.count} lanes, which {world_size} ranks cannot share "
                "equally. Until it ends, ranks with fewer lanes run out first, and uneven= decides "
                "what follows. Resume on a number of ranks that divides the lanes.",
            )
        *earlier, last = lanes.stages
        stage = Stage(world_size, self._source.corpus.weights, batches)
        if last[:2] == stage[:2] and len(last.steps) == 1:
            return lanes._replace(stages=(*earlier, last._replace(steps=())))
        return lanes._replace(stages=(*lanes.stages, stage))

    def fingerprint(self) -> Fingerprint:
        corpus, (always, within, key, _) = self._source.corpus, super().fingerprint()
        windows = [each.shuffle_window for each in corpus.sources if isinstance(each, Files)]
        within |= {
            "shuffle": self._source.shuffles,
            "until": corpus.ending.until,
            "shuffle_windows": windows,
            "is_in_lanes": True,
        }
        always = {"kind": "corpus"} | self._described(True) | always
        return Fingerprint(always, within, key, self._ordering.keeper == self._ordering.share)

    def _described(self, with_directories: bool) -> dict[str, object]:
        """Files may be mended where they are, or moved with their sizes unchanged, but not both."""
        corpus, lengths, files = self._source.corpus, {}, {}
        for name, source in zip(corpus.names, corpus.sources, strict=True):
            if isinstance(source, Files):
                files[name] = AnyOf(source.digests) if with_directories else source.digests[1]
            else:
                lengths[name] = length_of(source)
        return {
            "source_names": list(corpus.names),
            "source_lengths": lengths,
            "source_files": files,
        }

    def length(self, stock_length: Callable[[], int]) -> int:
        raise TypeError("a corpus, or a packed dataset, has no length before it has been read.")

    def workers_for(self, task: Task, count: int) -> Sequence[int]:
        return [self._places[task.number % self._count] % count]

    def lane_of(self, task: Task, worker: int) -> int:
        return task.number % self._count

    def _found_accessors(self) -> StateAccessors:
        is_seeded = self._ordering.order_seed is not None
        return StateAccessors({} if is_seeded else {"torch": GLOBALS["torch"]})


class SampledLaneSchedule(LaneSchedule):
    """The lanes of a packed dataset whose order a sampler chooses.

    The sampler's whole epoch is taken as one batch, so the sampler resumes as it does without
    lanes. Its keys are dealt to the lanes in turn, so that the lanes go through its order together.
    """

    @functools.cached_property
    def _sampler(self) -> SamplerSchedule:
        whole = BatchSampler(self._ordering.sampler, sys.maxsize, drop_last=False)
        ordering = dataclasses.replace(self._ordering, sampler=whole, ranks_option=None)
        return SamplerSchedule(ordering, self._source, self._batching, self._saved_rng, self._warn)

    @functools.cached_property
    def _keys(self) -> list[object]:
        return [key for task in iter(self._sampler.next_task, None) for key in task.indices]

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
            and self._keys
            and position.order.digest not in (None, self.snapshot().digest)
        ):
            raise RuntimeError(UNREPEATED)

    def snapshot(self) -> SourcePosition:
        return self._sampler.snapshot()._replace(taken=self._taken)

    def _corpus_to_divide(self) -> Corpus:
        return self._source.corpus._replace(sources=(self._keys,))

    def _with_keys(self, lanes: Lanes) -> Lanes:
        count = lanes.plan.count
        keys = [key for lane in range(count) for key in self._keys[lane::count]]
        are_numbers = all(isinstance(key, (int, np.integer, torch.Tensor)) for key in keys)
        self._keys = []  # An array takes a fifth of the list's memory.
        return lanes._replace(keys=np.array(keys, np.int64) if are_numbers else keys)  # type: ignore[arg-type]

    def fingerprint(self) -> Fingerprint:
        fingerprint = super().fingerprint()
        return fingerprint._replace(within_epoch=fingerprint.within_epoch | {"shuffle": "sampler"})

    def _found_accessors(self) -> StateAccessors:
        return self._sampler.accessors
