"""Notices workers that repeat each other or themselves. Each takes fingerprints of its first few
batches, and the main process compares them."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence

import torch

from ..batching.reader import Batching
from ..sources.kinds import Source
from ..tensor.arrays import ADDRESS_SPACE
from ..tensor.containers import leaves
from ..tensor.pickling import detached_data

_STREAM = "stream"
_COMPARED_SAMPLES = 32
# What stands before the path of a generator.
DRAWN = "drawn "  # It has gone on from the state of its fingerprint, and has not been seeded again.
TRANSFORM = "transform "  # seed= would seed it.

Fingerprints = dict[str, int]


class Watch:
    """Takes a worker's fingerprints, until it is done."""

    is_done = False

    def __init__(self, source: Source, batching: Batching) -> None:
        self._source, self._batching = source, batching

    def before(self) -> None:
        """A batch is about to be made."""

    def after(self, samples: Sequence[object], has_ended: bool) -> Fingerprints | None:
        raise NotImplementedError


class StreamWatch(Watch):
    """Compares the first samples of a stream."""

    def __init__(self, source: Source, batching: Batching) -> None:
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


class Comparison:
    """Judges the fingerprints of one epoch.

    :param is_seeded: whether batches should follow from the seed alone.
    :param is_copied_anew: whether each epoch's worker begins with the same copy of the dataset.
    """

    def __init__(self, is_seeded: bool, is_copied_anew: bool) -> None:
        self._is_seeded, self._is_copied_anew = is_seeded, is_copied_anew
        self._workers: dict[tuple[str, int], int] = {}

    def warnings(self, worker: int, fingerprints: Fingerprints) -> dict[str, str]:
        found = {}
        for what, fingerprint in fingerprints.items():
            other = self._workers.setdefault((what, fingerprint), worker)
            pair = f"workers {min(worker, other)} and {max(worker, other)}"
            if what == _STREAM and other != worker:
                found["repeats stream"] = (
                    f"the stream gives {pair} the same data, so the epoch holds duplicates of each "
                    "sample. Split it by torch.utils.data.get_worker_info() in __iter__."
                )
            elif what.startswith(DRAWN) and self._is_seeded:
                found["generator"] = _about_generator(
                    what,
                    "does not follow seed=, so its numbers depend on the workers, may repeat, and "
                    "differ after a resume",
                )
            elif what.startswith(DRAWN) and self._is_copied_anew:
                found["generator"] = _about_generator(
                    what,
                    "gives the same random numbers in every epoch, since the worker gets a new "
                    "copy of it",
                )
            elif other != worker:
                found["generator"] = _about_generator(
                    what, f"gives the same random numbers in {pair}, since each has a copy of it"
                )
        return found


def _about_generator(what: str, fault: str) -> str:
    path = what.removeprefix(DRAWN)
    advice = (
        "With seed=, and without concurrent_reads=, the loader seeds that transform for each batch."
        if path.startswith(TRANSFORM)
        else "Draw from torch's, NumPy's or Python's global generator instead, or make one from "
        "that for each sample, as in np.random.default_rng(np.random.randint(2**31))."
    )
    return f"the generator {path.removeprefix(TRANSFORM)} {fault}. {advice}"
