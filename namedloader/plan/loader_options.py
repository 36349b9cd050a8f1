"""The arguments that our loader has beyond DataLoader's, each checked by itself."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from ..collate.budget import Budget
from ..collate.pack import Pack
from ..collate.transformed import BatchTransform
from ..ranks import RanksOption, Uneven, validated_ranks

WorkerMethod = Literal["process", "thread"]

# Each concurrent read may be a thread, and keeps two tasks in flight.
_MOST_CONCURRENT_READS = 4096
_MOST_LANES = 2**17


class Options(NamedTuple):
    """The loader keeps these apart from its attributes, which a subclass may use for other ends."""

    seed: int | None = None
    max_skipped: int = 0
    worker_method: WorkerMethod = "process"
    budget: Budget | None = None
    ranks: RanksOption = None
    uneven: Uneven = "split"
    index: str | None = None  # type: ignore[assignment]
    batch_transform: BatchTransform | None = None
    concurrent_reads: int | None = None
    pack: Pack | None = None
    lanes: int | None = None
    # These two are values of DataLoader's own arguments that DataLoader would refuse.
    shuffles_corpus: bool = False
    tunes_workers: bool = False
    # Only an integration sets the rest. Its framework may take each batch one step early.
    is_read_ahead: bool = False
    # Its sampler may only leave out the first batches of another: that sampler, and their count.
    whole_order: tuple[Iterable[Any], int] | None = None

    def chosen(self) -> dict[str, Any]:
        """Return the options that are not at their defaults."""
        defaults = self._field_defaults
        return {name: value for name, value in self._asdict().items() if value != defaults[name]}


KEYWORDS = Options._fields[: Options._fields.index("shuffles_corpus")]


def validated(options: Options) -> Options:
    seed, max_skipped, method, budget, ranks, uneven, index, _, reads, pack, lanes, *_ = options
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed= takes an integer, not {seed!r}.")
    if not isinstance(max_skipped, numbers.Integral) or max_skipped < 0:
        raise ValueError(f"max_skipped= takes a number of samples, 0 or more, not {max_skipped!r}.")
    if budget is not None and not isinstance(budget, Budget):
        raise TypeError(f"budget= takes a Budget, as in Budget('time', 4096), not {budget!r}.")
    if method not in ("process", "thread"):
        raise ValueError(f"worker_method= is 'process' or 'thread', not {method!r}.")
    if pack is not None and not isinstance(pack, Pack):
        raise TypeError(f"pack= takes a Pack, as in Pack('time', 4096), not {pack!r}.")
    if uneven not in get_args(Uneven):
        raise ValueError(f"uneven= is 'split', 'pad', 'drop' or 'keep', not {uneven!r}.")
    if index is not None and not isinstance(index, str):
        raise TypeError(f"index= takes the key of a new field, as in index='id', not {index!r}.")
    if reads is not None and (not isinstance(reads, numbers.Integral) or isinstance(reads, bool)):
        raise TypeError(f"concurrent_reads= takes a number of calls, such as 32, not {reads!r}.")
    if reads is not None and not 1 <= reads <= _MOST_CONCURRENT_READS:
        raise ValueError(
            f"concurrent_reads= is from 1 to {_MOST_CONCURRENT_READS} for each worker, not {reads}."
        )
    if lanes is not None and not (isinstance(lanes, numbers.Integral) and 0 < lanes <= _MOST_LANES):
        raise ValueError(f"lanes= is an integer from 1 to {_MOST_LANES:,}, not {lanes!r}.")
    return options._replace(
        lanes=lanes and int(lanes),
        seed=None if seed is None else int(seed),
        max_skipped=int(max_skipped),
        ranks=validated_ranks(ranks),
        concurrent_reads=reads and int(reads),
    )
