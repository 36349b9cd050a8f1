"""What a worker is doing, kept where the main process can see it even after the worker's death."""

from __future__ import annotations

import reprlib
from collections.abc import MutableSequence, Sequence

from ..resume.position import Task
from .recipe import Recipe

# A task's number, and one of the stages below or else a sample's position in its batch or stream.
WorkerStatus = MutableSequence[int]
TASK, PLACE = 0, 1
STARTING, IDLE, READING, COLLATING, SENDING = range(-1, -6, -1)

_STAGES = {READING: "reading", COLLATING: "collating", SENDING: "sending"}
_SHORT = reprlib.Repr()
_SHORT.maxlist = 64
_SHORT.maxstring = _SHORT.maxother = 300


def shown(indices: object) -> str:
    return _SHORT.repr(indices)


def doing(number: int, place: int, task: Task, recipe: Recipe) -> str:
    """A worker's status in words. `task` is the open task that it should be working on."""
    if place in (STARTING, IDLE):
        return "starting" if place == STARTING else "between batches"
    if recipe.is_stream:
        return (
            f"reading sample {place} of its stream" if place >= 0 else f"{_STAGES[place]} a batch"
        )
    if number != task.number:
        return "finishing a batch of the epoch before"
    indices = task.indices if recipe.is_batched else [task.indices]
    if place >= 0 and isinstance(indices, Sequence) and place < len(indices):
        others = ", and others at the same time" if recipe.concurrent_reads > 1 else ""
        return f"reading index {shown(indices[place])}{others}"
    return f"{_STAGES.get(place, 'reading')} the batch of indices {shown(indices)}"
