"""What files and map-style datasets have in common as sources of a lane.

Going through a source once is a *pass*. If a `Mix` needs another pass, each lane moves on to the
next lane's part, so that a lane whose own part is empty gets samples too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from ..foreign.transforms import TransformSeeder
from ..rng.generators import derived
from ..rng.seeding import Seeded
from ..state.lane_position import BlockState, Held, LanePlan, Range, Share, SourcePlace
from .corpus import Corpus, source_seed
from .division import Numbers, Row, groups_of, in_turns, place_in_row, shuffled
from .samples import Item
from .shard_files import USUAL_INTERLEAVE, Files

# How many passes' orders are kept. Lanes are rarely further apart.
_KEPT_PASSES = 4


class Passes:
    """The order of one source in each pass, and each lane's part of it. This reads nothing."""

    def __init__(self, corpus: Corpus, number: int, plan: LanePlan, shuffles: bool) -> None:
        self.number, self.name, self.plan = number, corpus.names[number], plan
        source, self.shuffles = corpus.sources[number], shuffles
        self.files = source if isinstance(source, Files) else None
        self.length = corpus.lengths[number]  # In files, or in rows.
        self.groups, self.width, _ = plan.sources[self.name]
        self.seed = source_seed(plan.seed, self.name)  # It is None outside our loader.
        self._order = functools.lru_cache(_KEPT_PASSES)(functools.partial(_order, self.length))
        self._rows: dict[int, Row] = {}

    def order_seed(self, pass_number: int) -> int | None:
        if not self.shuffles:
            return None
        # A few files are read together, so their order does not matter.
        is_few = self.files is not None and self.length <= USUAL_INTERLEAVE
        is_same = is_few or self.plan.version_2 is not None
        return self.seed if is_same or not pass_number else derived(self.seed, pass_number)

    def order(self, pass_number: int) -> Numbers:
        """Return the number of the file at each place."""
        return self._order(self.order_seed(pass_number))

    def sizes(self, part: Range) -> Numbers:
        assert self.files is not None
        return self.files.sizes[self.order(part.pass_number)[part.first : part.stop]]

    def groups_of(self, part: Range) -> Iterator[Range]:
        return groups_of(part, self.length if self.files else 1, self.groups)

    def part_of(self, lane: int, pass_number: int) -> list[Range]:
        plan, whole = self.plan, Range(pass_number, 0, self.length, Share(width=self.width))
        if self.groups == 1:
            whole = whole if self.files else Range(pass_number, limit=self.length)
            return [in_turns(whole, self.width, lane, plan.count)]
        if pass_number not in self._rows:
            groups = list(self.groups_of(whole))
            sizes = np.add.reduceat(self.sizes(whole), [group.first for group in groups])
            kept = dict(list(self._rows.items())[1 - _KEPT_PASSES :])
            self._rows = kept | {pass_number: Row(groups, sizes.tolist(), plan.count)}
        place = place_in_row(lane, plan, self.shuffles) + pass_number
        return self._rows[pass_number].part(place % plan.count)


def _order(files: int, seed: int | None) -> Numbers:
    return shuffled(range(files), files, seed)


class BadSample(Exception):
    """A sample could not be made. Reading goes on after it."""

    def __init__(self, key: object, error: Exception) -> None:
        self.key, self.error = key, error


class BrokenFiles(Exception):
    """Files have failed part-way, each at the key of its `BadSample`. Their rest is left out."""

    def __init__(self, failures: list[BadSample]) -> None:
        self.failures = failures


class RangeCursor:
    """Goes through one lane's ranges of one source."""

    def __init__(self, passes: Passes, lane: int, place: SourcePlace) -> None:
        self._passes, self._lane = passes, lane
        self.ranges, self.next_pass = list(place.ranges), place.next_pass
        if not self.next_pass:
            self.begin_pass()

    def begin_pass(self) -> None:
        self.ranges += self._passes.part_of(self._lane, self.next_pass)
        self.next_pass += 1

    @property
    def is_through(self) -> bool:
        """Whether the lane has had its part of the first pass."""
        return not self.ranges or self.ranges[0].pass_number > 0

    def open(self) -> None:
        """Check that the source is as it was, before any held sample is delivered."""

    def next(self) -> Item | None:
        """Return the next sample, or None after each range."""
        raise NotImplementedError

    def left(self) -> tuple[Range, ...]:
        raise NotImplementedError

    def read_ahead(self) -> None:
        """Do a part of the reading that the coming batches need."""

    def close(self) -> None:
        """Drop what has been read ahead."""


class RangeSource:
    """Reads one source for the lanes of one worker."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def cursor(self, lane: int, place: SourcePlace) -> RangeCursor:
        raise NotImplementedError

    def made_again(self, held: Sequence[Held]) -> list[Item]:
        """Return the samples that lanes held when their position was taken."""
        raise NotImplementedError

    def adopt(self, states: Sequence[BlockState]) -> None:
        """Learn the states of blocks that were first read elsewhere."""

    def keep_states(self, states: Sequence[BlockState]) -> None:
        """Forget the states of all other blocks."""

    def has_samples(self) -> bool:
        return True

    def close(self) -> None:
        """Drop what has been read ahead."""


@contextlib.contextmanager
def seeding(transforms: TransformSeeder, seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
    else:
        with Seeded(seed), transforms.seeding(seed):
            yield
