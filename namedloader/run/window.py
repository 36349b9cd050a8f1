"""Sampler to tasks: the one owner of order, position and resume.

A task stays open from when it is drawn until its delivery has been handed to the user. So whatever
becomes of the workers, the open tasks and the position are enough to go on.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch.utils.data import IterDataPipe

from .._torch_private import Unintercepted, seed_shared_by_ranks
from ..device.transfer import Transfer
from ..errors import is_interruption
from ..order.sampler import Sampling, checksum
from ..read.records import Delivery, Start, Task
from ..resume.accessors import Role, derived
from ..resume.cursor import Bookmark, is_stateful
from ..resume.position import Opening, Position, Resumption, Run
from ..resume.stored import following, moving_counters
from ..settings import Settings

# While one batch is late, the workers that are free go on, up to this many times the window.
_MOST_WINDOWS = 4

_runs = itertools.count()


@dataclass(slots=True, eq=False)
class Slot:
    """An open task."""

    task: Task
    worker: int
    bookmark: Bookmark  # The sampler's, before this task.
    last_indices: object  # Those of the task before it.
    delivery: Delivery | None = None
    transfer: Transfer | None = None


class Schedule:
    def __init__(self, settings: Settings, run: Run, has_warm_workers: bool) -> None:
        self._settings, self._run = settings, run
        self._is_stream = settings.recipe.is_stream
        self._workers = max(settings.num_workers, 1)
        self.open: dict[int, Slot] = {}
        self._ended: set[int] = set()  # The workers whose stream has.
        self._deaths: dict[int, Delivery] = {}
        self._is_drawing = self._is_exhausted = False
        self._run_id = -1

        resumption, last = run.resumption, run.progress
        self.restores = resumption is not None
        if resumption is not None:
            position = self._adapted(resumption)
        else:
            position = Position() if last is None else following(last.position, settings)
            if not has_warm_workers:
                position = position._replace(opening=Opening(position.opening.epoch))
        if not position.datasets:
            position = position._replace(datasets=(Bookmark(),) * settings.copies)
        self._sampling = Sampling(settings, run, position.opening.epoch, position.sampler)
        if resumption is not None:
            position = self._resumed(position, resumption)
        else:
            with run.stand_in.in_use():
                dials = self._sampling.dials.read(Role.GLOBAL, Role.GENERATOR, Role.EPOCH)
            if last is not None:
                dials |= moving_counters(last.position, self._sampling.dials.read(Role.COUNTER))
            position = position._replace(dials=dials)
        # What a state holds until the first batch is out. Resuming from it opens the epoch again.
        self.first_position = position
        self.position = position._replace(opening=self._opened(position), dials=None)

        seed, rank = settings.options.seed, settings.ranks.rank
        self._seed = None if seed is None else derived(seed, position.opening.epoch, rank)
        # Where no batch depends on who makes it, a task goes to whichever worker is free.
        is_interchangeable = seed is not None or not settings.uses_processes
        is_plain = not (self._is_stream or is_stateful(settings.recipe.dataset))
        self.balances = self._workers > 1 and is_interchangeable and is_plain
        self._turn, self._stream_tasks = position.turn, 0
        self._bookmark, self._last_indices = position.sampler, position.last_indices

    # ---- the beginning of an epoch ----

    def _adapted(self, resumption: Resumption) -> Position:
        """Without the datasets' states, if those are not for our copies of it."""
        position = resumption.position
        if len(position.datasets) != self._settings.copies:
            reason = "were saved with another num_workers"
            datasets: tuple[Bookmark, ...] = ()
        elif not resumption.is_own_rank:
            reason = "are another rank's"
            datasets = tuple(Bookmark(m.taken, chance=m.chance) for m in position.datasets)
        else:
            return position
        if any(mark.state for mark in position.datasets) and not (self._is_stream and datasets):
            text = f"the dataset's own states {reason}, so they are not loaded."
            self._run.warn_once("dataset states", text)
        return position._replace(datasets=datasets)

    def _resumed(self, position: Position, resumption: Resumption) -> Position:
        sampling, dials = self._sampling, dict(position.dials or {})
        if position.phase == "before":
            sampling.dials.write(dials, Role.GENERATOR, Role.COUNTER)
            sampling.dials.raise_epochs(dials)
        elif self._is_stream:
            sampling.dials.write(dials, Role.GENERATOR)
        if not self._is_stream:
            sampling.restore(position.sampler)
            cursor = sampling.cursor
            if self._settings.window and sampling.draws_late():
                dials |= cursor.globals_after_replay  # The earlier run had drawn further ahead.
            is_repeated = position.sampler.taken > position.sampler.state_taken
            is_comparable = is_repeated and resumption.is_own_rank and resumption.checksum
            if is_comparable and checksum(cursor.last) != resumption.checksum:
                self._run.warn_once(
                    "order",
                    "the sampler did not repeat its order, so the rest of this epoch may repeat or "
                    "miss samples. Pass seed=, or give it state_dict() and load_state_dict().",
                )
            position = position._replace(last_indices=cursor.last)
        self._run.stand_in.adopt(dials)
        return position

    def _opened(self, position: Position) -> Opening:
        """Draws what stock draws, in its order, since the global generator is the user's too."""
        settings = self._settings
        epoch, base_seed, pipe_seed = position.opening
        if self.restores and base_seed is not None:
            base_seed = self._seed_for_new_workers(position)
        if position.phase == "during":
            return Opening(epoch, base_seed, pipe_seed)
        if (seed := settings.options.seed) is not None:
            base_seed = derived(seed, epoch, settings.ranks.rank, "workers") >> 1
            return Opening(epoch, base_seed, derived(seed, epoch, "pipe"))
        with self._run.stand_in.in_use():
            if base_seed is not None:  # Persistent workers, after their first epoch.
                self._open_sampler()
                return Opening(epoch, base_seed, self._draw_pipe_seed())
            pipe_seed = self._draw_pipe_seed()
            if settings.num_workers:
                iter(settings.sampler)
            else:
                self._open_sampler()
            with Unintercepted():
                scalar = torch.empty((), dtype=torch.int64, device="cpu")
                base_seed = int(scalar.random_(generator=settings.generator))
            if settings.num_workers:
                self._open_sampler()
                self._draw_pipe_seed()
        return Opening(epoch, base_seed, pipe_seed)

    def _open_sampler(self) -> None:
        if not self._is_stream:
            self._sampling.open()

    def _draw_pipe_seed(self) -> int | None:
        settings = self._settings
        if not isinstance(settings.recipe.dataset, IterDataPipe):
            return None
        return seed_shared_by_ranks(settings.generator, settings.pipe_group)

    def _seed_for_new_workers(self, position: Position) -> int:
        """A stream must repeat itself. Any other dataset should not repeat its augmentation."""
        epoch, base_seed, _ = position.opening
        if self._is_stream and position.phase == "during":
            return base_seed or 0
        return derived(base_seed, epoch, position.sampler.taken) >> 1

    def starts(self) -> list[Start]:
        """For each worker, when the epoch begins or when new workers take over."""
        self._run_id = next(_runs)
        datasets, pipe_seed = self.position.datasets, self.position.opening.pipe_seed
        if self.restores and self._is_stream and any(m.taken and not m.state for m in datasets):
            self._run.warn_once(
                "replay",
                "to find its place, the stream is read again from its start, which is slow and is "
                "right only if it repeats itself. Give it state_dict() and load_state_dict().",
            )
        starts = []
        for worker in range(self._workers):
            seed = None if self._seed is None else derived(self._seed, "worker", worker)
            bookmark = datasets[worker] if worker < len(datasets) else Bookmark()
            starts.append(Start(self._run_id, bookmark, self.restores, seed, pipe_seed))
        return starts

    def forget_workers(self) -> None:
        """Drop all that has not been handed over, so that new workers can make it again."""
        position = self.position
        if position.phase == "during":
            opening = position.opening._replace(base_seed=self._seed_for_new_workers(position))
            self.position = position._replace(opening=opening)
        self.restores = self._is_stream or self._settings.uses_processes
        self._deaths = {}
        if self._is_stream:
            self.open, self._turn = {}, position.turn
        for slot in self.open.values():
            slot.delivery = slot.transfer = None

    # ---- tasks out ----

    def is_short_of_work(self) -> bool:
        """Whether workers are idle that could go on past a late batch."""
        window = self._settings.window
        if not self.balances or self._seed is None or len(self.open) >= _MOST_WINDOWS * window:
            return False
        return sum(slot.delivery is None for slot in self.open.values()) < window

    def draw(self) -> Slot | None:
        """Open the next task, if there is one."""
        if self._is_stream:
            if len(self._ended) == self._workers:
                return None
            self._stream_tasks += 1
            task = Task(self._stream_tasks, None, None)
            self.open[task.number] = Slot(task, self._worker_for(task), self._bookmark, None)
            return self.open[task.number]
        while not self._is_exhausted:
            if self._is_drawing:
                self._sampling.recover(self._bookmark)
            self._is_drawing = True
            slot = self._drawn()
            after = self._sampling.cursor.bookmark
            # No call from here on, so that an interrupt finds all of this done or none of it.
            if slot is not None:
                self.open[slot.task.number] = slot
                self._last_indices = slot.task.indices
            self._bookmark, self._is_exhausted, self._is_drawing = after, after.has_ended, False
            if slot is not None:
                return slot
        return None

    def _drawn(self) -> Slot | None:
        before = self._bookmark
        try:
            indices = self._sampling.take()
        except StopIteration:
            return None
        except Exception as error:
            self._is_drawing = is_interruption(error)
            raise
        if before.chance is None:
            before = before._replace(chance=self._sampling.cursor.bookmark.chance)
        number = before.taken
        if number in self.position.ahead:  # It was handed over before the run was resumed.
            self._last_indices = indices
            return None
        task = Task(number, indices, None if self._seed is None else derived(self._seed, number))
        return Slot(task, self._worker_for(task), before, self._last_indices)

    def _worker_for(self, task: Task) -> int:
        count, in_order = self._workers, self._settings.in_order
        if count == 1 or (in_order and not (self._is_stream or self.balances)):
            return task.number % count
        turns = [(self._turn + step) % count for step in range(count)]
        candidates = [worker for worker in turns if worker not in self._ended]
        worker = candidates[0]
        if self.balances or not in_order:
            slots = self.open.values()
            busy = [slot.worker for slot in slots if slot.delivery is None or not self.balances]
            worker = min(candidates, key=busy.count)
        self._turn = worker + 1
        return worker

    # ---- deliveries back ----

    def accept(self, delivery: Delivery) -> None:
        if delivery.outcome == "death":
            self._deaths[delivery.worker] = delivery
        elif delivery.run == self._run_id and (slot := self.open.get(delivery.number)):
            delivery.indices = slot.task.indices
            slot.delivery = delivery

    def has_lost_a_worker(self) -> bool:
        return bool(self._deaths)

    def due(self, after: Slot | None = None) -> Slot | None:
        """The slot to hand over next, or the one that follows `after`, if its delivery is here."""
        for slot in self.open.values():
            if slot is not after:
                if slot.delivery is not None:
                    return slot
                if self._settings.in_order:
                    break
        # A death does not wait its turn: another worker may be stuck on a lock that it held.
        for slot in self.open.values() if self._deaths and after is None else ():
            if slot.worker in self._deaths and (slot.delivery is None or slot.delivery.error):
                if slot.delivery is None:
                    is_news = slot.worker not in self._ended
                    end = Delivery(self._run_id, slot.task.number, slot.worker, "end")
                    slot.delivery = self._deaths[slot.worker] if is_news else end
                if slot.delivery.outcome in ("death", "end"):
                    return slot
        return None

    def position_after(self, slot: Slot, delivery: Delivery) -> Position:
        opening, _, _, _, ahead, datasets, _, batches, skipped, _ = self.position
        sampler, last_indices = self._bookmark, self._last_indices
        for other in self.open.values():
            if other is not slot:
                sampler, last_indices = other.bookmark, other.last_indices
                break
        if (ahead or slot.task.number >= sampler.taken) and not self._is_stream:
            ahead = tuple(n for n in (*ahead, slot.task.number) if n >= sampler.taken)
        if delivery.state is not None:
            copy = slot.worker % len(datasets)
            updated = datasets[copy].updated(delivery.state)
            datasets = (*datasets[:copy], updated, *datasets[copy + 1 :])
        if self._is_stream and delivery.outcome in ("end", "death"):
            self._ended.add(slot.worker)
        batches += delivery.outcome == "batch"
        skipped += len(delivery.skipped or ())
        turn = slot.worker + 1
        return Position(
            opening, "during", sampler, last_indices, ahead, datasets, turn, batches, skipped
        )

    def final_position(self) -> Position:
        return self.position._replace(phase="after", sampler=self._bookmark, ahead=())
