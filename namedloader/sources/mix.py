"""Several sources, drawn from by weight."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sized

from torch.utils.data import IterableDataset

from ..foreign.inspection import Found, has_method
from ..foreign.wrappers import Wrapper, set_epoch_of
from .corpus import Corpus, Files, Rows, Until
from .lane import CorpusDataset, corpus_of
from .shards import Shards

# A sample's index keeps seven bits for its source.
_MOST_SOURCES = 2**7


class Mix(CorpusDataset, Wrapper):
    """A stream that draws each sample from one of several sources.

    :param sources: by name, a :class:`Shards` or a map-style dataset, and its weight.
    :param until: the epoch ends when the ``"first"`` source does, when ``"all"`` have been through
        once, or ``"never"``. With the last two, a source that has ended begins again.
    :param key: the name of an extra field with each sample's source.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        sources: Mapping[str, tuple[Shards | Rows, float]],
        *,
        until: Until = "first",
        key: str | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(map(_is_entry, sources.items())):
            raise TypeError("Mix takes names, sources and weights, as in Mix({'web': (web, 0.7)}).")
        if not 0 < len(sources) <= _MOST_SOURCES:
            raise ValueError(f"Mix takes 1 to {_MOST_SOURCES} sources, not {len(sources)}.")
        if until not in ("first", "all", "never"):
            raise ValueError(f"Mix's until= is 'first', 'all' or 'never', not {until!r}.")
        if key is not None and not isinstance(key, str):
            raise TypeError(f"Mix's key= takes the name of the field to add, not {key!r}.")
        self.sources = dict(sorted(sources.items()))
        weights = tuple(_weight(name, weight) for name, (_, weight) in self.sources.items())
        if not any(weights):
            raise ValueError("every weight of the Mix is 0. Give at least one source more.")
        parts = tuple(_source(name, source) for name, (source, _) in self.sources.items())
        self._corpus = Corpus(tuple(self.sources), parts, weights, until, key)

    def _members(self) -> list[Found]:
        return [(f".sources[{name!r}][0]", source) for name, (source, _) in self.sources.items()]

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to each source that has this method."""
        for source, _ in self.sources.values():
            set_epoch_of(source, epoch)


def _is_entry(entry: tuple[object, object]) -> bool:
    name, pair = entry
    return (
        isinstance(name, str) and name != "" and isinstance(pair, (tuple, list)) and len(pair) == 2
    )


def _weight(name: str, weight: float) -> float:
    if not isinstance(weight, numbers.Real) or not 0 <= weight < math.inf:
        raise ValueError(f"the weight of {name!r} is a finite number, 0 or more, not {weight!r}.")
    return float(weight)


def _source(name: str, source: Shards | Rows) -> Files | Rows:
    if isinstance(source, Shards) and (corpus := corpus_of(source)) is not None:
        return corpus.sources[0]
    is_indexed = isinstance(source, Sized) and has_method(source, "__getitem__")
    if isinstance(source, (IterableDataset, str)) or not is_indexed:
        raise TypeError(
            f"the source {name!r} is a {type(source).__name__}, which cannot be divided and "
            "resumed. Pass Shards, or a map-style dataset with a length."
        )
    return source
