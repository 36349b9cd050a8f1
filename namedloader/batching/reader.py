"""The contract of a reader, which answers a worker's tasks with samples, and its options."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ..collate.budget import Sizing
from ..collate.collator import NamedCollate
from ..collate.packed import PackCollate
from ..collate.transformed import BatchTransform
from ..foreign.inspection import Found
from ..foreign.wrappers import set_epoch_of
from ..sources.host import Host
from ..sources.kinds import Source
from ..sources.samples import Counts, Cursor, Read
from ..state.lane_position import LaneReport
from ..state.own_state import StateSchedule, own_state
from ..state.position import SourcePosition, Start, Task
from .batchers import Batcher


@dataclass(frozen=True)
class Batching:
    """How a source's samples become batches. Each worker process gets a copy."""

    reader: Callable[[Any, Batching, Host], Reader]  # It takes the plan's source first.
    new_batcher: Callable[[Cursor, int], Batcher]  # An indexed source does not need one.
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    sizing: Sizing | None  # Under `budget=`.
    packing: PackCollate | None  # Under `pack=`. It is the `collator` too.
    collate_fn: Callable[[Any], object]
    collator: NamedCollate | None  # What is behind `collate_fn`, if that is entirely ours.
    batch_transform: BatchTransform | None
    index_key: str | None  # The key of the field with each row's index.
    kept_key: str | None  # The same key, if the main process must find the field to mark filler.
    max_skipped: int
    fills: bool  # Whether a batch that loses every sample becomes filler.
    must_repeat: bool  # Whether `seed=` has asked for the same batches in every run.

    @property
    def functions(self) -> list[Found]:
        """The user's code that makes a batch besides the dataset, by the name of its option."""
        own = None if self.collator is not None else self.collate_fn
        return [("collate_fn", own), ("batch_transform", self.batch_transform)]


class Inspector:
    """A `collate_fn` that is given all that was read, with the indices and the failures.

    The loader then neither raises those failures nor counts them as skipped.
    """

    def __call__(self, read: Read) -> object:
        raise NotImplementedError


class Reader:
    """Turns tasks into samples, from one copy of a source and for one epoch after another."""

    # Taking the dataset's own state may cost this much after every batch. A slower one is taken
    # less often.
    _cheap_state_seconds: float
    # This is kept only where reading runs ahead of the loop. Otherwise the loader asks the dataset
    # for its state when the loader is asked for its own.
    _position: SourcePosition | None = None
    _has_read = False

    def __init__(self, source: Source, batching: Batching, host: Host) -> None:
        self._source, self._batching, self._host = source, batching, host

    def restore(self, start: Start) -> None:
        """Begin an epoch at the start's position."""
        source, host, position = self._source, self._host, start.position
        holder = source.dataset if source.state_holder is None else source.state_holder
        is_elsewhere = start.reason == "resume" or (start.reason == "restart" and host.is_private)
        if is_elsewhere and position.state is not None:
            with host.saved_rng.loading_dataset():
                position.state.load_into("source", holder)
            for task in position.unsaved_tasks():
                with self.randomness(task):
                    self.read(task)
        if start.epoch is not None:
            set_epoch_of(source.dataset, start.epoch)
        self._position, self._has_read = None, False
        if (host.is_private or source.is_read_ahead) and source.state_holder is not None:
            self._schedule = StateSchedule(self._cheap_state_seconds)
            state = own_state(0, source=holder) if start.wants_report else None
            position = SourcePosition() if start.wants_report else position
            self._position = position if state is None else position.with_state(state)

    def read(self, task: Task) -> Read | None:
        """Return None at the end of a stream or lane."""
        raise NotImplementedError

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        """Return the context in which the task's batch is read and collated."""
        raise NotImplementedError

    def snapshot(self) -> SourcePosition | None:
        """Return the position of this copy of the dataset after the last task, if it has one."""
        if self._position is not None and self._has_read:
            taken = self._position.taken + 1
            state = self._schedule.state_if_due(taken, source=self._source.state_holder)
            later = self._position._replace(taken=taken)
            self._position = later if state is None else SourcePosition(taken).with_state(state)
        return self._position

    def lane_report(self) -> LaneReport | None:
        """Return the position of the last task's lane, if the source is read in lanes."""
        return None

    def source_counts(self, read: Read) -> Counts | None:
        """Return what the last task's batch holds of each source, if there are several."""
        return None

    def close(self) -> None:
        """Drop what has been read ahead."""

    def substitutes(self, task: Task) -> Iterator[Task]:
        """Yield tasks to try for filler, once every sample of this task has been skipped."""
        return iter(())

    def check_batch(self, read: Read, batch: object) -> None:
        """Report the bad samples that only the collated batch shows."""

    def dataset_indices(self, read: Read) -> Sequence[object] | None:
        """Return what errors call each sample, or None to call it by its position in the batch."""
        return read.indices
