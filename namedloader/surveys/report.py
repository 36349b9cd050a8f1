"""What `survey` returns."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..sources.timing import Slow
from ..tensor.arrays import Array
from ..tensor.containers import Path
from . import display, html_page
from .results import Field, Finding
from .suggestions import as_code
from .thumbnails import Comparison


@dataclasses.dataclass(frozen=True, repr=False)
class Survey:
    """What :func:`survey` found. It prints as a table, and shows as HTML in a notebook."""

    #: How many samples were read, the bad ones included.
    count: int
    #: Whether reading stopped before the dataset's end.
    partial: bool
    #: Each field, by the tuple of keys and positions that leads to it.
    fields: dict[Path, Field]
    #: Everything that is wrong, in the order of the indices.
    findings: list[Finding]
    #: The indices of the samples that should not be loaded.
    bad: list[object]
    #: Keyword arguments for :class:`NamedDataLoader` that load the other samples.
    options: dict[str, Any]
    #: The mean size of a sample's arrays, numbers and strings.
    bytes_per_sample: float
    #: The mean time that the dataset took for a sample.
    seconds_per_sample: float = dataclasses.field(compare=False)
    #: ``(index, seconds)`` of the slowest samples, as in ``loader.stats()``.
    slowest: list[Slow] = dataclasses.field(compare=False)
    #: How many more findings there are, whose indices were not kept.
    unlisted: int
    _length: int | None  # Of a map-style dataset.
    _sizes: dict[str, list[Array]] = dataclasses.field(compare=False)  # In each field, by name.
    _stop: str | None  # Why it is partial.
    _unskippable: int  # How many of the bad samples `max_skipped` does not leave out.
    _images: Sequence[Comparison] = dataclasses.field(default=(), compare=False)

    def field(self, *path: Hashable) -> Field:
        """Return one of `fields`, as in ``field("image")`` or ``field("target", 0)``."""
        if path not in self.fields:
            raise KeyError(f"there is no field {path}. Choose from {list(self.fields)[:20]}.")
        return self.fields[path]

    @property
    def good(self) -> list[int]:
        """The indices that were read and are not `bad`, for a ``Subset`` of a map-style dataset."""
        if self._length is None:
            raise TypeError("a stream cannot be indexed. Leave out its bad samples as it is read.")
        bad = set(self.bad)
        return [index for index in range(self.count) if index not in bad]

    @property
    def code(self) -> str:
        """`options` as text to paste, which needs ``torch`` and ``Check`` to be imported."""
        return as_code(self.options)

    def sizes(self, *dims: str) -> Array:
        """Return each sample's size along one of the names in `options`, or a row of them for
        several, as ``Budget(sizes=)`` takes them."""
        if self._length is None:
            raise TypeError("a Budget measures a stream as it is read, and takes no sizes= for it.")
        if self.partial:
            raise ValueError("this survey is partial, and a Budget needs every sample's size.")
        if not dims or not all(isinstance(dim, str) and dim in self._sizes for dim in dims):
            raise ValueError(f"sizes() takes one or more of {list(self._sizes)}, not {dims}.")
        columns = [np.max(self._sizes[dim], axis=0) for dim in dims]
        sizes: Array = columns[0] if len(dims) == 1 else np.stack(columns, axis=1)
        return sizes

    def _page(self) -> display.Page:
        count = f"{self.count:,}"
        if self._length is not None and self.count < self._length:
            count += f" of {self._length:,}"
        heading = f"{count} sample{'s' * (count != '1')}"
        if self.count:
            heading += f", each {display.duration(self.seconds_per_sample)}"
            heading += f" and {display.amount(self.bytes_per_sample)}"
        heading += f". Partial: {self._stop}." if self.partial else "."
        notes = [f"{self.unlisted:,} more findings have no index."] if self.unlisted else []
        if self._unskippable:
            fix = (
                "filter the stream" if self._length is None else "load Subset(dataset, report.good)"
            )
            notes.append(f"max_skipped cannot leave out {self._unskippable:,} of these: {fix}.")
        return display.Page(heading, self.fields, self.findings, notes, self.code)

    def __repr__(self) -> str:
        return display.as_text(self._page())

    def _repr_html_(self) -> str:
        return html_page.fragment(self._page(), self._images)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML page, which needs no other file and no network."""
        pathlib.Path(path).write_text(html_page.document(self._repr_html_()), "utf-8")
