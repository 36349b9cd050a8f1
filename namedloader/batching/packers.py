"""Decides which samples fill the rows of a packed batch."""

from __future__ import annotations

import bisect

from ..collate.packed import PackCollate, PackedSamples
from ..collate.pieces import Pieces, piece_of, too_long
from ..sources.samples import Batch, Cursor, Item
from ..tensor.containers import Path
from .batchers import Batcher

# Whole samples fill rows well only if there is a choice: this many more than a batch takes.
_SPARE_SAMPLES, _SPARE_ROWS = 64, 8


class Packer(Batcher):
    """Measures each sample as the cursor gives it."""

    def __init__(
        self, collator: PackCollate, rows: int, drop_last: bool, cursor: Cursor, salt: int
    ) -> None:
        super().__init__(cursor, salt)
        self._pieces, self._pack, self._index_of = Pieces(collator), collator.pack, cursor.index_of
        self._rows, self._fewest_rows = rows, rows if drop_last else 1
        self._sizes: list[int] = []  # Of the held samples.

    def restore(self, held: list[Item], progress: tuple[int, ...]) -> None:
        super().restore(held, progress)
        self._sizes = [self._pieces.measure(item[0], self._index_of(item)).size for item in held]

    def _hold_elements(self, wanted: int, fewest_samples: int) -> None:
        held, sizes, size_of, pack = self.held, self._sizes, self._pieces.size, self._pack
        total, next_item = sum(sizes), self._cursor.next
        while (total < wanted or len(held) < fewest_samples) and (item := next_item()) is not None:
            try:
                size = size_of(item[0], lambda: self._index_of(item))
                if size > pack.length and not pack.split:
                    raise too_long(pack, self._index_of(item), size)
            except Exception as error:
                self._cursor.reject(self._index_of(item), error)
                continue
            held.append(item)
            sizes.append(size)
            total += size

    def _batch(
        self, items: list[Item], sizes: list[int], filled: list[int], continued: int = 0
    ) -> Batch | None:
        samples = PackedSamples([item[0] for item in items])
        samples.sizes, samples.filled = sizes, filled
        batch = Batch(items, samples, self._cursor.indices_of(items), sizes, continued)
        return batch if len(filled) >= self._fewest_rows else None


class SplittingPacker(Packer):
    """Fills rows in order. `progress` has how much of the first held sample has been used."""

    _axes: dict[Path, int] | None = None  # The packed axis of each field of that sample.

    def restore(self, held: list[Item], progress: tuple[int, ...]) -> None:
        super().restore(held, progress)
        # A sample that could not be seeded may be shorter now than it was.
        self.progress = tuple(min(used, self._sizes[0]) for used in progress)

    def next_batch(self) -> Batch | None:
        while (cuts := self._cuts()) is None:
            pass
        (parts, axes), length, items, sizes = cuts, self._pack.length, self.held, self._sizes
        is_continued, last = any(self.progress), len(items) - 1
        if last in parts and parts[last].stop is not None:
            self.held, self._sizes, self._axes = items[last:], sizes[last:], axes[last]
            self.progress = (parts[last].stop,)
        else:
            self.held, self._sizes, self.progress = [], [], ()
        for at, part in parts.items():
            items[at] = (piece_of(items[at][0], axes[at], part), *items[at][1:])
            sizes[at] = len(range(sizes[at])[part])
        full, rest = divmod(sum(sizes), length)
        return self._batch(items, sizes, [length] * full + [rest] * (rest > 0), int(is_continued))

    def _cuts(self) -> tuple[dict[int, slice], dict[int, dict[Path, int]]] | None:
        """Hold a batch's worth of samples. Return the part and the axes of each that must be cut,
        or None if one of those was bad and has been left out."""
        length, (used,) = self._pack.length, self.progress or (0,)
        self._hold_elements(self._rows * length + used, 0)
        items, sizes = self.held, self._sizes
        excess, last = max(sum(sizes) - used - self._rows * length, 0), len(items) - 1
        parts = {0: slice(used, None)} if used else {}
        if excess:
            parts[last] = slice(0 if last else used, sizes[last] - excess)
        axes = {0: self._axes} if used and self._axes else {}
        for at in sorted(parts.keys() - axes.keys()):
            try:  # Cutting would hide fields that disagree, so this looks at the whole sample.
                axes[at] = self._pieces.measure(items[at][0], self._index_of(items[at])).axes
            except Exception as error:
                self.progress = self.progress if at else ()
                del sizes[at]
                self._cursor.reject(self._index_of(items.pop(at)), error)
                return None
        return parts, axes


class FittingPacker(Packer):
    """Begins each row with the sample that has waited longest, and adds the largest that fit."""

    def next_batch(self) -> Batch | None:
        length = self._pack.length
        self._hold_elements((self._rows + _SPARE_ROWS) * length, _SPARE_SAMPLES)
        waiting = dict(enumerate(self._sizes))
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
        items, sizes = self.held, self._sizes
        self.held, self._sizes = [items[at] for at in waiting], list(waiting.values())
        return self._batch([items[at] for at in chosen], [sizes[at] for at in chosen], filled)
