"""A loader's position as plain data, and back.

This is stored data, and all its keys are here. A change needs a new STATE_VERSION, and the old ones
must still load.

`torch.distributed.checkpoint` takes a state apart, and keeps one rank's value for a key that
several ranks have. Its staging also needs every state of a loader to have one shape. So a position
is one tuple of three plain values, under a key that says whose the position is.
"""

from __future__ import annotations

import base64
import contextlib
import io
import json
import pickle
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._torch_private import keys_being_loaded
from ..ranks import Ranks
from . import version_1, version_2
from .digests import Digest
from .fingerprint import Fingerprint
from .joined_lanes import merged
from .lane_position import (
    BlockState,
    FilePlace,
    Held,
    LanePlan,
    LanePosition,
    Lanes,
    Range,
    Share,
    SourcePlace,
    SourcePlan,
    Stage,
)
from .own_state import HeldSamples, OwnState
from .position import (
    DrawnOrder,
    EpochSeeds,
    EpochStartState,
    Position,
    Resumption,
    SourcePosition,
    Split,
    Task,
)

STATE_VERSION = 3

State = dict[str, Any]

ALL_RANKS = "all ranks"
_KEY = re.compile(rf"rank \d+|{ALL_RANKS}")
# What reading a damaged state may raise.
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def key_of_rank(rank: int) -> str:
    return f"rank {rank}"


def state_of(resumption: Resumption, fingerprint: Fingerprint, ranks: Ranks) -> State:
    position, objects = resumption.position, list[object]()
    seeds = position.seeds
    stored = {
        "loader": fingerprint.always | fingerprint.within_epoch,
        "ranks": ranks.world_size,
        "epoch": seeds.epoch,
        "last_epoch": resumption.last_epoch,
        "epoch_was_set": seeds.was_set,
        "base_seed": seeds.base_seed,
        "pipe_seed": seeds.pipe_seed,
        "has_begun": position.phase == "during",
        "order": _stored_source(position.order, objects),
        "ahead": position.ahead,
        "readers": [_stored_source(reader, objects) for reader in position.readers],
        "batches": position.batches,
        "skipped": position.skipped,
        "bad_indices": sorted(position.bad_indices),
        "has_traded": position.has_traded,
        "batch_sizes": position.batch_sizes,
        "readings": position.readings or {},
        "lanes": position.lanes and _stored_lanes(position.lanes, objects),
    }
    positions = dict.fromkeys(
        _keys_to_load(fingerprint) or [fingerprint.key], _sealed(stored, objects)
    )
    return {
        "version": STATE_VERSION,
        "epoch": seeds.epoch,
        "batches": position.batches,
        "positions": positions,
    }


def _keys_to_load(fingerprint: Fingerprint) -> list[str]:
    """A distributed checkpoint loads into the keys that `state_dict()` gives it. While one is being
    loaded, those are the keys that it has, since any number of ranks may have saved it."""
    by_loader = defaultdict[str, set[str]](set)
    for name in keys_being_loaded():
        loader, _, key = name.rpartition(".positions.")
        if loader and _KEY.fullmatch(key):
            by_loader[loader].add(key)
    # One object may hold several loaders, and nothing tells which of them this one is.
    is_shared = fingerprint.key == ALL_RANKS
    alike = [keys for keys in by_loader.values() if (ALL_RANKS in keys) == is_shared]
    keys = sorted(set.intersection(*alike or by_loader.values())) if by_loader else []
    return keys if fingerprint.needs_all_ranks else [] if fingerprint.key in keys else keys[:1]


def _kept(value: object, objects: list[object]) -> int:
    """Put a user's object beside the text, and return the number by which the text refers to it."""
    objects.append(value)
    return len(objects) - 1


def _stored_own(state: OwnState, objects: list[object]) -> list[object]:
    return [_kept(pickle.loads(state.pickled), objects), state.taken, state.held]


def _own(stored: list[Any], objects: tuple[object, ...]) -> OwnState:
    at, taken, held = stored
    states = objects[at]
    if not (isinstance(states, dict) and states and states.keys() <= {"source", "iterator"}):
        raise TypeError("a sampler's or dataset's own state is not where it was put")
    return OwnState(pickle.dumps(states), taken, held and HeldSamples(*held))


