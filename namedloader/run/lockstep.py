"""What the ranks agree on: when a stream's epoch ends, and that a sampler has one order."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ..collate.extra_fields import split_off
from ..collate.index import FILLER
from ..plan.loader_plan import Plan
from ..schedule.ordering import Schedule
from ..serialization import dumps, loads
from ..workers.delivery import Delivery
from ..workers.duplicates import fingerprint_of
from .history import History
from .rank_channel import Channel, Message, Status

Verdict = Literal["go on", "fill", "end"]

# The digest of the last first step that all ranks of a channel had in common.
_AGREED = weakref.WeakKeyDictionary[Channel, int]()


class _NoFiller(NamedTuple):
    reason: str


def _pickled(batch: object) -> bytes:
    """A rank is waiting for it, so a failure is sent too."""
    try:
        return dumps(batch)
    except Exception as error:
        return dumps(_NoFiller(repr(error)))


class Lockstep:
    """Before each step of one epoch, asks whether every rank has a batch."""

    def __init__(self, channel: Channel, plan: Plan, warn: Callable[[str, str], None]) -> None:
        self._channel, self._plan, self._warn = channel, plan, warn
        self._serial, self._pid = channel.next_serial(), os.getpid()
        self._verdicts: dict[int, Verdict] = {}  # The latest, so that a step can be asked again.
        self._fingerprints: list[list[int]] = []
        self._filler: bytes | None = None
        self._filled: set[int] = set()  # The ranks that have their filler.
        self._is_over = False

    def verdict(self, step: int, delivery: Delivery | None) -> Verdict:
        """`delivery` holds this rank's batch for the step, unless its stream has ended."""
        if step not in self._verdicts:
            self._verdicts = {step: self._agreed(delivery)}
        return self._verdicts[step]

    def _agreed(self, delivery: Delivery | None) -> Verdict:
        # The shares of a constant stream look alike, so some worker must have given two batches.
        is_compared = len(self._fingerprints) <= self._plan.workers.copies
        fingerprint, key = None, self._plan.batching.index_key
        if is_compared and delivery is not None:
            batch = delivery.batch
            fingerprint = fingerprint_of(batch if key is None else split_off(batch, key)[1])
        status = Status.HAS_ENDED if delivery is None else Status.HAS_BATCH
        mine = Message(self._serial, status, -1 if fingerprint is None else fingerprint)
        messages = self._channel.exchange(mine)
        holders = [rank for rank, m in enumerate(messages or ()) if m.status == Status.HAS_BATCH]
        is_short = len(holders) < self._plan.ordering.ranks.world_size
        self._is_over = not holders or (is_short and self._plan.ordering.uneven == "drop")
        if messages is None:
            self._warn("left", "a rank has left the loop, so the epoch ends here too.")
        elif is_compared:
            self._compare([message.fingerprint for message in messages])
        if self._is_over:
            return "end"
        if is_short:
            self._share_filler(holders, delivery)
        return "fill" if delivery is None else "go on"

    def _share_filler(self, holders: list[int], delivery: Delivery | None) -> None:
        """A rank may have had no batch at all, so its filler is one of another rank's."""
        rank, world_size = self._plan.ordering.ranks
        short = sorted(set(range(world_size)).difference(holders, self._filled))
        for taker, giver in zip(short, itertools.cycle(holders)):
            if rank == taker:
                self._filler = self._channel.receive(giver)
            elif rank == giver and delivery is not None:
                self._channel.send(_pickled(delivery.batch), taker)
        self._filled.update(short)

    def _compare(self, fingerprints: list[int]) -> None:
        self._fingerprints.append(fingerprints)
        first_with: dict[tuple[int, ...], int] = {}
        for rank, begins in enumerate(zip(*self._fingerprints, strict=True)):
            other = first_with.setdefault(begins, rank)
            if other != rank and len(set(begins)) > 1 and -1 not in begins:
                self._warn(
                    "same samples",
                    f"the stream gives ranks {other} and {rank} the same samples. ranks= does not "
                    "divide a stream: split it by rank in __iter__.",
                )

    def filler(self) -> object:
        assert self._filler is not None
        batch = loads(self._filler)
        if isinstance(batch, _NoFiller):
            raise RuntimeError(
                "this rank's stream has ended, and another rank's batch cannot be pickled to serve "
                f"as filler ({batch.reason}). Pass uneven='drop', or keep that out of the batch."
            )
        if self._plan.batching.index_key is not None:
            split_off(batch, self._plan.batching.index_key)[0].fill_(FILLER)
        return batch

    def leave(self) -> None:
        if not self._is_over and os.getpid() == self._pid:
            self._is_over = True
            self._channel.leave(self._serial)


class Leaving:
    """An iterator that tells the other ranks when the loop drops it. The loader's own iterator
    cannot, since persistent workers keep it alive."""

    def __init__(self, iterator: Iterator[object], lockstep: Lockstep) -> None:
        self._iterator = iterator
        weakref.finalize(self, lockstep.leave)

    def __iter__(self) -> Leaving:
        return self

    def __next__(self) -> object:
        iterator = self._iterator
        del self  # Or the traceback of a batch's error would keep the other ranks waiting.
        return next(iterator)

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> object:
        return getattr(self._iterator, name)


def agreement(
    schedule: Schedule, plan: Plan, history: History
) -> tuple[Lockstep | None, Callable[[], None] | None]:
    """What an epoch's ranks must agree on: each step of a stream, or a foreign sampler's first."""
    is_stepped = plan.ordering.agrees_each_step
    if not plan.ordering.divides or plan.ordering.ranks.world_size == 1:
        return None, None
    if plan.ordering.group is None:
        if is_stepped:
            history.warn_once(
                "no group",
                "there is no process group over which the ranks of this stream could agree to end "
                "together. Call init_process_group first, give ranks= the group, or pass "
                "uneven='keep'.",
            )
        return None, None
    if not (is_stepped or schedule.disagreement):
        return None, None
    channel = history.channel(plan.ordering.group)
    first_step = functools.partial(_require_same_order, channel, schedule)
    return (
        Lockstep(channel, plan, history.warn_once) if is_stepped else None,
        first_step if schedule.disagreement else None,
    )


def _require_same_order(channel: Channel, schedule: Schedule) -> None:
    """Compare the ranks' first steps through a sampler."""
    crc = schedule.first_step_crc or 0
    # A rank that has peeked comes to this step twice, and the others only once.
    if crc == _AGREED.get(channel):
        return
    messages = channel.exchange(Message(0, Status.HAS_BATCH, crc)) or []
    differing = [
        r for r, each in enumerate(messages) if each.fingerprint != messages[0].fingerprint
    ]
    if differing and schedule.disagreement:
        raise RuntimeError(schedule.disagreement.format(differing[0]))
    _AGREED[channel] = crc
