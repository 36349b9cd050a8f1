"""How far a loader has come. A position never changes, so taking one costs nothing."""

from __future__ import annotations

import warnings
from typing import Literal, NamedTuple

from ..run.stats import Stats
from .accessors import Readings, StandIn
from .cursor import Bookmark


class Opening(NamedTuple):
    """What is settled when an epoch begins."""

    epoch: int = 0
    base_seed: int | None = None  # Of the workers. None if it has yet to be drawn.
    pipe_seed: int | None = None


class Position(NamedTuple):
    opening: Opening = Opening()
    # "before" lasts until the epoch's first batch has been handed over.
    phase: Literal["before", "during", "after"] = "before"
    sampler: Bookmark = Bookmark()  # At the first task that has not been handed over.
    last_indices: object = None  # Of the task before that one.
    ahead: tuple[int, ...] = ()  # Later tasks that have been, with `in_order=False`.
    datasets: tuple[Bookmark, ...] = ()  # One for each copy of the dataset.
    turn: int = 0  # The worker whose stream is next.
    batches: int = 0
    skipped: int = 0
    dials: Readings | None = None  # As they were at this position, where that is known.

    def next_epoch(self, keeps_datasets: bool, keeps_seed: bool) -> Position:
        epoch, base_seed, _ = self.opening
        return Position(
            Opening(epoch + 1, base_seed if keeps_seed else None),
            sampler=self.sampler.carried_over(),
            datasets=tuple(mark.carried_over() for mark in self.datasets if keeps_datasets),
        )


class Progress:
    """Of one epoch. The loader keeps this and not the iterator, which would keep the workers."""

    __slots__ = ("position", "previous", "stats")

    def __init__(self, position: Position, stats: Stats) -> None:
        self.position = self.previous = position
        self.stats = stats


class Resumption(NamedTuple):
    position: Position
    is_own_rank: bool
    checksum: int | None  # Of the indices of the last task that the sampler need not repeat.


class Run:
    """What a loader remembers from one epoch to the next."""

    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.resumption: Resumption | None = None  # Loaded, and waiting for `iter()`.
        self.stand_in = StandIn()
        self._shown: set[str] = set()

    def warn_once(self, key: str, text: str) -> None:
        if key not in self._shown:
            self._shown.add(key)
            warnings.warn(text, stacklevel=2)
