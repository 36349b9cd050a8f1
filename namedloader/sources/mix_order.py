"""Maps the positions of an epoch to the samples of a Mix whose sources can all be indexed.

The sources take their shares in turn, the lightest first. Each takes evenly spaced positions from
those that the sources before it have left, and the last takes the rest. How many samples each
source has had before a position is then plain arithmetic, so any position is found without those
before it. The same weights must give the same order in every release.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ..rng.feistel import Feistel, Words
from ..rng.generators import derived
from .corpus import SOURCE_SHIFT, Corpus

Count = TypeVar("Count", int, Words)

# The length of an epoch that does not end.
ENDLESS = 2**62
# A rate is a fraction with this many bits, so that no product exceeds 64 bits.
_BITS = 31


def _taken(positions: Count, rate: int) -> Count:
    """Return how many of so many positions a source with this rate takes."""
    high, low = positions >> _BITS, positions & ((1 << _BITS) - 1)
    taken: Count = high * rate + ((low * rate + (1 << _BITS - 1)) >> _BITS)
    return taken


def _rates(weights: Sequence[float]) -> list[tuple[int, int]]:
    """Return each source that has weight, with its share of what the sources before it leave."""
    order = sorted((weight, source) for source, weight in enumerate(weights) if weight)
    shares = (weight / sum(w for w, _ in order[at:]) for at, (weight, _) in enumerate(order))
    return [
        (source, max(round(s * 2**_BITS), 1)) for (_, source), s in zip(order, shares, strict=True)
    ]


def counts_after(positions: int, weights: Sequence[float], before: Sequence[int]) -> list[int]:
    """Return how many samples each source has given, if it had given `before` at position 0."""
    counts = list(before)
    for source, rate in _rates(weights):
        taken = _taken(positions, rate)
        counts[source] += taken
        positions -= taken
    return counts


class MixOrder:
    """The order from one point of an epoch on.

    :param seed: shuffles each pass over each source. With None, the sources are read in sequence.
    :param before: how many samples each source had given before that point.
    """

    def __init__(self, corpus: Corpus, seed: int | None, before: Sequence[int] = ()) -> None:
        self._corpus, self._seed = corpus, seed
        self._before, self._lengths = before or [0] * len(corpus.names), corpus.lengths

    @functools.cached_property
    def length(self) -> int:
        """How many positions there are until the Mix ends, or `ENDLESS`."""

        def has_ended(positions: int) -> bool:
            counts = counts_after(positions, self._corpus.weights, self._before)
            return self._corpus.has_ended(map(int.__ge__, counts, self._lengths))

        return bisect.bisect_left(range(ENDLESS), True, key=has_ended)

    def at(self, positions: Words) -> Words:
        """Return each position's index, which holds its source and its key in that source."""
        indices, places = np.empty_like(positions), np.arange(len(positions))
        for source, rate in _rates(self._corpus.weights):
            taken = _taken(positions, rate)
            is_own = _taken(positions + np.uint64(1), rate) > taken
            if is_own.any():
                keys = self._keys(source, taken[is_own] + np.uint64(self._before[source]))
                indices[places[is_own]] = keys | np.uint64(source << SOURCE_SHIFT)
            positions, places = (positions - taken)[~is_own], places[~is_own]
        return indices

    def _keys(self, source: int, ordinals: Words) -> Words:
        length = self._lengths[source]
        passes, places = np.divmod(ordinals, np.uint64(length))
        if self._seed is None:
            return places
        return Feistel(length, derived(self._seed, self._corpus.names[source])).at(places, passes)
