"""Small pictures of the images in which a survey has found something."""

from __future__ import annotations

import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batching.reader import Inspector
from ..sources.samples import Read
from ..tensor.arrays import Array, is_xarray_dataset
from ..tensor.containers import Path, leaves
from ..tensor.pickling import detached_data
from .results import Field
from .suggestions import plain_path

_SIDE, _SHORTEST_SIDE = 96, 8


class Comparison(NamedTuple):
    """A finding's image beside an ordinary one, each as a PNG file."""

    caption: str
    found: bytes
    ordinary: bytes


def is_image(field: Field) -> bool:
    longest = [most for _, most in field.sizes]
    has_plane = sum(size >= _SHORTEST_SIDE for size in longest) >= 2
    return field.dtype is not None and len(longest) in (2, 3) and has_plane


class Thumbnailer(Inspector):
    """Takes the place of collation. It gives the shrunken images of one sample, by their paths."""

    def __call__(self, read: Read) -> dict[Path, Array]:
        found = {}
        for sample in read.samples if read.error is None else ():
            for path, value in leaves(
                dict(sample.data_vars) if is_xarray_dataset(sample) else sample
            ):
                if (small := _shrunken(value)) is not None:
                    found[plain_path(path)] = small
        return found


def _shrunken(value: Any) -> Array | None:
    """Return rows, columns and three colours."""
    try:
        array = np.asarray(
            detached_data(value).float() if isinstance(value, Tensor) else value, "f"
        )
    except (TypeError, ValueError, OSError, RuntimeError):
        return None
    if array.ndim not in (2, 3) or not array.size:
        return None
    array = (
        np.moveaxis(array, int(np.argmin(array.shape)), 2) if array.ndim == 3 else array[..., None]
    )
    step = max(array.shape[:2]) / _SIDE
    rows, columns = (
        np.arange(0, size, step).astype(int).clip(0, size - 1) for size in array.shape[:2]
    )
    colours = [0, 1, 2] if array.shape[2] in (3, 4) else [array.shape[2] // 2] * 3
    small: Array = array[np.ix_(rows, columns, np.array(colours))]
    return small


def compared(caption: str, found: Array, ordinary: Array) -> Comparison:
    """Both are drawn in the ordinary image's range, so that another scale shows. NaN is magenta."""
    finite = ordinary[np.isfinite(ordinary)].astype(np.float64)
    low, width = (finite.min(), np.ptp(finite) or 1.0) if finite.size else (0.0, 1.0)
    levels = [((each - low) / width).clip(0, 1) * 255 for each in (found, ordinary)]
    pixels = [
        np.where(np.isnan(each).any(2, keepdims=True), (255, 0, 255), each) for each in levels
    ]
    return Comparison(caption, *(_png(each.astype(np.uint8)) for each in pixels))


def _png(pixels: Array) -> bytes:
    def chunk(content: bytes) -> bytes:
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">2I5B", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))
