"""What a worker is doing, kept where the main process can see it even after the worker's death."""

from __future__ import annotations

import reprlib
from collections.abc import MutableSequence

# Two numbers: the task's, and a place. The place is one of the stages below, or else a number of 0
# or more by which the source knows the sample that is being read.
WorkerStatus = MutableSequence[int]
TASK, PLACE = 0, 1
STARTING, IDLE, READING, COLLATING, SENDING = range(-1, -6, -1)
# In the place of a record of `Shards`, this bit says that `transform=` has that record.
TRANSFORMING = 1 << 55

_SHORT = reprlib.Repr()
_SHORT.maxlist = 64
_SHORT.maxstring = _SHORT.maxother = 300


def shown(indices: object) -> str:
    return _SHORT.repr(indices)
