"""Sequences of which the collator knows more than of a list. Samples that were read by column spare
it the work of putting together again what was never taken apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..tensor.arrays import Array
from ..tensor.named_tensor import NamedTensor

OWN_TYPES = (Tensor, NamedTensor)


class Alike(list[Tensor]):
    """One field of each sample, known to have no attribute but the same names."""

    __slots__ = ()


class Stacked(Sequence[Any]):
    """One field of each sample, in a tensor that nobody else holds."""

    def __init__(self, tensor: Tensor, array: Array | None = None) -> None:
        self.tensor = tensor
        self._array = array  # Over the same memory, if the samples' fields are NumPy's.
        self._length = tensor.shape[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: Any) -> Any:
        return self.tensor[position] if self._array is None else self._array[position].copy()


class Table(Sequence[Any]):
    """Samples that are tuples, or with `keys` dicts."""

    def __init__(self, columns: list[Sequence[Any]], keys: list[str] | None = None) -> None:
        self.columns, self._keys = columns, keys

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, position: Any) -> Any:
        row = tuple([column[position] for column in self.columns])
        return row if self._keys is None else dict(zip(self._keys, row, strict=True))
