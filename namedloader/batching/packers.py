"""Decides which samples fill the rows of a packed batch."""

from __future__ import annotations

import bisect
import dataclasses

from ..collate.packed import PackCollate, PackedSamples
from ..collate.pieces import Pieces, piece_of, too_long
from ..sources.samples import Batch, Cursor, Item
from ..tensor.containers import Path
from .batchers import Batcher

# Whole samples fill rows well only if there is a choice: this many more than a batch takes.
_SPARE_SAMPLES, _SPARE_ROWS = 64, 8
# In a shuffled batch, one sample has at most this part of the rows, or else the fewest rows.
_FEWEST_SAMPLES, _FEWEST_ROWS = 4, 2


@dataclasses.dataclass(slots=True)
class _Extent:
    """A held sample's size, and how much of that earlier batches have used."""

    size: int
    used: int = 0
    axes: dict[Path, int] | None = None  # The packed axis of each field, once the sample is cut.


class Packer(Batcher):
    """Measures each sample before it gives that sample a place."""

    def __init__(
        self, collator: PackCollate, rows: int, drop_last: bool, cursor: Cursor, salt: int
    ) -> None:
        super().__init__(cursor, salt)
        self._pieces, self._pack, self._index_of = Pieces(collator), collator.pack, cursor.index_of
        self._rows, self._fewest_rows = rows, rows if drop_last else 1
        self._extents: list[_Extent] = []  # Of the first held samples.

    def _measure_another(self) -> bool:
        """Add the extent of the next held sample, or of a new one. Return False at the end."""
        held, at, pack = self.held, len(self._extents), self._pack
        while True:
            if at == len(held):
                if (new := self._cursor.next()) is None:
                    return False
                held.append(new)
            item = held[at]
            try:
                size = self._pieces.size(item[0], lambda: self._index_of(item))  # noqa: B023
                if size > pack.length and not pack.split:
                    held[at], size = self._truncated(item, size), pack.length
            except Exception as error:
                self._reject(at, error)
                continue
            # A sample that could not be seeded may be shorter after a resume than it was.
            used = min(self.progress[at], size) if at < len(self.progress) else 0
            self._extents.append(_Extent(size, used))
            return True

    def _truncated(self, item: Item, size: int) -> Item:
        if not self._pack.truncate:
            raise too_long(self._pack, self._index_of(item), size)
        axes = self._pieces.measure(item[0], self._index_of(item)).axes
        return piece_of(item[0], axes, slice(self._pack.length)), *item[1:]

    def _reject(self, at: int, error: Exception) -> None:
        self.progress = self.progress[:at] + self.progress[at + 1 :]
        del self._extents[at : at + 1]
        self._cursor.reject(self._index_of(self.held.pop(at)), error)

    def _batch(
        self, items: list[Item], sizes: list[int], filled: list[int], continued: int = 0
    ) -> Batch | None:
        samples = PackedSamples([item[0] for item in items])
        samples.sizes, samples.filled = sizes, filled
        batch = Batch(items, samples, self._cursor.indices_of(items), sizes, continued)
        return batch if len(filled) >= self._fewest_rows else None


class SplittingPacker(Packer):
    """Fills rows in order. `progress` has how much has been used of the first held samples."""

    counts_used = True

    def next_batch(self) -> Batch | None:
        while (sizes := self._sizes_to_take()) is not None:
            if (cut := self._checked_cuts(sizes)) is not None:
                return self._take(sizes, cut)
        return None

    def _sizes_to_take(self) -> list[int] | None:
        """Return how much the batch takes of each of the first held samples."""
        extents, length, rows = self._extents, self._pack.length, self._rows
        most = length * (max(rows // _FEWEST_SAMPLES, _FEWEST_ROWS) if self.spreads else rows)
        sizes, room = list[int](), self._rows * length
        while room and (len(sizes) < len(extents) or self._measure_another()):
            extent = extents[len(sizes)]
            # A sample that must wait stops at a row's end, where it would be cut anyway.
            sizes.append(size := min(extent.size - extent.used, most - -room % length, room))
            room -= size
        if room and self.keeps_rest:
            return None
        for at, extent in enumerate(extents if room else ()):  # No other sample will come.
            more = min(extent.size - extent.used - sizes[at], room)
            sizes[at], room = sizes[at] + more, room - more
        return sizes

    def _checked_cuts(self, sizes: list[int]) -> list[int] | None:
        """Return which samples must be cut, or None if one was bad and has been left out."""
        cut = [at for at, size in enumerate(sizes) if size < self._extents[at].size]
        for at in cut:
            item, extent = self.held[at], self._extents[at]
            try:  # Cutting would hide fields that disagree, so this looks at the whole sample.
                extent.axes = (
                    extent.axes or self._pieces.measure(item[0], self._index_of(item)).axes
                )
            except Exception as error:
                self._reject(at, error)
                return None
        return cut

    def _take(self, sizes: list[int], cut: list[int]) -> Batch | None:
        held, extents, length = self.held, self._extents, self._pack.length
        items, continued = held[: len(sizes)], sum(extents[at].used > 0 for at in cut)
        for at in cut:
            extent, item = extents[at], items[at]
            part = slice(extent.used, extent.used + sizes[at])
            items[at], extent.used = (
                (piece_of(item[0], extent.axes or {}, part), *item[1:]),
                part.stop,
            )
        left = [at for at in cut if extents[at].used < extents[at].size]
        self.progress = (*(extents[at].used for at in left), *self.progress[len(sizes) :])
        self.held = [held[at] for at in left] + held[len(sizes) :]
        self._extents = [extents[at] for at in left] + extents[len(sizes) :]
        full, short = divmod(sum(sizes), length)
        return self._batch(items, sizes, [length] * full + [short] * (short > 0), continued)


class FittingPacker(Packer):
    """Begins each row with the sample that has waited longest, and adds the largest that fit."""

    def next_batch(self) -> Batch | None:
        length, extents, is_full = self._pack.length, self._extents, True
        total, wanted = sum(each.size for each in extents), (self._rows + _SPARE_ROWS) * length
        while (total < wanted or len(extents) < _SPARE_SAMPLES) and is_full:
            is_full = self._measure_another()
            total += extents[-1].size if is_full else 0
        if self.keeps_rest and total < wanted:
            return None
        waiting = {at: each.size for at, each in enumerate(extents)}
        # Of two samples of one size, the older sorts last and so is taken first.
        by_size = sorted((size, -at) for at, size in waiting.items())
        chosen, filled = list[int](), list[int]()
        while waiting and len(filled) < self._rows:
            oldest = next(iter(waiting))
            found, room = bisect.bisect_left(by_size, (waiting[oldest], -oldest)), length
            while found >= 0:
                size, key = by_size.pop(found)
                del waiting[-key]
                chosen.append(-key)
                room -= size
                found = bisect.bisect(by_size, (room, 1)) - 1
            filled += [length - room] * (room < length)
        items = self.held
        self.held = [items[at] for at in waiting] + items[len(extents) :]
        self._extents = [extents[at] for at in waiting]
        return self._batch(
            [items[at] for at in chosen], [extents[at].size for at in chosen], filled
        )
