"""The schedule of a dataset that is packed with `sizes=`. Its items are rows."""

from __future__ import annotations

import functools

import numpy as np

from ..collate.row_layout import Row, RowLayout, SplitRows, WholeRows
from ..rng.feistel import Feistel, Words
from ..rng.generators import derived
from ..sources.kinds import PlannedSource
from ..state.fingerprint import Fingerprint
from ..state.position import DrawnOrder
from .drawn import DrawnSchedule


class PlannedRowSchedule(DrawnSchedule):
    _source: PlannedSource
    _block_items = 64  # Rows are worked out one by one, so a larger block would save nothing.

    @property
    def order_name(self) -> str:  # type: ignore[override]
        return "packed and shuffled" if self._source.shuffles else "packed in sequence"

    @property
    def _layout(self) -> RowLayout:
        return self._source.pack._layout

    def _item_count(self, drawn: DrawnOrder) -> int:
        return self._layout.count

    def _follow(self, drawn: DrawnOrder) -> None:
        vars(self).pop("_rows", None)

    @functools.cached_property
    def _rows(self) -> SplitRows | WholeRows:
        layout = self._layout
        order = np.arange(len(layout.sizes), dtype=np.uint64)
        if self._source.shuffles:
            order = Feistel(len(order), derived(self._drawn.seed, "samples")).at(order)
        return (SplitRows if layout.split else WholeRows)(layout, order.astype(np.int64))

    def _indices_at(self, positions: Words) -> list[Row]:
        # Split rows stay in sequence, so that a sample which spans two of them is read once.
        if self._source.shuffles and not self._layout.split:
            positions = Feistel(self._length, derived(self._drawn.seed, "rows")).at(positions)
        return list(map(self._rows.row, positions.tolist()))

    def order_digest(self) -> int:
        return super().order_digest() ^ self._layout.checksum

    def fingerprint(self) -> Fingerprint:
        fingerprint, pack = super().fingerprint(), self._source.pack
        rows = {"pack": [pack.dim, pack.length, pack.split], "pack_sizes": self._layout.checksum}
        return fingerprint._replace(within_epoch=fingerprint.within_epoch | rows)
