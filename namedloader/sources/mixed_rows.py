"""Reads a batch of an indexed Mix, by asking each source for its own part of the batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .corpus import SOURCE_SHIFT, Corpus
from .host import Host
from .mix_order import MixOrder
from .rows import RowReader
from .samples import LazyIndices, Read

_KEY_MASK = (1 << SOURCE_SHIFT) - 1
_BLOCK_POSITIONS = 4096


class _Part(NamedTuple):
    places: list[int]  # In the batch.
    keys: list[int]  # In the source.


def _parts(indices: Sequence[int]) -> dict[int, _Part]:
    parts: dict[int, _Part] = {}
    for place, index in enumerate(indices):
        source = index >> SOURCE_SHIFT
        places, keys = parts.get(source) or parts.setdefault(source, _Part([], []))
        places.append(place)
        keys.append(index & _KEY_MASK)
    return parts


def named_index(corpus: Corpus, index: int) -> object:
    """Return the same number, as one that prints with the name of its source."""
    return corpus.index_of(index >> SOURCE_SHIFT, index & _KEY_MASK)


class MixedRows:
    """Has a row reader for each source, so a source is read as it would be without the Mix.

    :param opened: makes a row reader that goes on after a bad row.
    :param goes_on: as for `RowReader`.
    """

    def __init__(
        self, corpus: Corpus, opened: Callable[[object], RowReader], goes_on: bool
    ) -> None:
        self._corpus, self._goes_on = corpus, goes_on
        self._readers = [opened(source) for source in corpus.sources]

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def expect(self, ticket: Hashable, indices: Sequence[int], one_by_one: bool = False) -> None:
        for source, part in _parts(indices).items():
            self._readers[source].expect(ticket, part.keys)

    def read(self, ticket: Hashable, indices: Sequence[int], one_by_one: bool = False) -> Read:
        corpus, parts, failures = self._corpus, _parts(indices), dict[int, Exception]()
        samples: list[object] = [None] * len(indices)
        for source, (_, keys) in parts.items():
            self._readers[source].expect(ticket, keys)
        for source, (places, keys) in parts.items():
            named = LazyIndices(functools.partial(corpus.index_of, source), keys)
            read = self._readers[source].read_each(ticket, keys, named, places)
            if read.error is not None:
                return Read((), indices, error=read.error)
            failures |= {places[at]: error for at, error in (read.failures or {}).items()}
            is_labelled = bool(corpus.labels[source])
            for place, sample in zip(places, read.samples, strict=True):
                samples[place] = corpus.labelled(sample, source) if is_labelled else sample
        named_indices = LazyIndices(functools.partial(named_index, corpus), indices)
        if failures and not self._goes_on:
            return Read((), named_indices, error=failures[min(failures)])
        return Read(samples, named_indices, failures=failures)


def samples_in_order(corpus: Corpus, worker: int, workers: int) -> Iterator[object]:
    """Yield one worker's share of an unshuffled epoch, for a loader that is not ours."""
    order, host = MixOrder(corpus, None), Host()
    rows = MixedRows(corpus, lambda source: RowReader(source, host, True), goes_on=False)
    own = range(worker, order.length, workers)
    for first in range(0, len(own), _BLOCK_POSITIONS):
        for index in order.at(np.array(own[first:][:_BLOCK_POSITIONS], np.uint64)).tolist():
            if (read := rows.read(0, [index])).error is not None:
                raise read.error
            yield read.samples[0]
