"""Packs the samples of a user's `IterableDataset`."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Iterator

from ..data.feed import Item
from ..errors import add_note
from ..resume.position import SourcePosition
from ..resume.replay import Chunk
from .batchers import MOST_SKIPPED_AT_ONCE, BadSample, Batcher
from .packers import packer_for
from .reader import Read, is_none
from .records import Skipped
from .status import PLACE
from .stream import StreamReader


class PackedStreamReader(StreamReader):
    """Resumes by replay alone: the stream's own state is past the samples that wait for a row."""

    _packer: Batcher
    _REPLAY_ADVICE = "With pack=, only Shards and map-style datasets resume without that."

    def snapshot(self) -> SourcePosition:
        assert self._cursor is not None
        return self._cursor.position

    def dataset_indices(self, read: Read) -> list[object]:
        return list(read.indices)

    def _cut(self, iterator: Iterator[object], number: int) -> Chunk:
        recipe, skipped = self._recipe, list[Skipped]()
        assert recipe.packing is not None
        if number == 0:
            rows, id_of = recipe.batch_size or 1, operator.itemgetter(2)
            self._packer = packer_for(recipe.packing, rows, recipe.drop_last, id_of)
            self._count, self._has_ended = 0, False
        while len(skipped) < MOST_SKIPPED_AT_ONCE:
            try:
                batch = self._packer.next_batch(functools.partial(self._draw, iterator))
            except BadSample as bad:
                if not (recipe.may_skip and bad.may_skip):
                    return [Read((), (), skipped=skipped or None, error=bad.error)], False
                skipped.append(Skipped(bad.index, bad.error))
                continue
            if batch is None:
                return [Read((), (), skipped=skipped)] if skipped else [], True
            indices = [item[2] for item in batch.items]
            return [Read(batch.samples, indices, skipped=skipped or None)], False
        return [Read((), (), skipped=skipped)], False

    def _draw(self, iterator: Iterator[object]) -> Item | None:
        if self._has_ended:
            return None
        place = self._host.status[PLACE] = self._count
        self._count += 1
        try:
            sample = next(iterator)
        except StopIteration:
            self._has_ended = True
            return None
        except Exception as error:
            add_note(error, f"The stream raised this for its sample {place}.")
            # A generator that has raised is over, and skipping would hide the rest of it.
            raise BadSample(place, error, may_skip=not inspect.isgenerator(iterator)) from None
        if sample is None:
            raise BadSample(place, is_none(place))
        return sample, 0, place, place
