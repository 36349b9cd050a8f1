"""What to say when a worker is stuck or has died."""

from __future__ import annotations

import signal

from ..sources.kinds import Source
from ..state.position import Task
from .interface import Activity


class Death(Exception):
    """A worker's death, on its way to the iterator, which knows the task's indices."""

    def __init__(self, pid: int | None, exit_code: int | None, activity: Activity) -> None:
        super().__init__(pid, exit_code, activity)
        self.pid, self.exit_code, self.activity = pid, exit_code, activity

    def explained(self, task: Task, source: Source) -> str:
        code = self.exit_code or 0
        if code >= 0:
            cause = f"with exit code {code}"
        else:
            name = next((each.name for each in signal.Signals if each == -code), -code)
            cause = f"killed by signal: {signal.strsignal(-code)} ({name})"
        text = (
            f"DataLoader worker (pid {self.pid}) exited unexpectedly, {cause}, "
            f"while {source.doing(self.activity.task, self.activity.place, task)}."
        )
        if source.concurrent_reads:
            text += " Under concurrent_reads=, any read that was going on may be the cause."
        if code == -getattr(signal, "SIGKILL", 0) != 0:
            text += (
                " Most likely the system ran out of memory. Lower num_workers, prefetch_factor or "
                "batch_size, or allow more memory."
            )
        else:
            text += " Its own output may say more, and so may a run with num_workers=0."
        return text


def stuck(activity: Activity, task: Task, source: Source) -> str:
    stack = f" Its Python stack:\n{activity.stack}" if activity.stack else ""
    busy = source.doing(activity.task, activity.place, task)
    return f"It is waiting for {activity.label}, which is {busy}.{stack}"
