"""Decides which samples fill the rows of a packed batch."""

from __future__ import annotations

import bisect

from ..collate.context import CollateError
from ..collate.packed import PackCollate, PackedSamples
from ..collate.pieces import Pieces, piece_of
from ..data.feed import Item
from ..tensor.containers import Path
from .batchers import BadSample, Batch, Batcher, Draw, IdOf

# Whole samples fill rows well only if there is a choice: this many more than a batch takes.
_SPARE_SAMPLES, _SPARE_ROWS = 64, 8


class Packer(Batcher):
    """Measures each sample as it is drawn."""

    def __init__(self, collator: PackCollate, rows: int, drop_last: bool, id_of: IdOf) -> None:
        super().__init__()
        self._pieces, self._pack, self._id_of = Pieces(collator), collator.pack, id_of
        self._rows, self._fewest_rows = rows, rows if drop_last else 1
        self._sizes: list[int] = []  # Of the held samples.

    def restore(self, held: list[Item], progress: tuple[int, ...]) -> None:
        super().restore(held, progress)
        self._sizes = [self._pieces.measure(item[0], self._id_of(item)).size for item in held]

    def _hold_elements(self, wanted: int, fewest_samples: int, draw: Draw) -> None:
        held, sizes, size_of, pack = self.held, self._sizes, self._pieces.size, self._pack
        total = sum(sizes)
        while (total < wanted or len(held) < fewest_samples) and (item := draw()) is not None:
            try:
                size = size_of(item[0], lambda: self._id_of(item))
                if size > pack.length and not pack.split:
                    raise self._too_long(item, size)
            except Exception as error:
                raise BadSample(self._id_of(item), error) from None
            held.append(item)
            sizes.append(size)
            total += size

    def _too_long(self, item: Item, size: int) -> CollateError:
        pack, index = self._pack, self._id_of(item)
        error = CollateError(
            f"sample {index} has size {size} along {pack.dim!r}, more than a row of {pack.length}. "
            "Raise Pack's length, pass split=True, or shorten the sample or leave it out."
        )
        error.index = index
        return error

    def _batch(
        self, items: list[Item], sizes: list[int], filled: list[int], continued: int = 0
    ) -> Batch | None:
        samples = PackedSamples([item[0] for item in items])
        samples.sizes, samples.filled = sizes, filled
        return Batch(items, samples, sizes, continued) if len(filled) >= self._fewest_rows else None


class SplittingPacker(Packer):
    """Fills rows in order. `progress` has how much of the first held sample has been used."""

    _axes: dict[Path, int] | None = None  # Of that sample.

    def next_batch(self, draw: Draw) -> Batch | None:
        length, (used,) = self._pack.length, self.progress or (0,)
        self._hold_elements(self._rows * length + used, 0, draw)
        items, sizes = self.held, self._sizes
        excess = max(sum(sizes) - used - self._rows * length, 0)
        parts = {0: slice(used, None)} if used else {}
        axes = {0: self._axes or self._axes_of(0)} if used else {}
        if excess:
            last = len(items) - 1
            axes[last] = axes.get(last) or self._axes_of(last)
            parts[last] = slice(0 if last else used, sizes[last] - excess)
            self.held, self._sizes, self._axes = items[last:], sizes[last:], axes[last]
            self.progress = (parts[last].stop,)
        else:
            self.held, self._sizes, self.progress = [], [], ()
        for at, part in parts.items():
            items[at] = (piece_of(items[at][0], axes[at], part), *items[at][1:])
            sizes[at] = len(range(sizes[at])[part])
        full, rest = divmod(sum(sizes), length)
        return self._batch(items, sizes, [length] * full + [rest] * (rest > 0), int(used > 0))

    def _axes_of(self, at: int) -> dict[Path, int]:
        """Cutting would hide fields that disagree, so this looks at the whole sample."""
        item = self.held[at]
        try:
            return self._pieces.measure(item[0], self._id_of(item)).axes
        except Exception as error:
            del self.held[at], self._sizes[at]
            self.progress = self.progress if at else ()
            raise BadSample(self._id_of(item), error) from None


class FittingPacker(Packer):
    """Begins each row with the sample that has waited longest, and adds the largest that fit."""

    def next_batch(self, draw: Draw) -> Batch | None:
        length = self._pack.length
        self._hold_elements((self._rows + _SPARE_ROWS) * length, _SPARE_SAMPLES, draw)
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


def packer_for(collator: PackCollate, rows: int, drop_last: bool, id_of: IdOf) -> Packer:
    kind = SplittingPacker if collator.pack.split else FittingPacker
    return kind(collator, rows, drop_last, id_of)
