"""Reads a map-style dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

from ..errors import add_note
from ..inspection import is_stateful
from ..resume.own_state import OwnState, StateFailure, StateSchedule, own_state
from ..resume.position import SourcePosition, Task
from ..wrappers import behind_subsets, inner_indices, set_epoch_of
from .draws import GeneratorWatch
from .duplicates import Watch
from .reader import UNSEEDED, Host, Read, Reader
from .recipe import Recipe
from .records import Skipped, Start
from .stale import SizeWatch
from .status import PLACE, READING, shown
from .tables import gatherer

# A state that costs more than a small batch does is taken only now and then.
_CHEAP_STATE_SECONDS = 0.0002
_MOST_SUBSTITUTES = 100


def position_with(state: OwnState | StateFailure | None, taken: int = 0) -> SourcePosition:
    if isinstance(state, StateFailure):
        return SourcePosition(taken, state_failure=state)
    return SourcePosition(taken, state=state)


class RowReader(Reader):
    """Asks for the task's indices one by one, all at once, or by column."""

    # Only where reading runs ahead of the loop. Otherwise the dataset is asked when the loader is.
    _position: SourcePosition | None = None

    def __init__(self, recipe: Recipe, host: Host) -> None:
        super().__init__(recipe, host)
        self._size_watch: SizeWatch | None = None
        if (sizing := recipe.sizing) is not None and (sizes := sizing.sizes) is not None:
            self._size_watch = SizeWatch(sizing, sizes, host.context.warn)

    def restore(self, start: Start) -> None:
        super().restore(start)
        dataset, host = self._recipe.dataset, self._host
        self._subsets, self._base = behind_subsets(dataset)
        self._gather = gatherer(self._base) if self._recipe.collator is not None else None
        self._position, position = None, start.position
        is_elsewhere = start.reason == "resume" or (start.reason == "restart" and host.is_private)
        if is_elsewhere and position.state is not None:
            with host.saved_rng.loading_dataset():
                position.state.load_into("source", dataset)
            for task in position.unsaved_tasks():
                with self.randomness(task):
                    self.read(task)
        if start.epoch is not None:
            set_epoch_of(dataset, start.epoch)
        if (host.is_private or self._recipe.is_read_ahead) and is_stateful(dataset):
            self._schedule, self._has_read = StateSchedule(_CHEAP_STATE_SECONDS), False
            self._position = (
                position_with(own_state(0, source=dataset)) if start.wants_report else position
            )

    def snapshot(self) -> SourcePosition | None:
        if self._position is not None and self._has_read:
            taken = self._position.taken + 1
            state = self._schedule.state_if_due(taken, source=self._recipe.dataset)
            is_due = state is not None
            self._position = (
                position_with(state, taken) if is_due else self._position._replace(taken=taken)
            )
        return self._position

    def substitutes(self, task: Task) -> Iterator[Task]:
        """One sample from anywhere in the dataset, repeated. Every worker finds the same one."""
        recipe = self._recipe
        length = len(recipe.dataset) if hasattr(recipe.dataset, "__len__") else 0
        for index in [*range(0, length, 1 + length // _MOST_SUBSTITUTES), *self._last_good]:
            yield task._replace(
                indices=[index] * (recipe.batch_size or 1) if recipe.is_batched else index
            )

    def randomness(self, task: Task) -> AbstractContextManager[object]:
        if task.seed is None:
            return UNSEEDED
        indices = task.indices if self._recipe.is_batched else [task.indices]
        return self._host.seeding(task.seed, indices)

    def watch(self) -> Watch:
        return GeneratorWatch(self._recipe)

    def dataset_indices(self, read: Read) -> Sequence[object] | None:
        samples, indices = read.samples, read.indices
        is_sized = hasattr(samples, "__len__") and hasattr(indices, "__len__")
        # __getitems__ may return another number of samples than it was asked for.
        return indices if is_sized and len(samples) == len(indices) else None

    def check_batch(self, read: Read, batch: object) -> None:
        if self._size_watch is not None and self.dataset_indices(read) is not None:
            self._size_watch.after(batch, read.samples, read.indices)

    def read(self, task: Task) -> Read:
        self._has_read = True
        sizing, indices = self._recipe.sizing, task.indices
        if sizing is None or not sizing.beyond or sizing.beyond.isdisjoint(indices):
            return self._rows(indices)
        assert sizing.sizes is not None
        refusals = {i: sizing.refusal(i, sizing.sizes[i]) for i in indices if i in sizing.beyond}
        if not self._recipe.may_skip:
            return Read((), indices, error=refusals[min(refusals)])
        within = [index for index in indices if index not in refusals]
        read = self._rows(within) if within else Read((), ())
        read.skipped = [
            *(Skipped(i, refusals[i]) for i in indices if i in refusals),
            *(read.skipped or ()),
        ]
        return read

    def _rows(self, indices: Any) -> Read:
        dataset = self._recipe.dataset
        if not self._recipe.is_batched:
            return self._each(dataset, [indices], [indices])
        self._host.status[PLACE] = READING
        listed = indices if type(indices) is list else None
        keys = inner_indices(self._subsets, listed) if listed and self._subsets else listed
        if keys and self._gather and (table := self._gather(keys, self._host.context)) is not None:
            return Read(table, indices)
        if keys and not getattr(self._base, "__getitems__", None):
            return self._each(self._base, keys, indices)
        if getattr(dataset, "__getitems__", None):
            return self._together(indices)
        listed = list(indices)
        return self._each(dataset, listed, listed)

    def _each(self, dataset: Any, keys: Sequence[object], indices: Sequence[object]) -> Read:
        status = self._host.status
        samples: list[object] = []
        failures: dict[int, Exception] = {}
        stamps, is_timed = [perf_counter()], self._timed_batches > 0
        for status[PLACE], key in enumerate(keys):
            try:
                samples.append(dataset[key])
            except Exception as error:
                add_note(
                    error, f"The dataset raised this for index {shown(indices[len(samples)])}."
                )
                if not self._recipe.may_skip:
                    return Read((), indices, error=error)
                failures[len(samples)] = error
                samples.append(None)
            if is_timed:
                stamps.append(perf_counter())
        return self._finished(samples, indices, stamps, failures)

    def _together(self, indices: Any) -> Read:
        began = perf_counter()
        try:
            samples = self._recipe.dataset.__getitems__(indices)
        except Exception as error:
            return self._traced(error, self._recipe.dataset.__getitems__, indices)
        return self._given_together(samples, indices, perf_counter() - began)

    def _traced(self, error: Exception, getitems: Callable[[Any], object], indices: Any) -> Read:
        singly = self._each(_Singly(getitems), list(indices), list(indices))
        if singly.skipped or type(singly.error) is type(error):
            return singly
        add_note(error, f"The sampler had asked for {shown(indices)}.")
        return Read((), indices, error=error)

    def _given_together(self, samples: object, indices: Any, seconds: float) -> Read:
        read = Read(samples, indices, self._slowest([0.0, seconds], [indices]))
        if self._recipe.may_skip and type(samples) is list and len(samples) == len(indices):
            read.skip_nones({})
        return read


class _Singly:
    """Finds the bad sample of a batch that was asked for at once."""

    def __init__(self, getitems: Callable[[Any], object]) -> None:
        self._getitems = getitems

    def __getitem__(self, index: object) -> object:
        samples = self._getitems([index])
        if not isinstance(samples, (list, tuple)) or len(samples) != 1:
            raise TypeError("to leave out one sample, __getitems__ must return a list of samples.")
        return samples[0]
