"""Notices workers that repeat each other. Each takes fingerprints of its first few batches, and
the main process compares them."""

from __future__ import annotations

import contextlib
import pickle
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from ..inspection import Generator, held_by, is_generator
from ..resume.accessors import generator_accessor
from ..tensor.arrays import ADDRESS_SPACE
from ..tensor.containers import leaves
from ..tensor.pickling import detached_data

_STREAM = "stream"
_COMPARED_SAMPLES = 32
_WATCHED_BATCHES = 4

Fingerprints = dict[str, int]


class Watch:
    """Takes a worker's fingerprints, until it is done."""

    is_done = False

    def after(self, samples: Sequence[object], has_ended: bool) -> Fingerprints | None:
        raise NotImplementedError


class StreamWatch(Watch):
    """Compares the first samples of a stream."""

    def __init__(self) -> None:
        self._seen: list[int | None] = []

    def after(self, samples: Sequence[object], has_ended: bool) -> Fingerprints | None:
        self._seen += map(fingerprint_of, samples[: _COMPARED_SAMPLES - len(self._seen)])
        if None in self._seen:
            self.is_done = True
            return None
        self.is_done = has_ended or len(self._seen) == _COMPARED_SAMPLES
        # Shards of a constant stream look alike, however well they are cut.
        is_telling = self.is_done and len(set(self._seen)) > 1
        return {_STREAM: hash(tuple(self._seen))} if is_telling else None


def fingerprint_of(value: object) -> int | None:
    """None if it cannot be read, and so cannot be judged."""
    try:
        return _fingerprint(value)
    except Exception:
        return None


def _fingerprint(sample: object) -> int:
    total = 0
    for _, leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor):
            data = detached_data(leaf).cpu().contiguous()
            total = zlib.crc32(
                ADDRESS_SPACE[data.data_ptr() : data.data_ptr() + data.nbytes], total
            )
        else:
            total = zlib.crc32(pickle.dumps(leaf), total)
    return total


class GeneratorWatch(Watch):
    """For a map-style dataset. A stream may share a generator on purpose, to shuffle and shard."""

    def __init__(self, dataset: object) -> None:
        held = held_by(dataset)
        self._watched = {
            path: (value, _state_of(value), _sequence_of(value))
            for path, value in held
            if is_generator(value)
        }
        self._batches = 0
        self.is_done = not self._watched

    def after(self, samples: object, has_ended: bool) -> Fingerprints | None:
        found = {}
        for path, (generator, state, sequence) in list(self._watched.items()):
            if (now := _state_of(generator)) != state:
                del self._watched[path]
                # One that the dataset has seeded again is told apart by where it stands now.
                is_same = sequence is not None and sequence == _sequence_of(generator)
                found[f"dataset{path}"] = zlib.crc32((state if is_same else now).encode())
        self._batches += 1
        self.is_done = not self._watched or self._batches == _WATCHED_BATCHES
        return found or None


def _state_of(generator: Generator) -> str:
    try:
        return str(generator_accessor(generator).get())
    except Exception:  # A subclass may have no state to give.
        return ""


def _sequence_of(generator: object) -> int | None:
    """What stays the same as it is drawn from, and changes as it is seeded, if anything does."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, np.random.Generator):
        with contextlib.suppress(Exception):  # Only the PCG kinds have an increment.
            return int(generator.bit_generator.state["state"]["inc"])
    return None


class Comparison:
    """Finds equal fingerprints among the workers of one epoch."""

    def __init__(self) -> None:
        self._workers: dict[tuple[str, int], int] = {}

    def warnings(self, worker: int, fingerprints: Fingerprints) -> dict[str, str]:
        found = {}
        for what, fingerprint in fingerprints.items():
            other = self._workers.setdefault((what, fingerprint), worker)
            if other == worker:
                continue
            pair = f"workers {min(worker, other)} and {max(worker, other)}"
            found[f"repeats {what}"] = (
                f"the stream gives {pair} the same data, so the epoch holds duplicates of each "
                "sample. Split it by torch.utils.data.get_worker_info() in __iter__."
                if what == _STREAM
                else f"the generator {what} gives the same random numbers in {pair}, since each "
                "has a copy of it. Seed it in worker_init_fn, or use the global generator."
            )
        return found
