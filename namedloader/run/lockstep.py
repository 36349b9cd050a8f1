"""Lets the ranks of a stream or corpus end together, by agreeing before each step.

A rank whose own data has ended takes real batches from the ranks that still have some. Only the
last step can therefore lack batches, and `uneven=` decides whether it is filled or dropped.
"""

from __future__ import annotations

import functools
import io
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from ..collate.extra_fields import split_off
from ..collate.index import FILLER
from ..plan.loader_plan import Plan
from ..serialization import load, save
from ..workers.delivery import Delivery
from ..workers.duplicates import COMPARED_SAMPLES, fingerprint_of
from .first_steps import FirstStep
from .history import History
from .rank_channel import Message, Status

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Verdict = Literal[
    "go on",
    "set aside",  # Put the batch among the spare ones, and ask again with the next batch.
    "take",  # This rank's stream has ended, and `batch()` gives a real batch.
    "fill",  # Likewise, but `batch()` gives filler.
    "end",
    "left",  # Another rank has left the loop.
]

# By group: how many loops its ranks have agreed on. That number names the next loop's first steps.
# A group that outlived `destroy_process_group` would keep its threads, which can abort the exit.
_loops = weakref.WeakKeyDictionary["ProcessGroup", int]()


class _Unsendable(NamedTuple):
    reason: str


def pickled(batch: object) -> bytes:
    """A rank is waiting for the batch, so a failure is sent too."""
    file = io.BytesIO()
    try:
        save(batch, file)
    except Exception as error:
        save(_Unsendable(repr(error)), file := io.BytesIO())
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
        self._name = f"{_loops.setdefault(group, 0)}/{epoch}/{dataset}/{plan.batching.batch_size}"
        self._first_steps: list[FirstStep] = []
        self._serial = 0  # The channel's number for this loop, once the ranks have met.
        self._verdicts: dict[int, Verdict] = {}  # The latest, so that a step can be asked again.
        self._fingerprints: list[list[int]] = []
        # The shares of a constant stream look alike, so some worker must have given two batches.
        steps = max(plan.workers.copies + 1, COMPARED_SAMPLES // (plan.batching.batch_size or 1))
        self._compared_steps = steps if plan.source.divides_itself else 0
        self._received: bytes | None = None
        self._step, self._wanted = 0, 1  # How many batches this rank should find for that step.
        self.spare: list[object] = []  # The iterator appends to it as it moves its position on.
        self.has_traded = False  # Whether any rank has taken another rank's batch.
        self._is_over = False

    def verdict(self, step: int, delivery: Delivery | None) -> Verdict:
        """`delivery` holds this rank's batch for the step, unless its stream has ended."""
        if step not in self._verdicts:
            if step != self._step:
                self._step, self._wanted, self.spare = step, 1, []
            is_exempt = step < self._plan.ordering.peek_batches
            verdict = self._alone(step, delivery) if is_exempt else self._agreed(delivery)
            if verdict == "set aside":
                return verdict
            self._verdicts = {step: verdict}
        return self._verdicts[step]

    def _alone(self, step: int, delivery: Delivery | None) -> Verdict:
        first_step = FirstStep(self._group, f"{self._name}/{step}")
        if delivery is not None:
            self._first_steps.append(first_step)
            first_step.offer(functools.partial(pickled, delivery.batch))
            return "go on"
        self._received = first_step.request()
        _loops[self._group] += self._received is None
        return "end" if self._received is None else "fill"

    def _agreed(self, delivery: Delivery | None) -> Verdict:
        if not self._serial:
            self._channel = self._history.channel(self._group)
            self._serial = self._channel.next_serial()
            _loops[self._group] += 1
        in_hand = len(self.spare) + (delivery is not None)
        while delivery is None or in_hand >= self._wanted:
            if (messages := self._exchanged(delivery, in_hand)) is None:
                self._is_over = True
                self._history.warn_once("left", "a rank has left the loop, so it ends here too.")
                return "left"
            counts = [message.batches for message in messages]
            makers = [rank for rank, m in enumerate(messages) if m.status == Status.HAS_BATCH]
            if not ((missing := len(counts) - sum(counts)) and makers):
                return self._shared(counts, delivery)
            # The ranks take turns at making one more, so that they run out together.
            turns = itertools.islice(itertools.cycle(makers), self._step % len(makers), None)
            own = list(itertools.islice(turns, missing)).count(self._plan.ordering.ranks.rank)
            self._wanted, self.has_traded = in_hand + own, True
        return "set aside"

    def _exchanged(self, delivery: Delivery | None, in_hand: int) -> list[Message] | None:
        is_compared = len(self._fingerprints) < self._compared_steps and not self.has_traded
        fingerprint, key = None, self._plan.batching.index_key
        if is_compared and delivery is not None:
            batch = delivery.batch
            fingerprint = fingerprint_of(batch if key is None else split_off(batch, key)[1])
        status = Status.HAS_ENDED if delivery is None else Status.HAS_BATCH
        mine = Message(self._serial, status, -1 if fingerprint is None else fingerprint, in_hand)
        messages = self._channel.exchange(mine)
        self._stop_offers()  # Every rank has come past the first steps.
        if is_compared and messages is not None:
            self._compare([message.fingerprint for message in messages])
        return messages

    def _shared(self, counts: list[int], delivery: Delivery | None) -> Verdict:
        """Pass on the spare batches. A rank keeps its latest batch, which may be a short one."""
        total, rank = sum(counts), self._plan.ordering.ranks.rank
        self._is_over = not total or (total < len(counts) and self._plan.ordering.uneven == "drop")
        if self._is_over:
            return "end"
        if all(counts) and delivery is not None:
            return "go on"
        batches = self.spare if delivery is None else [*self.spare, delivery.batch]
        real = [(giver, at) for giver, count in enumerate(counts) for at in range(count - 1)]
        copies = itertools.cycle((giver, -1) for giver, count in enumerate(counts) if count)
        takers = [taker for taker, count in enumerate(counts) if not count]
        self._received = None
        for taker, (giver, at) in zip(takers, itertools.chain(real, copies), strict=False):
            if rank == taker:
                self._received = self._channel.receive(giver)
            elif rank == giver:
                self._channel.send(pickled(batches[at]), taker)
        return "go on" if delivery else "fill" if rank in takers[len(real) :] else "take"

    def _compare(self, fingerprints: list[int]) -> None:
        """Equal beginnings are a fault only if they vary too much to be equal by chance."""
        has_ended = -1 in fingerprints
        self._fingerprints += [] if has_ended else [fingerprints]
        if len(self._fingerprints) < self._compared_steps and not has_ended:
            return
        first_with, self._compared_steps = dict[tuple[int, ...], int](), 0
        for rank, begins in enumerate(zip(*self._fingerprints, strict=True)):
            other = first_with.setdefault(begins, rank)
            if other != rank and len(set(begins)) > 1 + has_ended:
                raise RuntimeError(
                    f"the stream gives ranks {other} and {rank} the same samples. ranks= does not "
                    "divide your own stream, so split it by rank in __iter__."
                )

    def batch(self, is_filler: bool) -> object:
        """Return the batch of a rank whose own stream has ended."""
        if self._received is None:
            return self.spare[-1]
        batch = unpickled_here(self._received)
        if isinstance(batch, _Unsendable):
            raise RuntimeError(
                "this rank's stream has ended, and the batch that another rank would give it "
                f"cannot be pickled ({batch.reason}). Keep that out of the batch, or pass "
                "uneven='keep'."
            )
        if is_filler and self._plan.batching.index_key is not None:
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
