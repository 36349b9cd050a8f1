"""A dataset whose samples are made once, for all workers, ranks and epochs."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import operator
import os
import pickle
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

from torch.utils.data import Dataset, IterableDataset

from ..errors import DatasetFault
from ..foreign.inspection import Found, has_method
from ..foreign.wrappers import Wrapper
from ..limits import memory_limit
from ..ranks import global_ranks
from ..rng.seeding import global_marks
from ..state.lane_position import GOLDEN, WHOLE
from ..tensor.sameness import is_same
from . import cache_homes
from .deferred import Transforming
from .encoding import Decoder, Encoded, encoded
from .sample_store import Header, SampleStore
from .sample_work import Work, done, tried
from .shared_file import SharedFile

_DEFAULT_SHARE_OF_MEMORY = 0.25
# These samples are made twice, to see that they repeat: the first, one in so many of the rest, and
# in each process so many during which a global generator has moved.
_FIRST_CHECKED, _CHECKED_ONE_IN, _MOST_SUSPECTS = 32, 48, 32
# So many samples make up the key by which a shared cache is found.
_KEY_SAMPLES = 16
# A cache from an earlier run is compared at so many random places, or at fewer if they are slow.
_MOST_COMPARED, _FEWEST_COMPARED, _COMPARING_SECONDS = 48, 8, 2.0

_made = Counter[int]()  # For each length of dataset, how many caches this process has made.


class Cached(Transforming, Dataset[Any], Wrapper):
    """Makes each sample of a map-style `dataset` once, and keeps it for all workers and epochs.
    The ranks of one machine share the cache.

    :param path: a folder in which to keep the samples, for later runs too. By default they are
        kept in memory.
    :param limit: the most bytes to keep. Samples beyond it are made each time. In memory, it counts
        for each rank, and by default the ranks together take a quarter of the machine's or
        container's memory. On a disk there is no limit by default.
    :param transform: runs on every read, on a copy of the sample. Random augmentation goes here.
    """

    _passes_epoch_on = False  # A sample is made once, for all epochs.
    _keeps_indices = True

    def __init__(
        self,
        dataset: Any,
        *,
        path: str | os.PathLike[str] | None = None,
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
        self._length, self._limit = len(dataset), _checked_limit(limit, path is not None)
        self._folder = None if path is None else cache_homes.made_folder(path)
        self._number = _made[self._length]
        _made[self._length] += 1
        # The workers inherit this memory. It holds the samples, unless they are kept elsewhere.
        # Its note says where that is, once any worker has found out.
        self._own = SampleStore(SharedFile(), self._length)
        self._decode = Decoder()
        self._store: SampleStore | None = None
        self._is_opening = False
        self._draws = 0  # How often a global generator has moved while a sample was made.

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_store": None, "_is_opening": False}

    def _members(self) -> list[Found]:
        return [(".dataset", self.dataset)]

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        header = (self._store or self._noted_store() or self._own).header()
        held = f"{header.samples:,} of {self._length:,} samples in {header.used:,} bytes"
        return f"<Cached {type(self.dataset).__name__}: {held}>"

    def _record(self, index: SupportsIndex) -> object:
        position = self._position(index)
        if self._store is not None and (data := self._store.get(position)) is not None:
            return self._decode(data)
        return done(self._read(position), self.dataset)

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

    # ---- making samples ----

    def _read(self, position: int) -> Work[object]:
        if self._store is None and not self._is_opening:
            # Finding a shared store takes a while. Meanwhile, concurrent reads go past the cache.
            self._is_opening = self._is_shared()
            try:
                with self._own.noting():
                    self._store = self._noted_store() or (yield from self._found_store())
            finally:
                self._is_opening = False
        if self._store is not None and (data := self._store.get(position)) is not None:
            return self._decode(data)
        before = global_marks()
        if (sample := (yield position)) is None:  # A failed read may succeed next time.
            return None
        made = encoded(sample, "sample", position)
        if self._store is not None and self._store.has_room(len(made)):
            yield from self._keep(self._store, position, made, before != global_marks())
        # The dataset may still hold the sample itself.
        return sample if self.transform is None else self._decode(made)

    def _keep(self, store: SampleStore, position: int, data: Encoded, drew: bool) -> Work[None]:
        if self._is_checked(store, position, drew) and not self._holds(data, (yield position)):
            raise DatasetFault(
                f"{type(self.dataset).__name__} gave two different samples for index {position}, "
                "so a cache would repeat one of them in every epoch. Move the random part to "
                "Cached(..., transform=), which runs on every read."
            )
        store.put(position, data)

    def _is_checked(self, store: SampleStore, position: int, has_drawn: bool) -> bool:
        """Whether to make the sample twice. Another thread may have drawn, so that is no proof."""
        self._draws += has_drawn
        is_suspect = has_drawn and self._draws <= _MOST_SUSPECTS
        is_in_spread = position * GOLDEN % WHOLE < WHOLE // _CHECKED_ONE_IN
        return is_suspect or is_in_spread or store.header().samples < _FIRST_CHECKED

    def _holds(self, data: Encoded, sample: object) -> bool:
        """Whether the bytes stand for this sample. A failed read tells nothing."""
        theirs = data if sample is None else encoded(sample, "sample", 0)
        return theirs == data or is_same(self._decode(bytearray(data)), self._decode(theirs))

    # ---- finding the store ----

    def _is_shared(self) -> bool:
        """Whether other runs or ranks may use the same store."""
        return self._folder is not None or global_ranks().world_size > 1

    def _noted_store(self) -> SampleStore | None:
        if (note := self._own.read_note()) is None:
            return None
        address, key = pickle.loads(note)
        if address == self._own.file.address:
            return self._own
        if self._folder is None:
            return cache_homes.joined(address, self._length, key) or self._own
        with contextlib.suppress(FileNotFoundError):
            store = SampleStore(SharedFile(address=address), self._length, self._limit)
            return store if store.header().key == key else None  # Another run may have replaced it.
        return None

    def _found_store(self) -> Work[SampleStore]:
        store, samples = self._own, dict[int, Encoded]()
        store.update(lambda header: header._replace(limit=max(header.limit, self._limit)))
        if self._limit and self._is_shared():
            samples = yield from self._key_samples()
        if samples or self._folder is not None:
            decoded = [(at, self._decode(bytearray(data))) for at, data in samples.items()]
            key = cache_homes.key_of(self.dataset, self._length, decoded)
            if self._folder is None:
                store = cache_homes.in_memory(store, self._length, key, self._number)
            elif samples:
                store = yield from self._store_on_disk(self._folder, key)
            else:  # Nothing tells this dataset from another, so its samples are not kept.
                store.update(lambda header: header._replace(limit=0))
        self._own.write_note(pickle.dumps((store.file.address, store.header().key)))
        for position, data in samples.items():
            if store.get(position) is None and store.has_room(len(data)):
                yield from self._keep(store, position, data, False)
        return store

    def _key_samples(self) -> Work[dict[int, Encoded]]:
        """Make a fixed spread of samples, and leave out those that fail."""
        found = dict[int, Encoded]()
        for position in _spread(self._length, 0, 16 * _KEY_SAMPLES):
            if len(found) < _KEY_SAMPLES and (sample := (yield from tried(position))) is not None:
                found[position] = encoded(sample, "sample", position)
        return found

    def _store_on_disk(self, folder: str, key: str) -> Work[SampleStore]:
        while True:
            store = SampleStore(cache_homes.on_disk(folder, key), self._length, self._limit)
            if (yield from self._is_current(store)):
                store.update(_marked)
                return store
            cache_homes.discard(store.file)

    def _is_current(self, store: SampleStore) -> Work[bool]:
        """Compare other samples in each run, so that a change to a few is found in the end."""
        count = min(4 * self._length, 1 << 16) if store.header().samples else 0
        positions = _spread(self._length, secrets.randbelow(WHOLE), count)
        kept = ((at, data) for at in positions if (data := store.get(at)) is not None)
        deadline = time.monotonic() + _COMPARING_SECONDS
        for number, (position, data) in enumerate(itertools.islice(kept, _MOST_COMPARED)):
            if number >= _FEWEST_COMPARED and time.monotonic() > deadline:
                break
            sample = yield from tried(position)
            try:
                is_held = self._holds(data, sample)
            except Exception:  # The kept sample names a class that is gone.
                is_held = False
            if not is_held:
                yield from self._keep(
                    self._own, position, encoded(sample, "sample", position), True
                )
                return False
        return True


def _marked(header: Header) -> Header:
    """Give a new file a key that tells it from an earlier file of the same name."""
    return header if any(header.key) else header._replace(key=secrets.token_bytes(32))


def _spread(length: int, start: int, count: int) -> Iterator[int]:
    """Yield up to `count` different positions, of which any first few lie all over the length."""
    seen = set[int]()
    for number in range(count):
        if (position := (start + number * GOLDEN) % WHOLE * length // WHOLE) not in seen:
            seen.add(position)
            yield position


def _checked_limit(limit: float | None, is_on_disk: bool) -> int:
    most = sys.maxsize if is_on_disk else memory_limit()
    if limit is None:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return most if is_on_disk else int(most * _DEFAULT_SHARE_OF_MEMORY / ranks)
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise TypeError(f"limit must be a number of bytes, such as 8e9, but got {limit!r}.")
    if not (limit == 0 or 1 <= limit <= most):
        raise ValueError(
            f"limit must be a number of bytes up to {most:,}, but got {limit!r}. Leave it out to "
            "use a quarter of the memory, or pass path= to keep the samples on a disk."
        )
    return int(limit)
