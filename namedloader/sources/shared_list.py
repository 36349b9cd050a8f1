"""A sequence that workers read without copying it.

The file holds the encoded records, and then the offset of each and of the end of the last.
"""

from __future__ import annotations

import array
import copy
import operator
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from .._torch_private import is_starting_process
from ..limits import memory_limit
from ..serialization import dumps, loads
from .encoding import Decoder, Encoded, encoded
from .shared_file import SharedFile

T = TypeVar("T")

_BOUNDS = struct.Struct("2Q")
_OFFSET_BYTES = 8
_WRITTEN_AT_ONCE = 1 << 20


class SharedList(Sequence[T]):
    """A read-only sequence in one block of memory, which workers read without copying it.

    It is indexed, sliced, compared and pickled as a tuple is. Each read gives a new copy of the
    record, and a slice is a `SharedList` over the same memory.

    :param records: any iterable of picklable values. A generator saves building a list first.
    """

    __module__ = "namedloader"

    def __init__(self, records: Iterable[T] = ()) -> None:
        if isinstance(records, Mapping):
            raise TypeError(
                "SharedList would keep only the keys of a mapping. Pass its values() or items()."
            )
        self._fill(_each_encoded(records))

    def _fill(self, records: Iterable[Encoded]) -> None:
        self._file, self._decode = SharedFile(), Decoder()
        offsets, written, waiting = array.array("Q", [0]), 0, bytearray()
        for data in records:
            waiting += data
            offsets.append(written + len(waiting))
            if len(waiting) >= _WRITTEN_AT_ONCE:
                self._write(written, waiting)
                written, waiting = offsets[-1], bytearray()
        self._write(written, waiting + offsets.tobytes())
        self._offsets_at, self._positions = offsets[-1], range(len(offsets) - 1)

    def _write(self, offset: int, data: bytearray) -> None:
        if offset + len(data) > memory_limit():  # The kernel would hand out pages to the last.
            raise MemoryError(
                f"the records take more than the {memory_limit():,} bytes that this process may "
                "use. Keep paths in the SharedList, and read the data in __getitem__."
            )
        self._file.write(offset, data)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> SharedList[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | SharedList[T]:
        try:
            found = self._positions[index]
        except (IndexError, TypeError) as error:
            text = (
                str(error)
                .replace("range object", "SharedList")
                .replace("range ind", "SharedList ind")
            )
            raise type(error)(text) from None
        if isinstance(found, range):
            part = copy.copy(self)
            part._positions = found
            return part
        record: T = self._decode(self._bytes_of(found))
        return record

    def _bytes_of(self, position: int) -> Encoded:
        at = self._offsets_at + position * _OFFSET_BYTES
        start, end = _BOUNDS.unpack(os.pread(self._file.descriptor, _BOUNDS.size, at))
        return self._file.read(start, end - start)

    def __iter__(self) -> Iterator[T]:
        return map(self._decode, map(self._bytes_of, self._positions))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (SharedList, tuple)):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} records>"

    def __copy__(self) -> SharedList[T]:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, object]) -> SharedList[T]:
        return self  # Nothing in it can change.

    def __getstate__(self) -> dict[str, Any]:
        if is_starting_process():
            return vars(self)
        # A pickle may be stored, so it holds the records and not our encoding of them.
        own = ("_file", "_decode", "_offsets_at", "_positions")
        kept = {key: value for key, value in vars(self).items() if key not in own}
        return kept | {"_records": dumps(tuple(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_records" in state:
            self._fill(_each_encoded(loads(vars(self).pop("_records"))))


def _each_encoded(records: Iterable[object]) -> Iterator[Encoded]:
    return (encoded(record, "record", position) for position, record in enumerate(records))
