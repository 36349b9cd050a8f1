"""Several sources, drawn from by weight."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from torch.utils.data import IterableDataset

from ..foreign.inspection import Found, has_method
from ..foreign.wrappers import Wrapper, set_epoch_of
from .corpus import Corpus, Ending, Rows, Until
from .corpus_dataset import CorpusDataset, corpus_of
from .mix_order import MixOrder
from .shard_files import Files
from .shards import Shards

# A sample's index keeps seven bits for its source.
_MOST_SOURCES = 2**7
# At a million samples a second, an epoch of this many takes two weeks.
_LONGEST_EPOCH = 2**40


class Mix(CorpusDataset, Wrapper):
    """Draws each sample from one of several sources. It has a length if all of them have one.

    :param sources: by name, a map-style dataset, a :class:`Shards` or another Mix, and its weight.
    :param until: the epoch ends when the ``"first"`` source does, when ``"all"`` have been through
        once, or ``"never"``. With the last two, a source that has ended begins again.
    :param key: the name of an extra field with each sample's source.
    :param by: a dimension, such as that of the tokens. The weights are then shares of its size, and
        the Mix has no length.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        sources: Mapping[str, tuple[Shards | Mix | Rows, float]],
        *,
        until: Until = "first",
        key: str | None = None,
        by: str | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(map(_is_entry, sources.items())):
            raise TypeError("Mix takes names, sources and weights, as in Mix({'web': (web, 0.7)}).")
        if not 0 < len(sources) <= _MOST_SOURCES:
            raise ValueError(f"Mix takes 1 to {_MOST_SOURCES} sources, not {len(sources)}.")
        if until not in ("first", "all", "never"):
            raise ValueError(f"Mix's until= is 'first', 'all' or 'never', not {until!r}.")
        if key is not None and not isinstance(key, str):
            raise TypeError(f"Mix's key= takes the name of the field to add, not {key!r}.")
        if by is not None and not isinstance(by, str):
            raise TypeError(f"Mix's by= takes a dimension's name, such as 'time', not {by!r}.")
        self.sources = dict(sorted(sources.items()))
        self._corpus, self._key = _joined(self.sources, until, key, by), key
        _require_drawable(self._corpus)

    def _members(self) -> list[Found]:
        return [(f".sources[{name!r}][0]", source) for name, (source, _) in self.sources.items()]

    def _with_members(self, members: Sequence[Any]) -> Mix:
        clone, entries = copy.copy(self), zip(self.sources.items(), members, strict=True)
        clone.sources = {name: (member, weight) for (name, (_, weight)), member in entries}
        clone._corpus = _joined(
            clone.sources, self._corpus.ending.until, self._key, self._corpus.by
        )
        return clone

    def __len__(self) -> int:
        if self._corpus.is_endless or not self._corpus.is_indexed:
            raise TypeError("a Mix has no length if it holds Shards, has by=, or never ends.")
        return MixOrder(self._corpus, None).length

    def __bool__(self) -> bool:
        return True  # Otherwise Python would ask for the length.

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


def _joined(
    members: Mapping[str, tuple[Shards | Mix | Rows, float]],
    until: Until,
    key: str | None,
    by: str | None,
) -> Corpus:
    """The sources of a Mix within this one become sources of its own, named "outer/inner"."""
    names, sources, weights, labels = list[str](), list[Files | Rows](), [], []
    parts: list[int | Ending] = []
    for name, (member, weight) in members.items():
        inner, weight = _as_corpus(name, member), _weight(name, weight)
        if len(inner.names) > 1 and inner.by != by:
            raise ValueError(
                f"the Mix {name!r} has by={inner.by!r}, but the Mix around it has by={by!r}. Give "
                "both the same."
            )
        parts.append(inner.ending.renumbered(len(names)) if inner.names[0] else len(names))
        names += [f"{name}/{each}" if each else name for each in inner.names]
        sources += inner.sources
        weights += [weight * (each / sum(inner.weights)) for each in inner.weights]
        labels += [each if key is None else (*each, (key, name)) for each in inner.labels]
    if len(names) > _MOST_SOURCES:
        raise ValueError(f"Mix takes 1 to {_MOST_SOURCES} sources in all, not {len(names)}.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two sources of the Mix are named {repeated[0]!r}. Rename one of them.")
    if not any(weights):
        raise ValueError("every weight of the Mix is 0. Give at least one source more.")
    ending = Ending(until, tuple(parts))
    return Corpus(tuple(names), tuple(sources), tuple(weights), ending, tuple(labels), by)


def _as_corpus(name: str, source: Shards | Mix | Rows) -> Corpus:
    if (corpus := corpus_of(source)) is not None:
        return corpus
    is_indexed = isinstance(source, Sized) and has_method(source, "__getitem__")
    if isinstance(source, (IterableDataset, str)) or not is_indexed:
        raise TypeError(
            f"the source {name!r} is a {type(source).__name__}, which cannot be divided and "
            "resumed. Pass Shards, or a map-style dataset with a length."
        )
    return Corpus(("",), (source,))


def _require_drawable(corpus: Corpus) -> None:
    total, draws = sum(corpus.weights), dict[str, float]()
    for name, length, weight in zip(corpus.names, corpus.lengths, corpus.weights, strict=True):
        if weight and not length:
            raise ValueError(
                f"the source {name!r} has no samples. Remove it, or give it the weight 0."
            )
        draws[name] = length * total / weight if weight else 0
    if not (corpus.is_endless or corpus.has_ended(n <= _LONGEST_EPOCH for n in draws.values())):
        slowest = max(draws, key=draws.__getitem__)
        raise ValueError(
            f"the epoch would last {draws[slowest]:.2g} samples before {slowest!r} has been read "
            "once. Raise that source's weight, or pass until='never'."
        )