def _stored_source(position: SourcePosition, objects: list[object]) -> State:
    earlier, unsaved = position.earlier, position.unsaved_tasks()
    return {
        "taken": position.taken,
        "digest": position.digest,
        "state": position.state and _stored_own(position.state, objects),
        "has_ended": position.has_ended,
        "start": position.start,
        "carried": position.carried,
        "at_end": position.at_end,
        "opening_state": position.opening_state and _stored_own(position.opening_state, objects),
        "earlier": None if earlier is None else _stored_source(earlier, objects),
        "epochs_since_state": position.epochs_since_state,
        "split": position.split,
        "drawn": position.drawn,
        "unsaved": [[task.number, _kept(task.indices, objects), task.seed] for task in unsaved],
    }


def _source(stored: State, objects: tuple[object, ...]) -> SourcePosition:
    digest, start, earlier = stored["digest"], stored["start"], stored["earlier"]
    drawn = stored["drawn"]
    return SourcePosition(
        taken=stored["taken"],
        digest=None if digest is None else Digest(*digest),
        state=stored["state"] and _own(stored["state"], objects),
        has_ended=stored["has_ended"],
        start=None if start is None else EpochStartState(*start),
        carried=stored["carried"],
        at_end=stored["at_end"],
        opening_state=stored["opening_state"] and _own(stored["opening_state"], objects),
        earlier=None if earlier is None else _source(earlier, objects),
        epochs_since_state=stored["epochs_since_state"],
        split=stored["split"] and Split(*stored["split"]),
        drawn=drawn and DrawnOrder(drawn[0], drawn[1], tuple(map(tuple, drawn[2]))),
        unsaved=[Task(number, objects[at], seed) for number, at, seed in stored["unsaved"]],
    )


def _stored_lanes(lanes: Lanes, objects: list[object]) -> list[object]:
    def lane(number: int, position: LanePosition) -> list[object]:
        states = [[*each[:-1], _stored_own(each.state, objects)] for each in position.block_states]
        return [number, *position[:-2], states, position.version_2]

    positions = [lane(*each) for each in lanes.positions.items()]
    return [lanes.plan, lanes.stages, positions, lanes.broken, lanes.options]


def _lanes(stored: list[Any], objects: tuple[object, ...]) -> Lanes:
    def part(values: list[Any]) -> Range:
        found = Range(*values)
        files = tuple(FilePlace(*each) for each in found.files)
        return found._replace(share=Share(*found.share), files=files)

    def lane(values: list[Any]) -> LanePosition:
        turns, has_ended, sources, held, progress, states, version_2 = values
        return LanePosition(
            turns,
            has_ended,
            sources
            and {n: SourcePlace(tuple(map(part, s[0])), *s[1:]) for n, s in sources.items()},
            tuple(Held(*each) for each in held),
            tuple(progress),
            tuple(BlockState(name, n, row, _own(own, objects)) for name, n, row, own in states),
            version_2,
        )

    values, stages, positions, broken, options = stored
    plan = LanePlan(*values)
    return Lanes(
        plan._replace(sources={name: SourcePlan(*each) for name, each in plan.sources.items()}),
        tuple(Stage(n, w, first, tuple(steps), tuple(deal)) for n, w, first, steps, deal in stages),
        {number: lane(values) for number, *values in positions},
        tuple(map(tuple, broken)),
        options,
    )


def _entries(state: Mapping[str, Any]) -> State:
    """Return the positions that a state holds, in the present version, by their keys."""
    entries = {
        key: entry for key, entry in state["positions"].items() if _KEY.fullmatch(key) and entry
    }
    if state["version"] == 2:
        return {key: _sealed(*version_2.upgraded(entry)) for key, entry in entries.items()}
    return entries


def _sealed(stored: State, objects: Sequence[object]) -> tuple[str, int, object]:
    text = json.dumps(stored)
    packed = _packed(objects) if objects else ""
    return text, _checksum(text, packed), packed


def _checksum(text: str, packed: object) -> int:
    return zlib.crc32((text + packed if isinstance(packed, str) else text).encode())


