"""A loader's sampler, seen through a cursor."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from ..resume.accessors import GLOBALS, Dials, StandIn, derived, generator_dial, seeded
from ..resume.cursor import Bookmark, Cursor, Cut
from ..resume.position import Run
from ..settings import Settings

# These draw from no global generator but torch's, and from that only for their first index.
_KNOWN = {
    list,
    range,
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
}


def layers_of(sampler: object) -> list[Any]:
    """The sampler, the one that it wraps, and so on."""
    layers = [sampler]
    while True:
        held = getattr(layers[-1], "__dict__", {})
        inner = [held.get(key) for key in ("_batch_sampler", "batch_sampler", "sampler")]
        inner = [each for each in inner if each is not None]
        if not inner or any(inner[0] is layer for layer in layers):
            return layers
        layers.append(inner[0])


def _is_known(sampler: object) -> bool:
    return _KNOWN.issuperset(map(type, layers_of(sampler)))


def sampler_dials(settings: Settings) -> Dials:
    dials, recipe = Dials(), settings.recipe
    if settings.options.seed is None:
        is_known = settings.uses_processes if recipe.is_stream else _is_known(settings.sampler)
        dials.update({"torch": GLOBALS["torch"]} if is_known else GLOBALS)
    if settings.generator is not None:
        dials["generator"] = generator_dial(settings.generator)
    if not recipe.is_stream:
        dials.add_those_of(settings.sampler, lambda part: part is recipe.dataset)
    return dials


def checksum(indices: object) -> int | None:
    """None for indices whose text may differ between processes."""
    if isinstance(indices, (Tensor, np.ndarray)):
        indices = indices.tolist()
    listed = list(indices) if isinstance(indices, (list, tuple)) else [indices]
    is_plain = {int, str, np.int64}.issuperset(map(type, listed))
    return zlib.crc32(repr(listed).encode()) if is_plain else None


def _one(iterator: Iterator[object]) -> Cut:
    for indices in iterator:
        # A batch sampler may fill the same list again.
        return Cut([indices.copy() if type(indices) is list else indices], False)
    return Cut([], True)


def _several(size: int, drop_last: bool, iterator: Iterator[object]) -> Cut:
    indices = list(itertools.islice(iterator, size))
    is_short = len(indices) < size
    return Cut([indices] if indices and not (is_short and drop_last) else [], is_short)


class Sampling:
    """One epoch's indices. If an interrupt strikes the sampler, it starts that again."""

    def __init__(self, settings: Settings, run: Run, epoch: int, bookmark: Bookmark) -> None:
        sampler = settings.sampler
        self.dials = sampler_dials(settings)
        self._stand_in: StandIn = run.stand_in
        self._is_known = _is_known(sampler)
        seed = settings.options.seed
        self._seed = None if seed is None else derived(seed, epoch, "order")
        self._source: Iterable[Any] = sampler
        self._cut = _one
        # We do a plain BatchSampler's work, and so see the state and the end of what it wraps.
        self._opens_late = type(sampler) is data.BatchSampler or seed is not None
        if type(sampler) is data.BatchSampler:
            self._source = sampler.sampler
            self._cut = functools.partial(_several, sampler.batch_size, sampler.drop_last)
        self.cursor = self._cursor(bookmark)

    def _cursor(self, bookmark: Bookmark) -> Cursor[Any]:
        around = functools.partial(_seeding, self._seed, self._is_known)
        return Cursor(self._source, self._cut, self.dials, bookmark, around=around)

    def open(self) -> None:
        """At the moment at which stock calls `iter()` on its sampler."""
        if not self._opens_late and self.cursor.bookmark.chance is None:
            self.cursor.open()

    def restore(self, bookmark: Bookmark) -> None:
        self.cursor = self._cursor(bookmark)
        self.cursor.restore(is_sampler=True)

    def recover(self, bookmark: Bookmark) -> None:
        if isinstance(self._source, Iterator):  # It cannot start again.
            self.cursor.bookmark = bookmark
        elif bookmark.chance is None:
            self.cursor = self._cursor(bookmark)
        else:
            self.restore(bookmark)

    def draws_late(self) -> bool:
        """Whether it may use a global generator after its first index."""
        return not self._is_known

    def take(self) -> object:
        """Raises StopIteration at the end."""
        taken = self.cursor.bookmark.taken
        if (taken and self._is_known) or (self._seed is None and not self._stand_in):
            return self.cursor.take()
        with _seeding(self._seed, self._is_known, taken), self._stand_in.in_use():
            return self.cursor.take()


def _seeding(seed: int | None, is_known: bool, number: int) -> AbstractContextManager[object]:
    if seed is None or (number and is_known):
        return contextlib.nullcontext()
    return seeded(derived(seed, number))
