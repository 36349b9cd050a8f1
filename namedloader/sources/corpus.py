"""A corpus: sources with weights, and how its samples are numbered and named."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ..collate.extra_fields import with_field
from ..rng.generators import derived
from ..state.lane_position import LanePlan
from ..tensor.containers import Kind, kind_of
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


class Ending(NamedTuple):
    """When a Mix ends. A part is the number of a source, or the ending of a Mix within this one."""

    until: Until
    parts: tuple[int | Ending, ...]

    def is_reached(self, is_through: Sequence[bool | None]) -> bool | None:
        """None stands for a source, or a whole Mix, that has no weight and so does not count."""
        found = (
            is_through[p] if isinstance(p, int) else p.is_reached(is_through) for p in self.parts
        )
        if not (counted := [each for each in found if each is not None]):
            return None
        return self.until != "never" and (any if self.until == "first" else all)(counted)

    def renumbered(self, first: int) -> Ending:
        parts = (p + first if isinstance(p, int) else p.renumbered(first) for p in self.parts)
        return Ending(self.until, tuple(parts))

    @property
    def may_repeat(self) -> bool:
        inner = (part.may_repeat for part in self.parts if isinstance(part, Ending))
        return self.until != "first" or any(inner)


class Corpus(NamedTuple):
    """What there is to read. A source that stands alone has the name ""."""

    names: tuple[str, ...]
    sources: tuple[Files | Rows, ...]
    weights: tuple[float, ...] = (1.0,)
    ending: Ending = Ending("first", (0,))
    # For each source: the fields that `Mix(key=)` adds to its samples, as keys and values.
    labels: tuple[tuple[tuple[str, str], ...], ...] = ((),)

    def has_ended(self, is_through: Iterable[bool], weights: Sequence[float] = ()) -> bool:
        """Whether the epoch is over once these sources have been through a whole pass."""
        pairs = zip(is_through, weights or self.weights, strict=True)
        return bool(self.ending.is_reached([each if weight else None for each, weight in pairs]))

    @property
    def is_endless(self) -> bool:
        return not self.has_ended([True] * len(self.sources))

    @property
    def has_only_rows(self) -> bool:
        return not any(isinstance(each, Files) for each in self.sources)

    @property
    def lengths(self) -> list[int]:
        """Files are not counted in advance, so each of them is taken to hold one sample."""
        return [len(each.paths if isinstance(each, Files) else each) for each in self.sources]

    def labelled(self, sample: Any, source: int) -> object:
        """Add the fields that `Mix(key=)` asks for. A list is one value, not a set of fields."""
        for key, name in self.labels[source] if sample is not None else ():
            kind = kind_of(sample)
            if kind is None or kind is Kind.SEQUENCE:
                sample = (*sample, name) if type(sample) is tuple else (sample, name)
            else:
                sample = with_field(sample, kind, key, name, "the Mix's key=")
        return sample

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