def _packed(objects: Sequence[object]) -> object:
    """Return the user's objects as one value, which the checkpoint library does not take apart.

    The value is text if the objects load weights-only. Any others stay as they are, so that loading
    a state never runs code that the user's own `torch.load` would have refused.
    """
    file = io.BytesIO()
    try:
        torch.save(list(objects), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:
        return deque(objects)
    return base64.b64encode(file.getvalue()).decode()


def _opened(entry: Sequence[Any]) -> tuple[State, tuple[object, ...]]:
    text, checksum, objects = entry
    if _checksum(text, objects) != checksum:
        raise ValueError("its checksum is wrong")
    if objects and isinstance(objects, str):
        objects = torch.load(io.BytesIO(base64.b64decode(objects)), weights_only=True)
    return json.loads(text), tuple(objects)


def _read(state: Mapping[str, Any], own_key: str) -> tuple[Resumption, State]:
    """The position for this rank, and the fingerprint of the loader that saved it."""
    entries = _entries(state)
    key = own_key if own_key in entries else min(entries)
    resumption, stored = _entry(entries[key])
    # With several ranks, the outer numbers of a distributed checkpoint may be another rank's.
    outer = [version_1.count(state, name) for name in ("epoch", "batches")]
    inner = [stored["epoch"], stored["batches"]]
    if outer != inner and (stored["ranks"] == 1 or stored["last_epoch"] < 0):
        raise ValueError(f"its epoch and batches are {outer}, but {inner} for {key}")
    return resumption._replace(is_own_rank=key == own_key), stored["loader"]


def _entry(entry: tuple[Any, ...]) -> tuple[Resumption, State]:
    stored, objects = _opened(entry)
    position = Position(
        seeds=EpochSeeds(
            stored["epoch"], stored["base_seed"], stored["pipe_seed"], stored["epoch_was_set"]
        ),
        phase="during" if stored["has_begun"] else "before",
        order=_source(stored["order"], objects),
        ahead=tuple(stored["ahead"]),
        readers=tuple(_source(reader, objects) for reader in stored["readers"]),
        batches=stored["batches"],
        skipped=stored["skipped"],
        batch_sizes=tuple((first, size) for first, size in stored["batch_sizes"]),
        readings=stored["readings"],
        bad_indices=frozenset(stored["bad_indices"]),
        has_traded=stored["has_traded"],
        lanes=stored["lanes"] and _lanes(stored["lanes"], objects),
    )
    return Resumption(position, stored["last_epoch"]), stored


def joined(states: Sequence[Mapping[str, Any]], rank: int) -> Mapping[str, Any]:
    """One state with the positions of all these, which are in the order of their ranks."""
    if not states or not all(isinstance(state, Mapping) for state in states):
        raise ValueError("load_state_dict() takes a state, or a list with that of each rank.")
    own = states[rank if rank < len(states) else 0]
    if not all(
        s.get("version") in range(2, STATE_VERSION + 1) and "positions" in s for s in states
    ):
        return own
    positions: State = {}
    for state in [*states, own]:
        # Version 2 stored a fresh corpus's position under the key of every rank.
        entries = _entries(state)
        positions = positions | entries if len(entries) == 1 else entries | positions
    return {**own, "version": STATE_VERSION, "positions": positions}


def holds_lanes(state: Mapping[str, Any]) -> bool:
    """Whether the state is from within an epoch that is read in lanes."""
    with contextlib.suppress(*_DAMAGE):  # `resumption_of` reports it.
        return any(json.loads(text)["lanes"] for text, *_ in _entries(state).values())
    return False


def resumption_of(state: Mapping[str, Any], fingerprint: Fingerprint, ranks: Ranks) -> Resumption:
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or not 1 <= version <= STATE_VERSION:
        found = "no version" if version is None else f"version {version!r}"
        raise ValueError(
            f"this loader state has {found}, but this release reads versions 1 to {STATE_VERSION}. "
            "Pass what NamedDataLoader.state_dict() returned; for a later version, upgrade "
            "namedloader."
        )
    try:
        resumption, theirs = (
            version_1.read(state, ranks.rank) if version == 1 else _read(state, fingerprint.key)
        )
        entries = _entries(state) if fingerprint.needs_all_ranks and version > 1 else {}
        others = {int(key[5:]): _entry(e) for key, e in entries.items() if key != ALL_RANKS}
    except _DAMAGE as error:
        raise ValueError(
            f"this loader state is incomplete or damaged ({error!r}). Pass all that state_dict() "
            "returned, unchanged."
        ) from error
    _require_fit(resumption.position, fingerprint, theirs)
    for other, stored in others.values():
        _require_fit(other.position, fingerprint, stored["loader"])
    return merged(
        resumption, {rank: other for rank, (other, _) in others.items()} or {0: resumption}
    )


def _require_fit(position: Position, fingerprint: Fingerprint, theirs: State) -> None:
    # A stream that was left in mid-epoch may go on from there in the next.
    goes_on = any(
        r.earlier and r.earlier.state and not r.earlier.has_ended for r in position.readers
    )
    fingerprint.require_fit(theirs, position.phase == "during" or goes_on)
