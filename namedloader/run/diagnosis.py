"""What to say when a worker is stuck or has died."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from ..read.reader import COLLATING, IDLE, READING, SENDING, STARTING, shown
from ..read.records import Recipe, Task
from ..workers.pool import Activity

_STAGES = {READING: "reading", COLLATING: "collating", SENDING: "sending"}


class Death(Exception):
    """On its way to the schedule, which knows the indices."""

    def __init__(self, pid: int | None, exit_code: int | None, activity: Activity) -> None:
        super().__init__(pid, exit_code, activity)
        self.pid, self.exit_code, self.activity = pid, exit_code, activity

    def explained(self, task: Task, recipe: Recipe) -> RuntimeError:
        code = self.exit_code or 0
        if code >= 0:
            cause = f"with exit code {code}"
        else:
            name = next((each.name for each in signal.Signals if each == -code), -code)
            cause = f"killed by signal: {signal.strsignal(-code)} ({name})"
        text = (
            f"DataLoader worker (pid {self.pid}) exited unexpectedly, {cause}, "
            f"while {_doing(self.activity, task, recipe)}."
        )
        if code == -getattr(signal, "SIGKILL", 0) != 0:
            text += (
                " Most likely the system ran out of memory. Lower num_workers, prefetch_factor or "
                "batch_size, or allow more memory."
            )
        else:
            text += " Its own output may say more, and so may a run with num_workers=0."
        return RuntimeError(text)


def stuck(activity: Activity, task: Task, recipe: Recipe) -> str:
    stack = f" Its Python stack:\n{activity.stack}" if activity.stack else ""
    return f"It is waiting for {activity.label}, which is {_doing(activity, task, recipe)}.{stack}"


def _doing(activity: Activity, task: Task, recipe: Recipe) -> str:
    place = activity.place
    if place in (STARTING, IDLE):
        return "starting" if place == STARTING else "between batches"
    if recipe.is_stream:
        return (
            f"reading sample {place} of its stream" if place >= 0 else f"{_STAGES[place]} a batch"
        )
    if activity.task != task.number:
        return "finishing a batch of the epoch before"
    indices = task.indices if recipe.is_batched else [task.indices]
    if place >= 0 and isinstance(indices, Sequence) and place < len(indices):
        return f"reading index {shown(indices[place])}"
    return f"{_STAGES.get(place, 'reading')} the batch of indices {shown(indices)}"
