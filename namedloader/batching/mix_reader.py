"""Reads the batches of a Mix whose sources can all be indexed."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..sources.corpus import SOURCE_SHIFT
from ..sources.kinds import MixSource
from ..sources.mixed_rows import MixedRows
from ..sources.rows import BatchReader, RowReader
from ..sources.samples import Counts, LazyIndices, Read
from .indexed_reader import IndexedReader, spread


class MixReader(IndexedReader):
    _source: MixSource

    def _opened(self, reader_of: Callable[..., RowReader]) -> BatchReader:
        opened = functools.partial(reader_of, goes_on=True)
        return MixedRows(self._source.corpus, opened, self._batching.max_skipped > 0)

    def _spread_indices(self) -> list[int]:
        corpus = self._source.corpus
        weighted = (each for each in enumerate(corpus.lengths) if corpus.weights[each[0]])
        return [
            source << SOURCE_SHIFT | key for source, length in weighted for key in spread(length)
        ]

    def source_counts(self, read: Read) -> Counts:
        indices: Any = read.indices.keys if isinstance(read.indices, LazyIndices) else read.indices
        counts = Counter([index >> SOURCE_SHIFT for index in indices])
        return {name: (counts[source], 0) for source, name in enumerate(self._source.corpus.names)}
