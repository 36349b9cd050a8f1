"""Reads a state of version 1, which release 0.2.0 wrote. It has no checksum, so each entry is
checked for its type and range."""

from __future__ import annotations

import json
import pickle
import random
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from ..rng.accessors import Generator, SavedAttributes, generator_accessor
from .digests import Digest
from .own_state import OwnState
from .position import EpochSeeds, EpochStartState, Position, Resumption, SourcePosition
from .version_2 import upgraded_fingerprint

T = TypeVar("T")

_DESCRIBED = (
    "kind of dataset",
    "dataset length",
    "batch size",
    "drop_last",
    "budget",
    "number of replicas",
    "seed",
)
# No run comes near this many batches or epochs.
_LARGEST_COUNT = 2**39
# A batch that raised was taken but not counted. This many of them would be no working run.
_MOST_FAILURES = 100_000
_BLANK_GENERATORS: dict[str, Callable[[], Generator]] = {
    "torch": torch.Generator,
    "python": random.Random,
    "numpy": np.random.RandomState,
}


def _typed(stored: Mapping[str, object], key: str, kind: type[T]) -> T:
    value = stored[key]
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise TypeError(f"{key!r} is a {type(value).__name__}, not a {kind.__name__}")
    return value


def count(stored: Mapping[str, object], key: str, limit: int = _LARGEST_COUNT) -> int:
    value = _typed(stored, key, int)
    if not 0 <= value <= limit:
        raise ValueError(f"{key!r} is {value}, not from 0 to {limit}")
    return value


def _optional(stored: Mapping[str, object], key: str, limit: int) -> int | None:
    return None if stored[key] is None else count(stored, key, limit)


def _readings(stored: object) -> SavedAttributes:
    if not isinstance(stored, dict) or not {int, str}.issuperset(map(type, stored.values())):
        raise TypeError("the generators' states are not a dict of strings and integers")
    for name in stored.keys() & _BLANK_GENERATORS:
        if name == "numpy" and json.loads(stored[name])["bit_generator"] != "MT19937":
            continue
        try:
            generator_accessor(_BLANK_GENERATORS[name]()).set(_typed(stored, name, str))
        except RuntimeError as error:
            raise ValueError(f"{name!r} is no generator's state") from error
    return dict(stored)


def _source(stored: Mapping[str, Any], most_taken: int, epoch: int) -> SourcePosition:
    state, chance = stored["state"], stored["chance"]
    taken, epochs_since_state = count(stored, "taken", most_taken), count(stored, "laps", epoch)
    state_taken = count(stored, "state_taken", taken)
    have_ended = _typed(stored, "laps_ended", bool)
    if taken and chance is None:
        raise ValueError("'chance' is missing")
    start = None if chance is None else EpochStartState(*map(_readings, chance))
    position = SourcePosition(
        taken, Digest(None), has_ended=_typed(stored, "has_ended", bool), start=start
    )
    if state is None:
        return position
    pickled = pickle.dumps(_typed(stored, "state", dict))
    if not epochs_since_state:
        return position._replace(state=OwnState(pickled, state_taken))
    # How far that epoch had come is not stored, so its state is taken to be from its first batch.
    earlier = SourcePosition(1, state=OwnState(pickled, 1), has_ended=have_ended)
    return position._replace(earlier=earlier, epochs_since_state=epochs_since_state)


def read(state: Mapping[str, Any], rank: int) -> tuple[Resumption, dict[str, object]]:
    """The position, and the fingerprint of the loader that saved it."""
    epoch, batches, skipped = (count(state, key) for key in ("epoch", "batches", "skipped"))
    most_taken = batches + skipped + _MOST_FAILURES
    order = _source(_typed(state, "sampler", dict), most_taken, epoch)
    readers = tuple(_source(each, most_taken, epoch) for each in _typed(state, "datasets", list))
    if state["loader"]["kind of dataset"] == "map-style":  # Its state is good in any epoch.
        states = [(reader.earlier or reader).state for reader in readers]
        readers = tuple(SourcePosition(state=own and own._replace(taken=0)) for own in states)
    ahead = tuple(count({"ahead": n}, "ahead", most_taken) for n in _typed(state, "ahead", list))
    if batches > order.taken + len(ahead) + sum(reader.taken for reader in readers):
        raise ValueError(f"'batches' is {batches}, which is more than were taken")
    has_begun, turn = _typed(state, "has_begun", bool), count(state, "turn")
    if order.earlier is not None and not order.earlier.has_ended:  # A sampler was one batch ahead.
        order = order._replace(earlier=order.earlier._replace(taken=2))
    if (
        order.start is None and has_begun
    ):  # A stream's turn was kept apart from the sampler's place.
        order = order._replace(taken=turn)
    base_seed, pipe_seed = (_optional(state, key, 2**64) for key in ("base_seed", "pipe_seed"))
    seeds = EpochSeeds(epoch, base_seed, pipe_seed)
    position = Position(
        seeds, "during" if has_begun else "before", order, ahead, readers, batches, skipped
    )
    position = position._replace(readings=_readings(state["dials"]))
    theirs = {key: state["loader"][key] for key in _DESCRIBED}
    theirs["order"] = "a sampler's"
    theirs["number of workers, each of which reads its own stream,"] = len(readers)
    is_own_rank = count(state, "rank") == rank
    resumption = Resumption(position, epoch, is_own_rank, _optional(state, "checksum", 2**32))
    return resumption, upgraded_fingerprint(theirs)


def checksum(indices: object) -> int | None:
    """What version 1 stored of the last batch. None for indices whose text may differ."""
    if isinstance(indices, (torch.Tensor, np.ndarray)):
        indices = indices.tolist()
    listed = list(indices) if isinstance(indices, (list, tuple)) else [indices]
    is_plain = {int, str, np.int64}.issuperset(map(type, listed))
    return zlib.crc32(repr(listed).encode()) if is_plain else None
