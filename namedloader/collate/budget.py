"""Groups samples of like size into batches that stay within a total."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor.arrays import Array
from ..tensor.carriers import names_of
from ..tensor.containers import leaves
from ..tensor.names import validated
from . import grouping
from .by_shape import by_shape
from .collator import NamedCollate, specs_of
from .context import CollateContext, CollateError, Destination
from .convert import Conversion
from .grouping import Groups, Limits
from .specs import Specs

_LARGEST = 2**62
_LARGEST_WINDOW = 2**24
# Three samples of 0.1 fit in 0.3, also if they were stored as float32.
_ROUNDING = 1e-7


@dataclasses.dataclass(frozen=True, eq=False)
class Budget:
    """Batch by size, in place of ``batch_size``. Samples of like size share a batch.

    :param dim: the dimension whose size counts, or a tuple of them, whose sizes are multiplied.
    :param total: the most that a batch's number of samples times its padded size may be. If `dim`
        is in ``concat=``, the most that its sizes may add up to.
    :param sizes: each sample's size, or a row of them for several dimensions. A map-style dataset
        must give them. Integers count elements. Floats are in a unit of your own, such as
        seconds, and so is `total` then.
    :param window: how many samples of a stream are measured and sorted at a time.
    :param max_samples: the most samples in a batch.
    :param jitter: from 0 to 1. Sizes that differ by up to this fraction may change places in the
        sort, so that each epoch has other batches. Under ``concat=``, nothing is sorted then.
    :param balance: the number of ranks, or a multiple of it. Each run of so many batches has
        samples of like size, so that the ranks wait little for each other in a step.
    """

    dim: str | tuple[str, ...]
    total: float
    _: KW_ONLY
    sizes: Sequence[float] | Sequence[Sequence[float]] | Array | Tensor | None = dataclasses.field(
        default=None, repr=False
    )
    window: int = 1000
    # These defaults also serve pickles from before there were these options.
    max_samples: int | None = None
    jitter: float = 0.0
    balance: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.dim, list):
            vars(self)["dim"] = tuple(self.dim)
        dims = dims_of(self)
        if not dims or not all(isinstance(dim, str) for dim in dims):
            raise TypeError(
                f"Budget takes a name first, as in Budget('time', 4096), not {self.dim!r}."
            )
        validated(dims, len(dims), known=dims)
        total, jitter = self.total, self.jitter
        if not isinstance(total, numbers.Real) or not 0 < total < _LARGEST:
            raise ValueError(f"Budget's total is a positive integer or float, not {total!r}.")
        if not isinstance(jitter, numbers.Real) or isinstance(jitter, bool) or not 0 <= jitter <= 1:
            raise ValueError(f"Budget's jitter is from 0 to 1, such as 0.1, not {jitter!r}.")
        total = int(total) if isinstance(total, numbers.Integral) else float(total)
        vars(self).update(total=total, jitter=float(jitter))
        for option in ["window", "balance"] + ["max_samples"] * (self.max_samples is not None):
            value = getattr(self, option)
            if not isinstance(value, numbers.Integral) or not 1 <= int(value) < _LARGEST:
                raise ValueError(f"Budget's {option} is a positive integer, not {value!r}.")
            vars(self)[option] = int(value)
        if self.window > _LARGEST_WINDOW:
            raise ValueError(
                f"Budget's window is held in memory, so it is at most {_LARGEST_WINDOW:,} samples, "
                f"not {self.window:,}. A few thousand are enough."
            )


def dims_of(budget: Budget) -> tuple[str, ...]:
    return budget.dim if isinstance(budget.dim, tuple) else (budget.dim,)


class Sizing:
    """A budget, and what the collation options make of a sample's size.

    An array of sizes has a row for each sample, and a column for each dimension.

    :param sizes: of all samples of a map-style dataset.
    """

    def __init__(
        self, budget: Budget, collator: NamedCollate | None, sizes: Array | None = None
    ) -> None:
        self.dims, self.total, self.window = dims_of(budget), budget.total, budget.window
        self.max_samples, self.jitter, self.sizes = budget.max_samples, budget.jitter, sizes
        self.balance = budget.balance
        self.counts_elements = sizes is None or sizes.dtype.kind != "f"
        layout = None if collator is None else collator.layout
        self._adds_up = layout is not None and any(dim in layout.joined for dim in self.dims)
        rules = [None if layout is None else layout.rules.get(dim) for dim in self.dims]
        self._rules = [(None, None) if rule is None else (rule.step, rule.size) for rule in rules]
        names = None if collator is None else specs_of(collator).names
        batch_dim = None if collator is None else specs_of(collator).batch_dim
        self._specs = Specs(names, batch_dim=batch_dim, free=frozenset(self.dims))
        if self._adds_up and len(self.dims) > 1:
            raise ValueError(
                f"a Budget for {self.along} counts padded sizes, but one of those is in concat=. "
                "Pad it instead, or give the Budget that dimension alone."
            )
        if not self.counts_elements and any(size is not None for _, size in self._rules):
            raise ValueError(
                "Budget's sizes= are floats, in a unit of your own, so it cannot tell what Pad's "
                "to= costs. Give sizes= and the total in elements, as integers."
            )
        beyond = np.zeros(0) if sizes is None else self.are_beyond(self.padded(sizes))
        self.beyond: set[int] = set(np.flatnonzero(beyond).tolist())  # Indices in the dataset.

    @property
    def signature(self) -> str | None:
        """Tells budgets apart in a stored state. None if the total alone does."""
        options = {"max_samples": self.max_samples, "jitter": self.jitter}
        given = [f"{name}={value}" for name, value in options.items() if value]
        given += [f"balance={self.balance}"] if self.balance > 1 else []
        given += [f"dim={self.dims}"] if len(self.dims) > 1 else []
        return f"{float(self.total)} with {', '.join(given)}" if given else None

    @property
    def _limits(self) -> Limits:
        total = int(self.total) if self.counts_elements else self.total * (1 + _ROUNDING)
        return Limits(total, self.max_samples or _LARGEST)

    def padded(self, sizes: Array) -> Array:
        if not self.counts_elements or all(rule == (None, None) for rule in self._rules):
            return sizes
        padded = sizes.copy()
        for at, (step, size) in enumerate(self._rules):
            if size is not None:
                padded[:, at] = size
            elif step:
                padded[:, at] += -sizes[:, at] % step
        return padded

    def extents(self, sizes: Array) -> list[int]:
        """Those of the batch that these samples make."""
        # Python is quicker than NumPy for so few.
        joined = [sum(each) if self._adds_up else max(each) for each in sizes.T.tolist()]
        return [
            size if size is not None else extent + -extent % (step or 1)
            for extent, (step, size) in zip(joined, self._rules, strict=True)
        ]

    def are_beyond(self, padded: Array) -> Array:
        costs = padded[:, 0] if len(self.dims) == 1 else padded.prod(axis=1, dtype=np.float64)
        beyond: Array = costs > self._limits.total
        return beyond

    def refusal(self, index: object, sizes: Array) -> CollateError:
        padded = self.padded(sizes[None])[0]
        grown = f" ({spelled(padded)} once padded)" if (padded != sizes).any() else ""
        error = CollateError(
            f"sample {index} has size {spelled(sizes)}{grown} along {self.along}, beyond the "
            f"budget of {self.total}. Raise the budget, or shorten the sample or leave it out."
        )
        error.index = index
        return error

    @property
    def along(self) -> str:
        return " by ".join(map(repr, self.dims))

    def batches(self, padded: Array, seed: int | None = None) -> Groups:
        """Of sizes that are within the budget. With a seed, the jitter applies."""
        keys, ties, slack = padded, np.arange(len(padded)), 0.0
        if seed is not None:
            noise = np.asarray(np.random.RandomState(seed).random_sample(padded.shape))
            # The dimensions share the jitter, so that it applies to their product.
            keys = noise if self._adds_up else padded * (1 + self.jitter / len(self.dims) * noise)
            ties, slack = noise[:, 0], self.jitter / 2
        if len(self.dims) > 1:
            return by_shape(padded, keys, ties, self._limits, slack)
        cut = grouping.by_sum if self._adds_up else grouping.by_longest
        return cut(padded[:, 0], grouping.largest_first(keys[:, 0]), self._limits)

    def shuffled(self, padded: Array, groups: Groups, by: Array) -> list[int]:
        """Return the numbers of the batches, in an order that follows from `by`."""
        if self.balance == 1 or not groups.batches:
            return grouping.shuffled(groups.batches, by)
        costs = padded.prod(axis=1, dtype=np.float64)[groups.order]
        ranked = np.argsort(-np.maximum.reduceat(costs, groups.bounds[:-1]), kind="stable")
        # A run that is not full comes last, so that the others stay in line with the steps.
        runs = groups.batches // self.balance
        whole = ranked[: runs * self.balance].reshape(runs, self.balance)
        return [
            *whole[grouping.shuffled(runs, by)].ravel().tolist(),
            *ranked[whole.size :].tolist(),
        ]

    def grouped(
        self, samples: Sequence[object], indices: Sequence[object], salt: int
    ) -> tuple[list[list[int]], dict[int, Exception]]:
        """Group one sort window. Return the positions in each batch, and the error of each sample
        that cannot be measured or is beyond the budget."""
        measured, failures = {}, dict[int, Exception]()
        for position, sample in enumerate(samples):
            try:
                measured[position] = self.sizes_of(sample, indices[position])
            except Exception as error:
                failures[position] = error
        places = np.array(list(measured), np.int64)
        sizes = np.array(list(measured.values()), np.int64).reshape(-1, len(self.dims))
        padded = self.padded(sizes)
        beyond = self.are_beyond(padded)
        refusals: dict[int, Exception] = {
            at: self.refusal(indices[at], row)
            for at, row in zip(places[beyond].tolist(), sizes[beyond], strict=True)
        }
        places, padded, salt = places[~beyond], padded[~beyond], salt if self.jitter else 0
        order, bounds = self.batches(padded, grouping.crc_of(padded, salt) if self.jitter else None)
        numbers = grouping.shuffled(len(bounds) - 1, padded, salt)
        groups = [places[order[bounds[i] : bounds[i + 1]]].tolist() for i in numbers]
        return groups, failures | refusals

    def sizes_of(self, sample: object, index: object) -> list[int]:
        context = CollateContext(Destination.OUR_LOADER, indices=[index])
        sizes = self.largest_in(Conversion(context, keeps_types=False).of(sample, (), self._specs))
        if -1 in sizes:
            raise CollateError(
                f"budget= measures {self.dims[sizes.index(-1)]!r}, but sample {index} has no such "
                "dimension. Name it with named() or names=."
            )
        return sizes

    def largest_in(self, tree: object) -> list[int]:
        """The size along each dimension in any field, and -1 where no field has it."""
        sizes = [-1] * len(self.dims)
        for _, leaf in leaves(tree):
            names = names_of(leaf) if isinstance(leaf, Tensor) else ()
            for at, dim in enumerate(self.dims):
                if dim in names:
                    with subclasses_disabled():
                        sizes[at] = max(sizes[at], leaf.shape[names.index(dim)])
        return sizes


def spelled(sizes: Array) -> str:
    return " by ".join(map(str, sizes.tolist()))
