"""Groups samples of like size into batches that stay within a total."""

from __future__ import annotations

import bisect
import dataclasses
import numbers
import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np
from torch import Tensor

from ..tensor.arrays import Array
from ..tensor.carriers import names_of
from ..tensor.containers import leaves
from ..tensor.names import validated
from .collator import NamedCollate, specs_of
from .context import CollateContext, CollateError, Destination
from .convert import Conversion
from .specs import Specs


@dataclasses.dataclass(frozen=True, eq=False)
class Budget:
    """Batch by size, in place of ``batch_size``. Samples of like size share a batch.

    :param dim: the dimension whose size counts.
    :param total: the most that a batch's number of samples times its padded size may be. If `dim`
        is in ``concat=``, the most that its sizes may add up to.
    :param sizes: each sample's size, which a map-style dataset must give.
    :param window: how many samples of a stream are measured and sorted at a time.
    """

    dim: str
    total: int
    _: KW_ONLY
    sizes: Sequence[int] | Array | Tensor | None = dataclasses.field(default=None, repr=False)
    window: int = 1000

    def __post_init__(self) -> None:
        if not isinstance(self.dim, str):
            raise TypeError(
                f"Budget takes a name first, as in Budget('time', 4096), not {self.dim!r}."
            )
        validated([self.dim], 1, known=[self.dim])
        for option in ("total", "window"):
            value = getattr(self, option)
            if not isinstance(value, numbers.Integral) or not 1 <= int(value) < 2**62:
                raise ValueError(f"Budget's {option} is a positive integer, not {value!r}.")
            object.__setattr__(self, option, int(value))


class Sizing:
    """A budget, and what the collation options make of a sample's size."""

    def __init__(self, budget: Budget, collator: NamedCollate | None) -> None:
        self.dim, self.total, self.window = budget.dim, budget.total, budget.window
        layout = None if collator is None else collator.layout
        self._adds_up = layout is not None and self.dim in layout.joined
        rule = None if layout is None else layout.rules.get(self.dim)
        self._step, self._fixed = (None, None) if rule is None else (rule.step, rule.size)
        names = None if collator is None else specs_of(collator).names
        batch_dim = None if collator is None else specs_of(collator).batch_dim
        self._specs = Specs(names, batch_dim=batch_dim, free=frozenset([self.dim]))

    def padded(self, sizes: Array) -> Array:
        if self._fixed is not None:
            return np.full_like(sizes, self._fixed)
        return -(-sizes // self._step) * self._step if self._step else sizes

    def refusal(self, index: object, size: int, padded: int) -> CollateError:
        grown = f" ({padded} once padded)" if padded != size else ""
        error = CollateError(
            f"sample {index} has size {size}{grown} along {self.dim!r}, beyond the budget of "
            f"{self.total}. Raise the budget, or shorten the sample or leave it out."
        )
        error.index = index
        return error

    def batches(self, sizes: Array, multiple: int = 1) -> tuple[Array, Array]:
        """Positions in `sizes`, largest first, and the bounds of each batch among those. The sizes
        are padded and within the budget. The number of batches is a `multiple`, if it can be."""
        spare = sizes.max(initial=0) - sizes
        # NumPy sorts narrow integers by their digits, several times as fast.
        order = np.argsort(spare.astype(np.min_scalar_type(spare.max(initial=0))), kind="stable")
        ranked = np.maximum(sizes[order], 0 if self._adds_up else 1).astype(np.int64)
        steps = (np.concatenate([[0], ranked.cumsum()]) if self._adds_up else ranked).data
        bounds, start, count = [0], 0, len(sizes)
        while start < count:
            if self._adds_up:
                start = bisect.bisect_right(steps, steps[start] + self.total, start) - 1
            else:
                start = min(start + self.total // steps[start], count)
            bounds.append(start)
        result = np.array(bounds)
        for _ in range(min(-(len(bounds) - 1) % multiple, count - (len(bounds) - 1))):
            fullest = int(np.diff(result).argmax())
            result = np.insert(result, fullest + 1, (result[fullest] + result[fullest + 1]) // 2)
        return order, result

    def grouped(
        self, samples: Sequence[object], indices: Sequence[object]
    ) -> tuple[list[list[int]], list[Exception]]:
        """For a window of a stream: the positions in each batch, and why others are in none."""
        sizes, refusals = {}, list[Exception]()
        for position, sample in enumerate(samples):
            try:
                sizes[position] = self._size_of(sample, indices[position])
            except Exception as error:
                refusals.append(error)
        places = np.array(list(sizes), np.int64)
        padded = self.padded(np.array(list(sizes.values()), np.int64))
        for at in np.flatnonzero(padded > self.total):
            refusals.append(self.refusal(indices[places[at]], sizes[places[at]], padded[at]))
        places, padded = places[padded <= self.total], padded[padded <= self.total]
        order, bounds = self.batches(padded)
        groups = [places[order[bounds[i] : bounds[i + 1]]].tolist() for i in range(len(bounds) - 1)]
        return [groups[i] for i in shuffled(len(groups), padded)], refusals

    def _size_of(self, sample: object, index: object) -> int:
        context = CollateContext(Destination.OUR_LOADER, lambda key, text: None, indices=[index])
        named = Conversion(context, keeps_types=False).of(sample, (), self._specs)
        sizes = [
            leaf.shape[names_of(leaf).index(self.dim)]
            for _, leaf in leaves(named)
            if isinstance(leaf, Tensor) and self.dim in names_of(leaf)
        ]
        if not sizes:
            raise CollateError(
                f"budget= measures {self.dim!r}, but sample {index} has no such dimension. Name it "
                "with named() or names=."
            )
        return max(sizes)


def shuffled(count: int, by: Array) -> list[int]:
    """An order that follows from `by`, so that a resumed run and every rank find the same one."""
    order: list[int] = np.random.RandomState(zlib.crc32(by.data)).permutation(count).tolist()
    return order
