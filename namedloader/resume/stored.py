"""A loader's position as plain data, and back.

This is stored data. A change needs a new STATE_VERSION, and the old ones must still load.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sized
from typing import Any

from torch.utils.data import DistributedSampler

from ..integrations import lightning
from ..order.sampler import checksum, layers_of, sampler_dials
from ..settings import Settings
from .accessors import Readings, Role
from .cursor import Bookmark, Chance
from .position import Opening, Position, Resumption, Run

STATE_VERSION = 1

State = dict[str, Any]


def state_of(run: Run, settings: Settings) -> State:
    if run.resumption is not None:
        position, _, last = run.resumption
    else:
        position = _present_position(run, settings)
        last = checksum(position.last_indices)
    return {
        "version": STATE_VERSION,
        "loader": _description(settings),
        "rank": settings.ranks.rank,
        **position.opening._asdict(),
        "has_begun": position.phase == "during",
        "sampler": _stored(position.sampler),
        "checksum": last,
        "ahead": list(position.ahead),
        "datasets": [_stored(mark) for mark in position.datasets],
        "turn": position.turn,
        "batches": position.batches,
        "skipped": position.skipped,
        "dials": dict(position.dials or {}),
    }


def _present_position(run: Run, settings: Settings) -> Position:
    position = Position() if run.progress is None else run.progress.position
    if position.dials is not None:
        return position
    dials = sampler_dials(settings)
    with run.stand_in.in_use():
        readings = dials.read(Role.GLOBAL, Role.GENERATOR, Role.EPOCH)
    trainer = lightning.saving_trainer()
    if trainer is not None and run.progress is not None:
        # Lightning counts batches itself. It never asks past the last one, and after a resume it
        # calls iter() before set_epoch(). Where there is no length, it is one batch ahead.
        if trainer.is_last_batch:
            position = position._replace(phase="after")
            readings |= {name: int(epoch) + 1 for name, epoch in dials.read(Role.EPOCH).items()}
        elif position.phase != "after" and _length(trainer.train_dataloader) is None:
            position = run.progress.previous
            if position.dials is not None:
                return position
    if position.phase == "after":
        readings |= moving_counters(position, dials.read(Role.COUNTER))
        position = following(position, settings)
    return position._replace(dials=readings)


def following(position: Position, settings: Settings) -> Position:
    is_persistent = settings.is_persistent and settings.num_workers > 0
    return position.next_epoch(is_persistent or not settings.uses_processes, is_persistent)


def moving_counters(position: Position, counters: Readings) -> Readings:
    """Those that the sampler changed as the epoch of `position` began."""
    noted = [name for readings in position.sampler.chance or () for name in readings]
    return {name: counters[name] for name in noted if name in counters}


def _length(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except Exception:  # Many a __len__ only raises NotImplementedError, or TypeError.
        return None


def _description(settings: Settings) -> State:
    """What must be the same for a position to mean the same."""
    recipe, options = settings.recipe, settings.options
    layers = layers_of(settings.sampler)
    sizes = [getattr(layer, "batch_size", None) for layer in layers]
    shares = [s.num_replicas for s in layers if isinstance(s, DistributedSampler)]
    return {
        "kind of dataset": "stream" if recipe.is_stream else "map-style",
        "dataset length": None if recipe.is_stream else _length(recipe.dataset),
        "batch size": next((size for size in sizes if type(size) is int), None),
        "drop_last": recipe.drop_last,
        "budget": None if options.budget is None else options.budget.total,
        "number of replicas": shares[0] if shares else 1,
        "seed": options.seed,
    }


def _stored(mark: Bookmark) -> State:
    return {
        **mark._asdict(),
        "state": None if mark.state is None else pickle.loads(mark.state),
        "chance": None if mark.chance is None else [dict(each) for each in mark.chance],
    }


def _bookmark(stored: State) -> Bookmark:
    state, chance = stored["state"], stored["chance"]
    return Bookmark(**stored)._replace(
        state=None if state is None else pickle.dumps(state),
        chance=None if chance is None else Chance(*map(dict, chance)),
    )


def resumption_of(state: Mapping[str, Any], settings: Settings) -> Resumption:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version != STATE_VERSION:
        found = "no version" if version is None else f"version {version!r}"
        raise ValueError(
            f"this loader state has {found}, but this release reads version {STATE_VERSION}. Pass "
            "what NamedDataLoader.state_dict() returned; for a later version, upgrade namedloader."
        )
    try:
        _require_fit(state, settings)
        position = Position(
            Opening(state["epoch"], state["base_seed"], state["pipe_seed"]),
            "during" if state["has_begun"] else "before",
            _bookmark(state["sampler"]),
            ahead=tuple(state["ahead"]),
            datasets=tuple(map(_bookmark, state["datasets"])),
            turn=state["turn"],
            batches=state["batches"],
            skipped=state["skipped"],
            dials=dict(state["dials"]),
        )
        return Resumption(position, state["rank"] == settings.ranks.rank, state["checksum"])
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"this loader state is incomplete ({error!r}). Pass all that state_dict() returned."
        ) from error


def resume_for_lightning(loader: object, run: Run, settings: Settings) -> None:
    withheld = lightning.withheld_state(loader)
    if withheld is not None and run.resumption is None:
        try:
            run.resumption = resumption_of(withheld, settings)
        except ValueError as error:  # Between epochs, Lightning lets a program change its loader.
            run.warn_once("unfit state", f"the loader starts afresh, since {error}")


def _require_fit(state: Mapping[str, Any], settings: Settings) -> None:
    ours, theirs = _description(settings), dict(state["loader"])
    if not state["has_begun"]:  # Any number of ranks can begin an epoch.
        theirs["number of replicas"] = ours["number of replicas"]
    elif settings.recipe.is_stream:
        key = "number of workers, each of which reads its own stream,"
        ours[key], theirs[key] = settings.copies, len(state["datasets"])
    for key, value in ours.items():
        if theirs[key] != value:
            raise ValueError(
                f"the state does not fit this loader: its {key} is {theirs[key]!r}, but here it is "
                f"{value!r}. Build the loader as it was, or start afresh without the state."
            )
