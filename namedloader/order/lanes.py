"""The order of a corpus: task k is a turn of lane k mod L, and the ranks divide the lanes."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence

from ..data.corpus import Corpus
from ..data.division import FEWEST_LANES
from ..data.sources import Files, Rows
from ..resume.accessors import GLOBALS, Role, StateAccessors
from ..resume.generators import derived
from ..resume.lanes import LanePosition, Lanes, Stage
from ..resume.position import (
    EpochSeeds,
    Position,
    Resumption,
    SourcePosition,
    Task,
)
from ..resume.stored import key_of_rank
from ..state.fingerprint import AnyOf, Fingerprint
from .base import Order

# Where the ranks do not divide the usual count, each gets this many lanes, for its workers.
_LANES_FOR_A_RANK = 4
_MOST_RANKS = 2**14


class LaneOrder(Order):
    """Numbers that fall to another rank's lane, or to one that has ended, are passed over."""

    may_differ_between_ranks = True
    DISAGREEMENT = (
        "the corpus differs between ranks 0 and {}, so their shares would overlap. With ranks=, "
        "each needs all the files with the same sizes, and the same seed and epoch."
    )

    @property
    def _corpus(self) -> Corpus:
        assert self._settings.recipe.corpus is not None
        return self._settings.recipe.corpus

    def begin(self, position: Position) -> None:
        self._taken = 0

    def restore(self, resumption: Resumption) -> None:
        self.begin(resumption.position)
        self.accessors.write(resumption.position.readings or {}, Role.GIVEN)
        self._saved_rng.adopt(resumption.position.readings or {})

    def lanes(self, position: Position, seeds: EpochSeeds) -> Lanes:
        rank, world_size = self._settings.share
        lanes = self._resumed(position) if position.lanes else self._fresh(seeds)
        count = lanes.plan.count
        own = {n: lanes.positions[n] for n in range(rank, count, world_size)}
        self._count, self._places = count, {n: at for at, n in enumerate(own)}
        self._firsts = {n: p.turns * count + n for n, p in own.items() if not p.has_ended}
        self.first_step_crc = zlib.crc32(repr((lanes.plan, self._described(False))).encode())
        return lanes._replace(positions=own)

    def _fresh(self, seeds: EpochSeeds) -> Lanes:
        settings, corpus = self._settings, self._corpus
        (rank, world_size), seed = settings.share, settings.options.seed
        if world_size < settings.ranks.world_size:
            self._warn(
                "undivided corpus",
                f"each of the {settings.ranks.world_size} ranks reads the whole corpus. Pass "
                "ranks='auto' to divide it, or ranks=(0, 1) if each rank has data of its own.",
            )
        if world_size > _MOST_RANKS:
            raise ValueError(
                f"a corpus divides among up to {_MOST_RANKS:,} ranks, not {world_size:,}."
            )
        is_bare = not settings.divides and corpus.sources[0] is settings.recipe.dataset
        count = corpus.lane_count(1 if is_bare else FEWEST_LANES)
        if count % world_size:
            usual, count = count, _LANES_FOR_A_RANK * world_size
            while count < usual:
                count *= 2
        seed = derived(seeds.base_seed if seed is None else seed, seeds.epoch, "corpus")
        return Lanes(
            corpus.plan(count, seed, settings.recipe.shuffles_corpus),
            (Stage(world_size, corpus.weights, 0),),
            dict.fromkeys(range(rank, count, world_size), LanePosition()),
        )

    def _resumed(self, position: Position) -> Lanes:
        lanes, world_size = position.lanes, self._settings.share.world_size
        assert lanes is not None
        if lanes.plan.count % world_size and world_size != lanes.stages[-1].world_size:
            self._warn(
                "uneven lanes",
                f"this epoch has {lanes.plan.count} lanes, which {world_size} ranks cannot share "
                "equally. Until it ends, ranks with fewer lanes run out first, and uneven= decides "
                "what follows. Resume on a number of ranks that divides the lanes.",
            )
        *earlier, last = lanes.stages
        stage = Stage(world_size, self._corpus.weights, position.batches)
        if last[:2] == stage[:2] and len(last.steps) == 1:
            return lanes._replace(stages=(*earlier, last._replace(steps=())))
        return lanes._replace(stages=(*lanes.stages, stage))

    def next_task(self) -> Task | None:
        taken, count = self._taken, self._count
        numbers = [max(first, taken + (n - taken) % count) for n, first in self._firsts.items()]
        if not numbers:
            return None
        self._taken = min(numbers) + 1
        return Task(self._taken - 1, None, None)

    def snapshot(self) -> SourcePosition:
        return SourcePosition(self._taken)

    def rewind(self, snapshot: SourcePosition) -> None:
        self._taken = snapshot.taken

    def fingerprint(self) -> Fingerprint:
        settings, (always, within, *_) = self._settings, super().fingerprint()
        recipe, corpus = settings.recipe, self._corpus
        within |= {
            "shuffle": recipe.shuffles_corpus,
            "pack": recipe.packing and recipe.packing.signature,
            "until": corpus.until,
            "sort_window": recipe.sizing and recipe.sizing.window,
            "shuffle_windows": [each.window for each in corpus.sources if isinstance(each, Files)],
        }
        always = {"kind": "corpus"} | self._described(True) | always
        return Fingerprint(always, within, key_of_rank(settings.share.rank), needs_all_ranks=True)

    def _described(self, with_directories: bool) -> dict[str, object]:
        corpus, groups = self._corpus, {"source_lengths": dict[str, object](), "source_files": {}}
        for name, source in zip(corpus.names, corpus.sources, strict=True):
            group = "source_files" if isinstance(source, Files) else "source_lengths"
            groups[group][name] = _description(source, with_directories)
        return {"source_names": list(corpus.names), **groups}

    def length(self, stock_length: Callable[[], int]) -> int:
        raise TypeError("a corpus, or a packed dataset, has no length before it has been read.")

    def workers_for(self, task: Task) -> Sequence[int]:
        return [self._places[task.number % self._count] % len(self._workers)]

    def note_end(self, task: Task, worker: int) -> bool:
        self._firsts.pop(task.number % self._count, None)
        return True

    def _found_accessors(self) -> StateAccessors:
        is_seeded = self._settings.options.seed is not None
        return StateAccessors({} if is_seeded else {"torch": GLOBALS["torch"]})


def _description(source: Files | Rows, with_directories: bool) -> object:
    """Files may be mended where they are, or moved with their sizes unchanged, but not both."""
    if not isinstance(source, Files):
        return len(source)
    return AnyOf(source.digests) if with_directories else source.digests[1]
