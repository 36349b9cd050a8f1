"""The parts of a survey's result."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch

from ..tensor.containers import Path
from ..tensor.names import Names

FindingKind = Literal[
    "error",
    "none",
    "missing",
    "extra",
    "type",
    "dtype",
    "dimensions",
    "names",
    "order",
    "size",
    "nan",
    "infinity",
    "values",
    "blank",
    "length",
    "labels",
    "sorted",
]


class Finding(NamedTuple):
    """One thing that is wrong with one sample."""

    #: The sample's index, as the loader gives it. It is None for a stream that is sorted.
    index: object  # type: ignore[assignment]
    #: Such as ``"error"``, ``"dtype"`` or ``"nan"``.
    kind: FindingKind
    #: The keys and positions that lead to the field. Empty for the whole sample.
    field: Path
    #: What was found, in words.
    text: str


class WorkerIndex(NamedTuple):
    """The index of a sample in a stream that several workers read."""

    worker: int
    position: int

    def __repr__(self) -> str:
        return f"{self.position} of worker {self.worker}"


@dataclasses.dataclass(frozen=True)
class Field:
    """What the samples hold at one path. The type, dtype and names are the majority's."""

    #: The name of the class.
    type: str
    #: The dtype that it has in a batch.
    dtype: torch.dtype | None
    #: With ``None`` for a dimension that has no name.
    names: Names
    #: The least and the greatest size of each dimension, or length of a string or list.
    sizes: tuple[tuple[int, int], ...]
    #: The least finite value. For complex numbers, of their magnitudes.
    low: float | None
    #: The greatest finite value.
    high: float | None
    #: How many values are NaN or infinite.
    non_finite: int
    #: How often each value occurs, for integers, bools and short strings with at most 100 values.
    classes: dict[Hashable, int] | None
    #: How many samples have the field.
    count: int
    #: A label and a count for each bar: of the classes, or else of some of the values or lengths.
    histogram: tuple[tuple[str, int], ...] = dataclasses.field(repr=False)
