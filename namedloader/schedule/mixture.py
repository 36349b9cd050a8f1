"""The schedule of a Mix whose sources can all be indexed."""

from __future__ import annotations

import numpy as np

from ..rng.feistel import Words
from ..sources.kinds import MixSource
from ..sources.mix_order import MixOrder, counts_after
from ..state.fingerprint import Fingerprint, Overlapping
from ..state.position import DrawnOrder, Position
from .drawn import DrawnSchedule


class MixSchedule(DrawnSchedule):
    """Its position counts each source's samples by name, so weights and sources may change."""

    _source: MixSource

    def _fresh_order(self, seed: int) -> DrawnOrder:
        return self._order_with(seed, 0, {})

    def _order_with(self, seed: int, first: int, counts: dict[str, int]) -> DrawnOrder:
        """A source that has been removed keeps its count, in case it comes back."""
        corpus = self._source.corpus
        weights = dict(zip(corpus.names, corpus.weights, strict=True))
        sources = ((name, weights.get(name, 0.0), counts.get(name, 0)) for name in weights | counts)
        return DrawnOrder(seed, first, tuple(sources))

    def _mix_order(self, drawn: DrawnOrder) -> MixOrder:
        corpus, counts = self._source.corpus, {name: count for name, _, count in drawn.sources}
        before = [counts.get(name, 0) for name in corpus.names]
        return MixOrder(corpus, drawn.seed if self._source.shuffles else None, before)

    def _item_count(self, drawn: DrawnOrder) -> int:
        return drawn.first + self._mix_order(drawn).length

    def _follow(self, drawn: DrawnOrder) -> None:
        self._mix = self._mix_order(drawn)

    def _indices_at(self, positions: Words) -> list[int]:
        indices: list[int] = self._mix.at(positions - np.uint64(self._drawn.first)).tolist()
        return indices

    def refitted(self, position: Position) -> Position:
        """Under other weights or sources, each source goes on from its own count."""
        order, drawn = position.order, position.order.drawn
        if position.phase != "during" or drawn is None:
            return position
        names, weights, before = zip(*drawn.sources, strict=True)
        if drawn == self._order_with(
            drawn.seed, drawn.first, dict(zip(names, before, strict=True))
        ):
            return position
        done, used = self._items_done(position), order.split.used if order.split else 0
        counts = counts_after(done + used - drawn.first, weights, before)
        drawn = self._order_with(drawn.seed, done, dict(zip(names, counts, strict=True)))
        return position._replace(order=order._replace(drawn=drawn, split=None))

    def fingerprint(self) -> Fingerprint:
        corpus, (always, within, key, _) = self._source.corpus, super().fingerprint()
        del always["length"], within["order"], within["is_divided"]
        lengths = Overlapping(zip(corpus.names, corpus.lengths, strict=True))
        always |= {"kind": "corpus", "source_lengths": lengths}
        if digests := self._source.file_digests:
            always["record_files"] = Overlapping(digests)
        within |= {"shuffle": self._source.shuffles, "until": corpus.ending.until}
        return Fingerprint(always, within | {"is_in_lanes": False}, key)
