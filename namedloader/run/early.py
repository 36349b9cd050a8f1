"""Has the next epoch's first batches made while the present one ends.

They are a guess. The next epoch draws its tasks as usual, and takes over only those early ones
that have the same indices and seed. So a wrong guess costs time and nothing else.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque

from torch.utils import data

from ..inspection import layers_of
from ..order.budget import BudgetBatches
from ..order.kinds import order_for
from ..order.sampler import KNOWN_SAMPLERS
from ..read.records import Delivery
from ..resume.accessors import undisturbed
from ..resume.generators import SavedGlobalRng
from ..resume.position import EpochSeeds, Position, SourcePosition, Task
from ..settings import Settings
from ..wrappers import detached_sampler, hears_set_epoch, set_epoch_of
from .window import Slot


def is_told_the_epoch(settings: Settings, seeds: EpochSeeds) -> bool:
    """Then the dataset may give other samples than it would have in the epoch before."""
    return seeds.was_set and hears_set_epoch(settings.recipe.dataset)


def first_tasks(settings: Settings, last: EpochSeeds, count: int) -> list[Task]:
    """Of the epoch after `last`. None are guessed if running the sampler could be noticed."""
    layers, epoch = layers_of(settings.sampler), last.epoch + 1
    is_known = all(type(each) in KNOWN_SAMPLERS or type(each) is BudgetBatches for each in layers)
    if not is_known or settings.recipe.has_position or is_told_the_epoch(settings, last):
        return []
    if isinstance(inner := layers[-1], data.DistributedSampler) and inner.epoch == last.epoch:
        settings = dataclasses.replace(settings, sampler=detached_sampler(settings.sampler))
        set_epoch_of(settings.sampler, epoch)
    with undisturbed(settings.sampler, lambda part: part is settings.recipe.dataset):
        order = order_for(settings, SavedGlobalRng(), lambda key, text: None)
        order.begin(Position(EpochSeeds(epoch)))
        return list(itertools.islice(iter(order.next_task, None), count))


class EarlyTasks:
    """The guessed tasks. They are sent under numbers below -1, which no epoch uses."""

    def __init__(self) -> None:
        self.unsent = deque[Task]()
        self.unclaimed: dict[int, Slot] = {}  # By the task's real number.
        self.unanswered: dict[tuple[int, int], Slot] = {}  # By the run, and the number as sent.

    def send_next(self, run: int, workers: int) -> tuple[int, Task]:
        """Return the worker, and what to send it."""
        task = self.unsent.popleft()
        slot = Slot(task, len(self.unclaimed) % workers, SourcePosition())
        self.unclaimed[task.number] = self.unanswered[run, -2 - task.number] = slot
        return slot.worker, task._replace(number=-2 - task.number)

    def accept(self, delivery: Delivery) -> None:
        if slot := self.unanswered.pop((delivery.run, delivery.number), None):
            slot.delivery = delivery

    def claim(self, slot: Slot) -> bool:
        """If the slot's task has been sent early, give it that task's worker and answer."""
        early = self.unclaimed.pop(slot.task.number, None)
        if early is None or not _is_same(early.task, slot.task):
            return False
        slot.worker, slot.delivery = early.worker, early.delivery
        self.unanswered |= {key: slot for key, each in self.unanswered.items() if each is early}
        return True


def _is_same(guess: Task, task: Task) -> bool:
    """Only plain indices are compared. Others may be equal and yet mean something else."""
    pair = [
        each.indices if type(each.indices) is list else [each.indices] for each in (guess, task)
    ]
    return {int, str}.issuperset(map(type, pair[0] + pair[1])) and guess == task
