"""What a source hands on: the samples of a batch, and the samples that were bad."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

from ..collate.context import CollateError
from .status import shown

T = TypeVar("T")

# A sample, the number of its source, its key in that source, and whatever its cursor needs to find
# it again. It is a plain tuple because one is made for every sample.
Item = tuple[Any, int, Any, Any]

# By source of a Mix: a batch's samples, and its elements along the packed dimension.
Counts = dict[str, tuple[int, int]]

# A task ends after this many bad samples, so that the loop can apply its limit to an endless run.
_MOST_SKIPPED_AT_ONCE = 1000


class Skipped(NamedTuple):
    """A sample that `max_skipped` left out, and why."""

    index: object  # type: ignore[assignment]
    exception: BaseException


@dataclasses.dataclass(slots=True)
class Read:
    """The samples of one batch, or the one sample of a loader that does no batching."""

    samples: Any  # A sequence, unless the dataset's __getitems__ returns something else.
    indices: Sequence[object]
    skipped: list[Skipped] | None = None
    error: Exception | None = None
    # What the dataset raised, by position. None stands among the samples at those positions.
    failures: dict[int, Exception] | None = None
    # If the error has ended a stream: what was read before it. Its indices are a range.
    before_error: Read | None = None

    def skip(self, failures: Mapping[int, Exception]) -> None:
        """Leave out the samples at these positions."""
        if failures:
            samples, indices = list(self.samples), list(self.indices)
            gone = [Skipped(indices[at], failures[at]) for at in sorted(failures)]
            self.skipped = [*(self.skipped or ()), *gone]
            self.samples = [each for at, each in enumerate(samples) if at not in failures]
            self.indices = [each for at, each in enumerate(indices) if at not in failures]

    def skip_nones(self) -> None:
        """Leave out the samples that failed, and those that the dataset gave as None."""
        failures = self.failures or {}
        nones = [at for at, sample in enumerate(self.samples) if sample is None]
        self.skip({at: failures.get(at) or is_none(self.indices[at]) for at in nones})


def is_none(index: object) -> CollateError:
    error = CollateError(f"sample {shown(index)} is None.")
    error.index = index
    return error


class LazyIndices(Sequence[object], Generic[T]):
    """The indices of some samples, each made only if an error or `index=` asks for it."""

    def __init__(self, index_of: Callable[[T], object], keys: Sequence[T]) -> None:
        self._index_of, self.keys = index_of, keys

    def __len__(self) -> int:
        return len(self.keys)

    @overload
    def __getitem__(self, at: int) -> object: ...
    @overload
    def __getitem__(self, at: slice) -> list[object]: ...
    def __getitem__(self, at: int | slice) -> object:
        keys, index_of = self.keys, self._index_of
        return list(map(index_of, keys[at])) if isinstance(at, slice) else index_of(keys[at])


@dataclasses.dataclass(slots=True)
class Batch:
    """The samples of one batch of a sequential source."""

    items: Sequence[Item]  # Only the lanes of a corpus need these.
    samples: list[object]
    indices: Sequence[object]
    sizes: Sequence[int] = ()  # Along the packed dimension.
    continued: int = 0  # How many of the first items began in an earlier batch.


class EndOfTask(Exception):
    """Ends a task that has no batch yet. The next task goes on after the bad sample."""

    def __init__(self, read: Read) -> None:
        self.read = read


class Cursor:
    """Gives the samples of a sequential source in order, and collects the bad ones."""

    has_ended = False

    def __init__(self, may_skip: bool) -> None:
        self.may_skip = may_skip
        self.skipped: list[Skipped] = []  # Whoever makes a batch takes these with it.

    def next(self) -> Item | None:
        """Return the next good sample, or None at the end."""
        raise NotImplementedError

    def take(self, items: list[Item], count: int) -> None:
        """Append the next `count` samples. There are fewer only at the end."""
        items.extend(itertools.islice(iter(self.next, None), count))

    def next_batch(self, items: list[Item], count: int) -> Batch:
        """Return a batch of these items and the next `count` samples."""
        self.take(items, count)
        return self.batch_of(items)

    def batch_of(self, items: list[Item]) -> Batch:
        return Batch(items, [item[0] for item in items], self.indices_of(items))

    def index_of(self, item: Item) -> object:
        raise NotImplementedError

    def indices_of(self, items: list[Item]) -> Sequence[object]:
        return LazyIndices(self.index_of, items)

    def reject(self, index: object, error: Exception) -> None:
        """Leave out a bad sample. Unless samples may be skipped, its error ends the task."""
        if not self.may_skip:
            raise EndOfTask(Read((), (), error=error))
        self.skipped.append(Skipped(index, error))
        if len(self.skipped) >= _MOST_SKIPPED_AT_ONCE:
            raise EndOfTask(Read((), ()))
