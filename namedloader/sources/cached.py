"""A dataset whose samples are made once, for all workers and epochs."""

from __future__ import annotations

import inspect
import numbers
import operator
import os
from collections.abc import Awaitable, Callable
from typing import Any, SupportsIndex

from torch.utils.data import Dataset, IterableDataset

from ..errors import DatasetFault
from ..foreign.inspection import Found, has_method
from ..foreign.wrappers import Wrapper
from ..limits import memory_limit
from ..rng.seeding import global_marks
from ..state.lane_position import GOLDEN, WHOLE
from ..tensor.sameness import is_same
from .deferred import Transforming
from .encoding import Decoder, Encoded, encoded
from .sample_store import SampleStore

_DEFAULT_SHARE_OF_MEMORY = 0.25
# These samples are made twice, to see that they repeat: the first, one in so many of the rest, and
# in each process so many during which a global generator has moved.
_FIRST_CHECKED, _CHECKED_ONE_IN, _MOST_SUSPECTS = 32, 48, 32


class Cached(Transforming, Dataset[Any], Wrapper):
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
        self._draws = 0  # How often a global generator has moved while a sample was made.

    def _members(self) -> list[Found]:
        return [(".dataset", self.dataset)]

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        used, count = self._store.usage()
        held = f"{count:,} of {self._length:,} samples in {used:,} bytes"
        return f"<Cached {type(self.dataset).__name__}: {held}>"

    def _record(self, index: SupportsIndex) -> object:
        position = self._position(index)
        data = self._store.get(position)
        return self._first_read(position) if data is None else self._decode(data)

    def _transformed(self, index: SupportsIndex, record: object) -> object:
        return record if self.transform is None or record is None else self.transform(record)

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

    def _first_read(self, position: int) -> object:
        before = global_marks()
        sample = self.dataset[position]
        if inspect.iscoroutine(sample):
            return self._awaited(position, sample)
        if sample is None:  # A failed read may succeed next time.
            return None
        data = encoded(sample, "sample", position)
        if self._is_checked(position, before != global_marks()):
            self._require_repeated(position, data, self.dataset[position])
        return self._kept(position, sample, data)

    async def _awaited(self, position: int, making: Awaitable[object]) -> object:
        if (sample := await making) is None:
            return None
        data = encoded(sample, "sample", position)
        if self._is_checked(position, False):
            self._require_repeated(position, data, await self.dataset[position])
        return self._kept(position, sample, data)

    def _is_checked(self, position: int, has_drawn: bool) -> bool:
        """Whether to make the sample twice. Another thread may have drawn, so that is no proof."""
        self._draws += has_drawn
        is_suspect = has_drawn and self._draws <= _MOST_SUSPECTS
        is_in_spread = position * GOLDEN % WHOLE < WHOLE // _CHECKED_ONE_IN
        return is_suspect or is_in_spread or self._store.usage()[1] < _FIRST_CHECKED

    def _require_repeated(self, position: int, data: Encoded, again: object) -> None:
        if again is not None and not self._holds(data, again):
            raise DatasetFault(
                f"{type(self.dataset).__name__} gave two different samples for index {position}, "
                "so a cache would repeat one of them in every epoch. Move the random part to "
                "Cached(..., transform=), which runs on every read."
            )

    def _holds(self, data: Encoded, sample: object) -> bool:
        theirs = encoded(sample, "sample", 0)
        return theirs == data or is_same(self._decode(bytearray(data)), self._decode(theirs))

    def _kept(self, position: int, sample: object, data: Encoded) -> object:
        self._store.put(position, data)
        # The dataset may still hold the sample itself.
        return sample if self.transform is None else self._decode(data)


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
