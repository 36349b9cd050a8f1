"""Parts a read from the `transform=` that follows it, so that only the read runs concurrently."""

from __future__ import annotations

import bisect
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from ..foreign.wrappers import with_members


class Deferred(NamedTuple):
    """A record, and what turns it into a sample."""

    record: object
    finish: Callable[[object], object]


class Transforming:
    """The base of our datasets that have a `transform=`."""

    transform: Callable[[Any], object] | None

    def __getitem__(self, index: Any) -> Any:
        record = self._record(index)
        if inspect.iscoroutine(record):
            return _then(record, lambda found: self._transformed(index, found))
        return self._transformed(index, record)

    def _record(self, index: Any) -> object:
        raise NotImplementedError

    def _transformed(self, index: Any, record: object) -> object:
        raise NotImplementedError


async def _then(making: Awaitable[object], step: Callable[[object], object]) -> object:
    return step(await making)


def has_transform(dataset: object) -> bool:
    members = (each for _, each in with_members("", dataset))
    return any(isinstance(each, Transforming) and each.transform for each in members)


def read_deferred(dataset: Any, index: Any) -> object:
    """Like `dataset[index]`, but with a `Deferred` where the transform can be left for later."""
    reading = getattr(type(dataset), "__getitem__", None)
    if reading is Subset.__getitem__:
        return read_deferred(dataset.dataset, dataset.indices[index])
    if reading is ConcatDataset.__getitem__ and 0 <= index < len(dataset):
        at = bisect.bisect_right(dataset.cumulative_sizes, index)
        return read_deferred(dataset.datasets[at], index - [0, *dataset.cumulative_sizes][at])
    if reading is not Transforming.__getitem__:
        return dataset[index]

    def deferred(record: object) -> Deferred:
        return Deferred(record, lambda found: dataset._transformed(index, found))

    record = dataset._record(index)
    return _then(record, deferred) if inspect.iscoroutine(record) else deferred(record)
