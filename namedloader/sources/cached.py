"""A dataset whose samples are made once, for all workers and epochs."""

from __future__ import annotations

import inspect
import numbers
import operator
import os
from collections.abc import Awaitable, Callable
from typing import Any, SupportsIndex

from torch.utils.data import Dataset, IterableDataset

from ..foreign.inspection import Found, has_method
from ..foreign.wrappers import Wrapper
from ..limits import memory_limit
from ..notices import notify
from .draw_watch import DrawWatch, States, Suspect, drawn_from
from .encoding import Decoder, Encoded, encoded
from .sample_store import SampleStore

_DEFAULT_SHARE_OF_MEMORY = 0.25


class Cached(Dataset[Any], Wrapper):
    """Makes each sample of a map-style `dataset` once, and keeps it for all workers and epochs.

    :param limit: the most bytes to keep. Samples beyond it are made each time. The default is a
        quarter of the machine's or container's memory, divided among its ranks.
    :param transform: runs on every read, on a copy of the sample. Random augmentation goes here.
    """

    _passes_epoch_on = False  # A sample is made once, for all epochs.
    _keeps_indices = True

    def __init__(
        self,
        dataset: Any,
        *,
        limit: float | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        is_indexed = has_method(dataset, "__getitem__") and has_method(dataset, "__len__")
        if isinstance(dataset, IterableDataset) or not is_indexed:
            raise TypeError(
                "Cached needs a map-style dataset, with __getitem__ and __len__, but got "
                f"{type(dataset).__name__}."
            )
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transform must be one function of a sample, but got {type(transform).__name__}."
            )
        self.dataset, self.transform = dataset, transform
        self._length = len(dataset)
        self._store = SampleStore(self._length, _checked_limit(limit))
        self._decode = Decoder()
        self._draws = DrawWatch()

    def _members(self) -> list[Found]:
        return [(".dataset", self.dataset)]

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        used, count = self._store.usage()
        held = f"{count:,} of {self._length:,} samples in {used:,} bytes"
        return f"<Cached {type(self.dataset).__name__}: {held}>"

    def __getitem__(self, index: SupportsIndex) -> Any:
        position = self._position(index)
        data = self._store.get(position)
        if data is None:
            return self._first_read(position)
        sample = self._decode(data)
        return sample if self.transform is None else self.transform(sample)

    def _position(self, index: SupportsIndex) -> int:
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(
                f"Cached takes one integer as an index, but got {type(index).__name__}."
            ) from None
        if not -self._length <= position < self._length:
            raise IndexError(f"index {position} is out of range for {self._length} samples.")
        return position % self._length

    def _first_read(self, position: int) -> Any:
        before = self._draws.states(self.dataset)
        sample = self.dataset[position]
        if inspect.iscoroutine(sample):
            return self._awaited(position, sample, before)
        data = encoded(sample, "sample", position)
        if suspect := drawn_from(self.dataset, before):
            again = sample if suspect.is_sure else self.dataset[position]
            self._judge(suspect, position, data, again)
        return self._kept(position, sample, data)

    async def _awaited(self, position: int, making: Awaitable[object], before: States) -> Any:
        sample = await making
        data = encoded(sample, "sample", position)
        if suspect := drawn_from(self.dataset, before):
            again = sample if suspect.is_sure else await self.dataset[position]
            self._judge(suspect, position, data, again)
        return self._kept(position, sample, data)

    def _judge(self, suspect: Suspect, position: int, data: Encoded, again: object) -> None:
        if suspect.is_sure or encoded(again, "sample", position) != data:
            self._draws.stop()
            if self._store.claim_warning():
                notify(
                    f"{type(self.dataset).__name__} draws random numbers from {suspect.name} while "
                    "it is being cached, so every epoch repeats the first one's. Move the random "
                    "part to Cached(..., transform=), which runs on every read."
                )

    def _kept(self, position: int, sample: object, data: Encoded) -> Any:
        if sample is None:  # It stands for a read that failed, which may succeed next time.
            return None
        self._store.put(position, data)
        # The dataset may still hold the sample itself.
        return sample if self.transform is None else self.transform(self._decode(data))


def _checked_limit(limit: float | None) -> int:
    if limit is None:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return int(memory_limit() * _DEFAULT_SHARE_OF_MEMORY / ranks)
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise TypeError(f"limit must be a number of bytes, such as 8e9, but got {limit!r}.")
    if not (limit == 0 or 1 <= limit <= memory_limit()):
        raise ValueError(
            f"limit must be a number of bytes up to the {memory_limit():,} that this process may "
            f"use, but got {limit!r}. Leave it out to use a quarter of them."
        )
    return int(limit)
