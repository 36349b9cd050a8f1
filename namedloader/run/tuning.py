"""Chooses the number of workers for `num_workers="auto"`, from where the loop's time goes.

It begins with workers, so that the main process reads nothing before it has forked. Each change
restarts them, and doubles the time until the next review, so that a close call cannot cost much.

Where the work is mostly copying memory, no model tells whether more processes are faster. Each
number is then tried, and the measured rates decide.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
import stat
from typing import NamedTuple

from ..cpus import usable_cpus
from ..plan.loader_plan import Plan
from ..state.lane_position import Lanes
from .stats import Stats

_FIRST_WORKERS = 2
# The first review of a choice comes after so many batches, or so many seconds.
_QUICK_BATCHES, _QUICK_SECONDS = 32, 1.0
# Later ones need both, so that no passing disturbance decides.
_LATER_BATCHES, _LATER_SECONDS = 16, 1.0
# Observing each of very quick batches would slow them down.
_PAUSE_SECONDS = 0.002
# A wait of this part of a step is not worth a process. One of twice as much is.
_NEGLIGIBLE = 0.04
# Workers are added when they would be busier than the first, and removed below the second.
_MOST_BUSY, _SPARE_BUSY = 0.9, 0.8
# The work is mostly copying if reading takes less than this share of it.
_COPYING = 0.5
# About what a batch from a worker costs the loop even if it is ready.
_RECEIVE_SECONDS = 0.0002


class Times(NamedTuple):
    """Sums over some batches."""

    batches: float = 0
    step: float = 0.0  # Outside the loader.
    wait: float = 0.0
    work: float = 0.0  # Reading and collating.
    send: float = 0.0
    read: float = 0.0

    @classmethod
    def of(cls, stats: Stats) -> Times:
        read = stats.read_seconds / (stats.concurrent_reads or 1)
        step, work = stats.total_seconds - stats.wait_seconds, read + stats.collate_seconds
        return cls(stats.batches, step, stats.wait_seconds, work, stats.send_seconds, read)


def first_count(num_workers: int | str) -> int:
    """What the loader's attribute reads as."""
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f"num_workers= takes a number or 'auto', not {num_workers!r}.")
    return min(_FIRST_WORKERS, usable_cpus())


class Tuner:
    """One loader's choice, which lasts from epoch to epoch."""

    def __init__(self, count: int) -> None:
        self._changes, self._most = 0, count
        self._with_workers = Times()  # A batch's, when there last were any.
        self._periods: dict[int, float] = {}  # By the number of workers, the seconds for a batch.
        self._sockets: set[int] | None = None  # Those from before the main process began to read.
        self._choose(count)

    def _choose(self, count: int) -> None:
        self.count, self._is_new = count, True
        self.pause = -math.inf  # The seconds that may pass between two calls of `observe`.
        # A worker's first batches include its start, and the first use of its shared memory.
        self._unsettled = max(count, 1)
        self._sums, self._longest_step = Times(), 0.0

    def observe(self, before: Times, now: Times, plan: Plan, lanes: Lanes | None) -> None:
        """Take in what an epoch's sums have gained, and review the choice if that is due."""
        gained = Times._make(map(operator.sub, now, before))
        if self._unsettled > 0:
            self._unsettled -= int(gained.batches)
            return
        sums = self._sums = Times._make(map(operator.add, self._sums, gained))
        self._longest_step = max(self._longest_step, gained.step)
        batches, seconds = sums.batches, sums.step + sums.wait
        if self._is_new:
            is_due = batches >= _QUICK_BATCHES or (seconds >= _QUICK_SECONDS and batches > 1)
        else:
            is_due = batches >= _LATER_BATCHES and seconds >= _LATER_SECONDS * 2**self._changes
        if is_due:
            # The longest step may have compiled the model, or saved a checkpoint.
            step = (sums.step - self._longest_step) / (batches - 1)
            self._most = min(usable_cpus(), len(lanes.positions)) if lanes else usable_cpus()
            self._review(Times._make(s / batches for s in sums)._replace(step=step), plan)

    def _review(self, batch: Times, plan: Plan) -> None:
        is_waiting = batch.wait > _NEGLIGIBLE * 2 * batch.step
        if is_waiting and 0 < batch.read < _COPYING * batch.work and not _needs_workers(plan):
            count = self._fastest(batch)
        else:
            self._periods.clear()
            count = self._instead_of_workers(batch, plan) if self.count else self._workers(batch)
        if count == self.count:
            self._is_new, self._sums, self._longest_step = False, Times(), 0.0
            self.pause = _PAUSE_SECONDS
        else:
            self._changes += 1
            self._choose(count)

    def _fastest(self, batch: Times) -> int:
        """Return a number of workers that is still to be tried, or else the fastest."""
        periods = self._periods
        periods[self.count] = batch.step + batch.wait
        untried = [count for count in (self._enough(batch, _SPARE_BUSY), 0) if count not in periods]
        count = untried[0] if untried else min(periods, key=periods.__getitem__)
        if not untried and periods[count] > (1 - _NEGLIGIBLE) * periods[self.count]:
            return self.count
        if self.count and not count:
            self._with_workers, self._sockets = batch, None
        return 0 if count and not self.count and self._has_connected() else count

    def _instead_of_workers(self, batch: Times, plan: Plan) -> int:
        if not _needs_workers(plan) and batch.work <= max(batch.wait, _NEGLIGIBLE * batch.step):
            self._with_workers, self._sockets = batch, None
            return 0
        fewest, plenty = self._enough(batch, _MOST_BUSY), self._enough(batch, _SPARE_BUSY)
        return self.count if fewest <= self.count <= plenty else plenty

    def _workers(self, batch: Times) -> int:
        """How many there should be, where there are none."""
        then, count = self._with_workers, self._enough(batch, _SPARE_BUSY)
        expected = max(
            then.wait - max(batch.step - then.step, 0),
            batch.work / count - batch.step + _RECEIVE_SECONDS,
            _RECEIVE_SECONDS,
        )
        # The machine may have been busy with something else then.
        self._with_workers = then._replace(wait=then.wait / 2)
        is_worthwhile = batch.wait - expected > _NEGLIGIBLE * 2 * batch.wait
        is_waiting = batch.wait > _NEGLIGIBLE * 2 * batch.step
        return count if is_worthwhile and is_waiting and not self._has_connected() else 0

    def _enough(self, batch: Times, busy: float) -> int:
        """The fewest workers that keep up, each being so busy."""
        needed = (batch.work + batch.send) / busy / (batch.step + _RECEIVE_SECONDS)
        return max(min(math.ceil(needed), self._most), 1)

    def before_reading(self) -> None:
        """Call before the main process reads, once the workers' sockets have been closed."""
        if not self.count and self._sockets is None:
            self._sockets = _open_sockets()

    def _has_connected(self) -> bool:
        """Forked workers would share a connection that the dataset has opened in the meantime,
        and get each other's answers."""
        return not _open_sockets() <= (self._sockets or set())


def _needs_workers(plan: Plan) -> bool:
    """Without one, these options would do nothing, or their work would fall to the loop."""
    workers = plan.workers
    return any([workers.init_fn, plan.source.concurrent_reads, workers.timeout, workers.pins_for])


def _open_sockets() -> set[int]:
    inodes = set()
    for name in os.listdir("/dev/fd") if hasattr(os, "fork") else ():
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                inodes.add(status.st_ino)
    return inodes
