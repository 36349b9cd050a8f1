"""Notices a generator that a dataset draws from, and that no seed of ours reaches."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Sequence
from time import perf_counter_ns

import numpy as np
import torch

from ..batching.reader import Batching
from ..foreign.search import reachable
from ..foreign.transforms import generators_of, transforms_among
from ..foreign.wrappers import with_members
from ..rng.accessors import Generator, generator_accessor, is_generator
from ..sources.kinds import Source
from .duplicates import DRAWN, TRANSFORM, Fingerprints, Watch

_ALIKE_MEMBERS = 8  # Of a wrapper's members of one type, so many stand for the rest.
_WATCH_PERIOD = 16  # So many batches are watched at first, and then one in so many.
_LEAST_NS_PER_WORD = 2  # No generator is faster.
_MOST_WORDS = 1 << 26


def own_generators(source: Source, batching: Batching) -> dict[str, Generator]:
    """Return the generators by path, without those of the transforms that the loader seeds."""
    roots = [*with_members("dataset", source.dataset, _ALIKE_MEMBERS), *batching.functions]
    found = list(reachable(roots, through_code=True))
    theirs = {
        id(generator): (TRANSFORM + path + step, generator)
        for path, transform in reversed(transforms_among(found))
        for step, generator in generators_of(transform)
    }
    found = [each for each in found if id(each[1]) not in theirs]
    if not batching.is_seeded or source.concurrent_reads:
        found += reversed(theirs.values())
    return {path: value for path, value in found if is_generator(value)}


class GeneratorWatch(Watch):
    """Watches a map-style dataset or a corpus. A user's stream may share a generator on purpose."""

    def __init__(self, source: Source, batching: Batching) -> None:
        super().__init__(source, batching)
        self._batches = 0
        self._watched: dict[str, Generator] = {}
        self._reported: set[str] = set()
        self._marks: dict[str, tuple[str, object]] = {}

    def before(self) -> None:
        # The loop may draw from the same generator, so only what a read does to it counts.
        self._batches += 1
        if self._batches <= 2:  # A dataset may make its generator as it is first read.
            found = own_generators(self._source, self._batching).items()
            self._watched = {path: each for path, each in found if path not in self._reported}
        is_due = self._batches <= _WATCH_PERIOD or self._batches % _WATCH_PERIOD == 0
        watched = self._watched.items() if is_due else ()
        self._marks = {path: (_state_of(each), _origin_of(each)) for path, each in watched}
        self._began = perf_counter_ns()

    def after(self, samples: Sequence[object], has_ended: bool) -> Fingerprints | None:
        found, most_words = {}, (perf_counter_ns() - self._began) // _LEAST_NS_PER_WORD
        for path, (state, origin) in self._marks.items():
            generator = self._watched[path]
            if (now := _state_of(generator)) != state:
                # One that the dataset has seeded again is told apart by where it stands now.
                if _has_gone_on(generator, origin, min(most_words, _MOST_WORDS)):
                    found[DRAWN + path] = zlib.crc32(state.encode())
                else:
                    found[path] = zlib.crc32(now.encode())
                self._reported.add(path)
                del self._watched[path]
        self.is_done = self._batches >= 2 and not self._watched
        return found or None


def _state_of(generator: Generator) -> str:
    try:
        return str(generator_accessor(generator).get())
    except Exception:  # A subclass may have no state to give.
        return ""


def _origin_of(generator: Generator) -> object:
    """What stays the same as it is drawn from and changes as it is seeded, or else its state."""
    with contextlib.suppress(Exception):
        if isinstance(generator, torch.Generator):
            return generator.initial_seed()
        if isinstance(generator, random.Random):
            *key, position = generator.getstate()[1]
            return {"key": np.array(key, np.uint32), "pos": position}
        if isinstance(generator, np.random.RandomState):
            state = generator.get_state(legacy=False)
        else:
            state = dict(generator.bit_generator.state)
        # Of the other kinds, only PCG can be told to have been seeded, by its increment.
        return state["state"] if state["bit_generator"] == "MT19937" else state["state"].get("inc")
    return None


def _has_gone_on(generator: Generator, origin: object, most_words: int) -> bool:
    """Whether it has only been drawn from. A dataset that seeds it for each sample is right."""
    now = _origin_of(generator)
    if not (isinstance(origin, dict) and isinstance(now, dict)):
        return now == origin
    # A Mersenne Twister keeps no trace of its seed, so look for its next words in the old sequence.
    old, new = np.random.MT19937(0), np.random.MT19937(0)
    old.state = {"bit_generator": "MT19937", "state": origin}  # type: ignore[typeddict-item]
    new.state = {"bit_generator": "MT19937", "state": now}  # type: ignore[typeddict-item]
    wanted, tail = new.random_raw(4).tobytes(), b""
    for _ in range(1 + most_words // 4096):
        words = tail + old.random_raw(4096).tobytes()
        if wanted in words:
            return True
        tail = words[-len(wanted) :]
    return False
