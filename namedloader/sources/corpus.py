"""A corpus: sources with weights, and how its samples are numbered and named."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ..rng.generators import derived
from ..state.lane_position import LanePlan
from .division import WHOLE, Numbers, cuts_of, lanes_for, shuffled

Until = Literal["first", "all", "never"]

# A corpus has more than the fewest lanes only if each gets at least this much.
_LANE_BYTES, _LANE_FILES, _LANE_ROWS = 32 << 20, 2, 2048
# A sample's index has the number of its source from this bit on.
SOURCE_SHIFT = 56


class Files(NamedTuple):
    """What `Shards` was given, in sorted order."""

    paths: Sequence[str | os.PathLike[str]]
    sizes: Numbers
    read: Callable[[Any], Iterable[object]]
    shuffle_window: int
    # One digest of the paths, and one of the sizes with the paths below their common directory.
    digests: tuple[str, str]

    def order(self, seed: int | None) -> Numbers:
        return shuffled(range(len(self.paths)), len(self.paths), seed)


class Rows(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class SampleId(int):
    """A number that no other sample of the corpus has, and that prints as where the sample is."""

    text: str

    def __repr__(self) -> str:
        return self.text


class Corpus(NamedTuple):
    """What there is to read. A source that stands alone has the name ""."""

    names: tuple[str, ...]
    sources: tuple[Files | Rows, ...]
    weights: tuple[float, ...] = (1.0,)
    until: Until = "first"
    key: str | None = None

    def lane_count(self, fewest: int) -> int:
        wanted = [
            min(int(each.sizes.sum()) // _LANE_BYTES, len(each.paths) // _LANE_FILES)
            if isinstance(each, Files)
            else len(each) // _LANE_ROWS
            for each in self.sources
        ]
        return lanes_for(max(wanted), fewest)

    def plan(self, lanes: int, seed: int | None, shuffles: bool) -> LanePlan:
        cuts = [
            cuts_of(each.sizes[each.order(source_seed(seed, name) if shuffles else None)], lanes)
            if isinstance(each, Files)
            else tuple(-(-len(each) * lane // lanes) for lane in range(lanes + 1))
            for name, each in zip(self.names, self.sources, strict=True)
        ]
        return LanePlan(lanes, seed, tuple(cuts))

    def index_of(self, source: int, key: Any) -> object:
        """Return a sample's index. `key` is its key in a dataset, or `file * 2**32 + record`."""
        files, name = self.sources[source], self.names[source]
        if not (name or isinstance(files, Files)):
            return key
        index = SampleId(source << SOURCE_SHIFT | key)
        index.text = (
            f"({_record(files, key)})" if isinstance(files, Files) else f"{key} of {name!r}"
        )
        return index

    def described(self, index: int) -> str:
        """Say what is being read, from the index that the worker's status shows."""
        source, key = divmod(index, 1 << SOURCE_SHIFT)
        if isinstance(files := self.sources[source], Files):
            return f"{_record(files, key)}, or one of the records just after it"
        return f"index {self.index_of(source, key)!r}"


def _record(files: Files, key: int) -> str:
    return f"record {key % WHOLE} of {os.fspath(files.paths[key // WHOLE])}"


def source_seed(seed: int | None, name: str) -> int | None:
    return None if seed is None else derived(seed, name)
