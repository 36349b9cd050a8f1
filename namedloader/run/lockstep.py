"""Lets the ranks of a stream or corpus end together, by agreeing before each step."""

from __future__ import annotations

import functools
import io
import itertools
import os
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from ..collate.extra_fields import split_off
from ..collate.index import FILLER
from ..plan.loader_plan import Plan
from ..serialization import load, save
from ..workers.delivery import Delivery
from ..workers.duplicates import fingerprint_of
from .first_steps import FirstStep
from .history import History
from .rank_channel import Message, Status

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Verdict = Literal["go on", "fill", "end", "left"]

# By group: how many loops its ranks have agreed on. That number names the next loop's first steps.
_loops = Counter["ProcessGroup"]()


class _NoFiller(NamedTuple):
    reason: str


def pickled(batch: object) -> bytes:
    """A rank is waiting for the batch, so a failure is sent too."""
    file = io.BytesIO()
    try:
        save(batch, file)
    except Exception as error:
        save(_NoFiller(repr(error)), file := io.BytesIO())
    return file.getvalue()


def unpickled_here(data: bytes) -> object:
    """Put what lay on the giver's accelerator on this rank's, and leave the rest on the CPU."""

    def location(storage: torch.UntypedStorage, place: str) -> torch.UntypedStorage:
        return storage if place == "cpu" else storage.to(device=torch.device(place).type)

    return load(io.BytesIO(data), location, weights_only=False)


class Lockstep:
    """Before each step of one loop, asks whether every rank has a batch.

    The steps that a peek may take are exempt, and so is a loop that ends within them.
    """

    def __init__(self, group: ProcessGroup, plan: Plan, history: History, epoch: int) -> None:
        self._group, self._plan, self._history, self._pid = group, plan, history, os.getpid()
        dataset = type(plan.source.dataset).__qualname__
        self._name = f"{_loops[group]}/{epoch}/{dataset}/{plan.batching.batch_size}"
        self._first_steps: list[FirstStep] = []
        self._serial = 0  # The channel's number for this loop, once the ranks have met.
        self._verdicts: dict[int, Verdict] = {}  # The latest, so that a step can be asked again.
        self._fingerprints: list[list[int]] = []
        self._filler: bytes | None = None
        self._filled: set[int] = set()  # The ranks that have their filler.
        self._is_over = False

    def verdict(self, step: int, delivery: Delivery | None) -> Verdict:
        """`delivery` holds this rank's batch for the step, unless its stream has ended."""
        if step not in self._verdicts:
            is_exempt = step < self._plan.ordering.peek_batches
            self._verdicts = {
                step: self._alone(step, delivery) if is_exempt else self._agreed(delivery)
            }
        return self._verdicts[step]

    def _alone(self, step: int, delivery: Delivery | None) -> Verdict:
        first_step = FirstStep(self._group, f"{self._name}/{step}")
        if delivery is not None:
            self._first_steps.append(first_step)
            first_step.offer(functools.partial(pickled, delivery.batch))
            return "go on"
        self._filler = first_step.request()
        _loops[self._group] += self._filler is None
        return "end" if self._filler is None else "fill"

    def _agreed(self, delivery: Delivery | None) -> Verdict:
        if not self._serial:
            self._channel = self._history.channel(self._group)
            self._serial = self._channel.next_serial()
            _loops[self._group] += 1
        # The shares of a constant stream look alike, so some worker must have given two batches.
        is_compared = len(self._fingerprints) <= self._plan.workers.copies
        fingerprint, key = None, self._plan.batching.index_key
        if is_compared and delivery is not None:
            batch = delivery.batch
            fingerprint = fingerprint_of(batch if key is None else split_off(batch, key)[1])
        status = Status.HAS_ENDED if delivery is None else Status.HAS_BATCH
        mine = Message(self._serial, status, -1 if fingerprint is None else fingerprint)
        messages = self._channel.exchange(mine)
        self._stop_offers()  # Every rank has come past the first steps.
        holders = [rank for rank, m in enumerate(messages or ()) if m.status == Status.HAS_BATCH]
        is_short = len(holders) < self._plan.ordering.ranks.world_size
        self._is_over = not holders or (is_short and self._plan.ordering.uneven == "drop")
        if messages is None:
            self._history.warn_once("left", "a rank has left the loop, so the loop ends here too.")
            return "left"
        if is_compared:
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
                self._channel.send(pickled(delivery.batch), taker)
        self._filled.update(short)

    def _compare(self, fingerprints: list[int]) -> None:
        self._fingerprints.append(fingerprints)
        first_with: dict[tuple[int, ...], int] = {}
        for rank, begins in enumerate(zip(*self._fingerprints, strict=True)):
            other = first_with.setdefault(begins, rank)
            if other != rank and len(set(begins)) > 1 and -1 not in begins:
                self._history.warn_once(
                    "same samples",
                    f"the stream gives ranks {other} and {rank} the same samples. ranks= does not "
                    "divide a stream: split it by rank in __iter__.",
                )

    def filler(self) -> object:
        assert self._filler is not None
        batch = unpickled_here(self._filler)
        if isinstance(batch, _NoFiller):
            raise RuntimeError(
                "this rank's stream has ended, and another rank's batch cannot be pickled to serve "
                f"as filler ({batch.reason}). Keep that out of the batch, or pass uneven='keep'."
            )
        if self._plan.batching.index_key is not None:
            split_off(batch, self._plan.batching.index_key)[0].fill_(FILLER)
        return batch

    def leave(self) -> None:
        if os.getpid() == self._pid:
            self._stop_offers()
            if self._serial and not self._is_over:
                self._is_over = True
                self._channel.leave(self._serial)

    def _stop_offers(self) -> None:
        while self._first_steps:
            self._first_steps.pop().stop()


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
