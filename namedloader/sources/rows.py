"""Reads the rows of a map-style dataset, for a plain loader, a Mix and `pack=` alike."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from time import perf_counter
from typing import Any, Protocol, TypeGuard

from ..errors import DatasetFault, add_note
from ..foreign.wrappers import behind_subsets, inner_indices
from .host import Host
from .refills import Witness
from .samples import Read
from .status import PLACE, READING, shown
from .tables import gatherer

Places = Iterable[int] | None

# So many samples of each epoch are watched for a dataset that overwrites them.
_WATCHED_SAMPLES = 4


def is_listed(keys: object) -> TypeGuard[Collection[object]]:
    """Whether a batch's keys can be counted and gone through, any number of times."""
    return isinstance(keys, (list, tuple, range)) or getattr(keys, "ndim", 0) > 0


class BatchReader(Protocol):
    """Reads the samples that a task names. A ticket tells the tasks apart."""

    def expect(self, ticket: Hashable, keys: Any, /, one_by_one: bool = False) -> None: ...

    def read(self, ticket: Hashable, keys: Any, /, *, one_by_one: bool = False) -> Read: ...

    def close(self) -> None: ...


class RowReader:
    """Asks the dataset for its rows one by one, all at once, or by column.

    :param goes_on: whether a row that raises is noted in `Read.failures`. Otherwise the first such
        row ends the read, as `Read.error`.
    :param by_column: whether the caller takes a `Table` in the place of a list of rows.
    """

    def __init__(self, dataset: Any, host: Host, goes_on: bool, by_column: bool = False) -> None:
        self._dataset, self._host, self._goes_on = dataset, host, goes_on
        self._subsets, self._base = behind_subsets(dataset)
        self._gather = gatherer(self._base) if by_column else None
        self._to_watch = _WATCHED_SAMPLES

    def expect(self, ticket: Hashable, keys: Any, one_by_one: bool = False) -> None:
        """Hear which keys a later `read` with this ticket will ask for."""

    def close(self) -> None:
        """Drop what has been read ahead."""

    def read(
        self,
        ticket: Hashable,
        keys: Any,
        indices: Any = None,
        places: Places = None,
        one_by_one: bool = False,
    ) -> Read:
        """Read a batch in the quickest way that the dataset allows.

        :param indices: what errors call the rows, if not by their keys.
        :param places: what the worker's status shows for the rows, if not their positions.
        :param one_by_one: whether to use `__getitem__` alone.
        """
        self._host.status[PLACE] = READING
        if self._gather and type(keys) is list and keys and not one_by_one:
            inner = inner_indices(self._subsets, keys) if self._subsets else keys
            if inner and (table := self._gather(inner, self._host.context)) is not None:
                return Read(table, keys)
        dataset, inner = self._way_to(keys, one_by_one)
        if inner is not None:
            named = keys if type(keys) is list else inner
            return self._each(dataset, inner, named if indices is None else indices, places)
        began, indices = perf_counter(), keys if indices is None else indices
        try:
            samples = dataset.__getitems__(keys)
        except Exception as error:
            return self._traced(error, keys, indices, places)
        self._host.timer.note(indices, perf_counter() - began)
        return Read(samples, indices)

    def read_each(self, ticket: Hashable, keys: list[Any], indices: Any, places: Places) -> Read:
        """Like `read`, but the samples are always a list with an entry for each key.

        A dataset's `__getitems__` may fail, or may return a whole batch in the place of its rows.
        """
        read = self.read(ticket, keys, indices, places)
        has_each_row = type(read.samples) is list and len(read.samples) == len(keys)
        return read if has_each_row else self.read(ticket, keys, indices, places, one_by_one=True)

    def _way_to(self, keys: Any, one_by_one: bool) -> tuple[Any, list[Any] | None]:
        """Return the dataset to ask and the keys for it, or None for one call of `__getitems__`."""
        if not one_by_one and getattr(self._base, "__getitems__", None):
            return self._dataset, None
        if type(keys) is not list:
            return self._dataset, list(keys)
        is_behind = self._subsets and keys and not one_by_one
        inner = inner_indices(self._subsets, keys) if is_behind else None
        return (self._dataset, keys) if inner is None else (self._base, inner)

    def _each(
        self, dataset: Any, keys: Sequence[object], indices: Sequence[object], places: Places
    ) -> Read:
        status, timer = self._host.status, self._host.timer
        samples: list[object] = []
        failures: dict[int, Exception] = {}
        stamps, is_timed = [perf_counter()], timer.timed_batches > 0
        witnesses: list[Witness] = []
        for status[PLACE], key in (
            enumerate(keys) if places is None else zip(places, keys, strict=True)
        ):
            try:
                samples.append(dataset[key])
            except Exception as error:
                note_index(error, indices[len(samples)])
                if not self._goes_on or isinstance(error, DatasetFault):
                    return Read((), indices, error=error)
                failures[len(samples)] = error
                samples.append(None)
            if is_timed:
                stamps.append(perf_counter())
                if self._to_watch > 0:
                    self._to_watch -= 1
                    witnesses.append(Witness(samples[-1]))
        for witness in witnesses:
            witness.require_unchanged("the dataset")
        timer.note_batch(stamps, indices)
        return Read(samples, indices, failures=failures)

    def _traced(self, error: Exception, keys: Any, indices: Any, places: Places) -> Read:
        """Ask for each row alone, to find the row for which `__getitems__` has raised."""
        singly = self._each(_Singly(self._get_items), list(keys), list(indices), places)
        has_gaps = self._goes_on and any(sample is None for sample in singly.samples)
        if has_gaps or type(singly.error) is type(error):
            return singly
        add_note(error, f"The sampler had asked for {shown(indices)}.")
        return Read((), indices, error=error)

    def _get_items(self, keys: Sequence[object]) -> object:
        return self._dataset.__getitems__(keys)


def note_index(error: Exception, index: object) -> None:
    add_note(error, f"The dataset raised this for index {shown(index)}.")


class _Singly:
    """Makes a dataset that only has `__getitems__` look like one that has `__getitem__`."""

    def __init__(self, getitems: Callable[[Any], object]) -> None:
        self._getitems = getitems

    def __getitem__(self, index: object) -> object:
        samples = self._getitems([index])
        if not isinstance(samples, (list, tuple)) or len(samples) != 1:
            raise TypeError("to leave out one sample, __getitems__ must return a list of samples.")
        return samples[0]
