"""A sample as one run of bytes, with its names, attributes and containers.

A sample with no tensor and no large array is a plain pickle. Any other is a header, its layout,
its pickle, and then each segment of its tensors at an aligned offset.
A cache on a disk keeps these bytes, so a change here needs a new `sample_store.VERSION`.
"""

from __future__ import annotations

import functools
import pickle
import struct
from typing import Any

import numpy as np

from ..errors import add_note
from ..limits import LARGE_BYTES
from ..tensor.arrays import ADDRESS_SPACE
from ..tensor.containers import Path, format_path, leaves
from ..transport.layout import new_layout_reader
from ..transport.packing import taken_apart
from ..transport.unpacking import unpack

# A zero byte, with which no pickle begins, and the sizes of the layout and the pickle.
_HEADER = struct.Struct("<xQQ")
_ALIGNMENT = 16  # That of the widest dtype, and of malloc.
_PADDING = bytes(_ALIGNMENT)

Encoded = bytes | bytearray | memoryview


def encoded(sample: object, kind: str, position: int) -> bytes | bytearray:
    """`kind` and `position` say what to call it in an error."""
    try:
        pickled, laid = taken_apart(sample)
    except Exception as error:
        path = format_path(f"{kind} {position}", _unpicklable_field(sample))
        add_note(error, f"{path} cannot be pickled, which it must be to go in shared memory.")
        raise
    if laid is None:
        return pickled
    layout = laid.layout.pickled
    parts: list[Encoded] = [_HEADER.pack(len(layout), len(pickled)), layout, pickled]
    end = _HEADER.size + len(layout) + len(pickled)
    for address, size in zip(laid.addresses, laid.layout.sizes, strict=True):
        gap = -end % _ALIGNMENT
        parts += _PADDING[:gap], ADDRESS_SPACE[address : address + size]
        end += gap + size
    return bytearray().join(parts)


def _unpicklable_field(sample: object) -> Path:
    path: Path = ()
    try:
        for path, value in leaves(sample):  # noqa: B007
            taken_apart(value)
    except Exception:
        return path
    return ()


class Decoder:
    """Builds samples from their bytes. It remembers layouts, which name classes, so each dataset
    has its own."""

    def __init__(self) -> None:
        self._read_layout = new_layout_reader()

    def __reduce__(self) -> tuple[type[Decoder], tuple[()]]:
        return Decoder, ()

    def __call__(self, data: Encoded) -> Any:
        """Large tensors keep their place in `data`, which nothing else may use afterwards."""
        if data[0]:
            return pickle.loads(data)
        memory = memoryview(data)
        layout_size, pickle_size = _HEADER.unpack_from(memory)
        start = _HEADER.size + layout_size
        layout, end = bytes(memory[_HEADER.size : start]), start + pickle_size
        blocks = range(len(self._read_layout(layout)))
        borrow = functools.partial(_segments, memory, end)
        return unpack(
            memory, start, end, layout, blocks, read_layout=self._read_layout, borrow=borrow
        )


def _segments(memory: memoryview, end: int, sizes: dict[int, int]) -> list[Any]:
    """`unpack` copies a memoryview, and builds on any other buffer."""
    places: list[Any] = []
    for size in sizes.values():
        start = end + -end % _ALIGNMENT
        place = memory[start : (end := start + size)]
        places.append(place if size < LARGE_BYTES else np.frombuffer(place, np.uint8))
    return places
