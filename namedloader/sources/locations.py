"""Follows a value of `index=` back to where its sample came from."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

from torch.utils import data

from ..state.lane_position import WHOLE
from .cached import Cached
from .corpus import SOURCE_SHIFT, Corpus
from .corpus_dataset import corpus_of
from .records import Records
from .shard_files import Files


class Location(NamedTuple):
    """What ``loader.locate()`` returns."""

    #: The name of the source in a ``Mix``, or None without one.
    source: str | None
    #: The file, or None if the dataset is neither ``Records`` nor ``Shards``.
    file: str | None
    #: The record's number in that file, from 0. With no file, its index in the innermost dataset.
    record: int


def location_of(dataset: Any, index: int) -> Location:
    """A subclass that reads in its own way may use other indices, so the search stops at it."""
    if (corpus := corpus_of(dataset)) is not None:
        return _in_corpus(corpus, index)
    if isinstance(dataset, data.IterableDataset):
        raise ValueError(
            "locate() cannot follow an index into your own stream, where it only counts the "
            "samples that a worker has read. Read the files with Records or Shards."
        )
    if hasattr(dataset, "__len__") and index >= len(dataset):
        raise IndexError(f"index {index} is out of range for {len(dataset):,} samples.")
    reading = getattr(type(dataset), "__getitem__", None)
    if reading is Records.__getitem__ and isinstance(dataset, Records):
        return Location(None, *dataset._locate(index))
    if reading is Cached.__getitem__ and isinstance(dataset, Cached):
        return location_of(dataset.dataset, index)
    if reading is data.Subset.__getitem__:
        inner = int(dataset.indices[index])
        return location_of(dataset.dataset, inner + len(dataset.dataset) if inner < 0 else inner)
    if reading is data.ConcatDataset.__getitem__:
        starts = [0, *dataset.cumulative_sizes]
        at = bisect.bisect_right(starts, index) - 1
        return location_of(dataset.datasets[at], index - starts[at])
    return Location(None, None, index)


def _in_corpus(corpus: Corpus, index: int) -> Location:
    number, key = divmod(index, 1 << SOURCE_SHIFT)
    source = corpus.sources[number] if number < len(corpus.sources) else None
    if source is None or (isinstance(source, Files) and key // WHOLE >= len(source.paths)):
        raise IndexError(f"no sample of this loader has the index {index}.")
    name = corpus.names[number] or None
    if isinstance(source, Files):
        return Location(name, source.names[key // WHOLE], key % WHOLE)
    return location_of(source, key)._replace(source=name)
