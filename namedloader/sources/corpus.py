"""A corpus: sources with weights, and how its samples are numbered and named."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ..collate.extra_fields import with_field
from ..rng.generators import derived
from ..state.lane_position import WHOLE
from ..tensor.containers import Kind, kind_of
from .shard_files import Files
from .status import TRANSFORMING

Until = Literal["first", "all", "never"]

# A sample's index has the number of its source from this bit on.
SOURCE_SHIFT = 56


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

    def progress(self, done: Sequence[float | None]) -> float | None:
        """Return the share of the epoch that is over, from that of each source's first pass.

        None stands for a source, or a whole Mix, that has no weight and so does not count.
        """
        found = (done[p] if isinstance(p, int) else p.progress(done) for p in self.parts)
        if not (counted := [each for each in found if each is not None]):
            return None
        return 0.0 if self.until == "never" else (max if self.until == "first" else min)(counted)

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
    by: str | None = None  # The dimension that the weights are shares of, if not of the samples.

    def has_ended(self, is_through: Iterable[bool], weights: Sequence[float] = ()) -> bool:
        """Whether the epoch is over once these sources have been through a whole pass."""
        pairs = zip(is_through, weights or self.weights, strict=True)
        return bool(self.ending.progress([each if weight else None for each, weight in pairs]))

    @property
    def is_endless(self) -> bool:
        return not self.has_ended([True] * len(self.sources))

    @property
    def is_indexed(self) -> bool:
        """Whether its order is known without reading a sample."""
        return self.by is None and not any(isinstance(each, Files) for each in self.sources)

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

    def max_broken(self, name: str) -> int:
        source = self.sources[self.names.index(name)]
        return source.max_broken if isinstance(source, Files) else 0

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
            if key & TRANSFORMING:
                return f"{_record(files, key ^ TRANSFORMING)}, in transform="
            return f"{_record(files, key)}, or one of the records just after it"
        return f"index {self.index_of(source, key)!r}"


def _record(files: Files, key: int) -> str:
    return f"record {key % WHOLE} of {files.names[key // WHOLE]}"


def source_seed(seed: int | None, name: str) -> int | None:
    return None if seed is None else derived(seed, name)
