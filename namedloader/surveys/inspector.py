"""Takes the place of collation, so that only measures leave a worker."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Sequence
from typing import NamedTuple, cast

from torch.utils.data import get_worker_info

from ..batching.reader import Inspector
from ..collate.context import CollateError
from ..sources.samples import Read
from ..sources.status import shown
from .measure import Measure, Measurer
from .results import Finding, WorkerIndex

_LONGEST_MESSAGE = 1000


class Observation(NamedTuple):
    """Of one sample."""

    index: object  # type: ignore[assignment]
    measures: Sequence[Measure] = ()
    failure: Finding | None = None
    can_skip: bool = True  # Whether `max_skipped` would leave out that failure.
    ends_stream: bool = False


@dataclasses.dataclass
class Observations:
    """Those of one task."""

    items: list[Observation]


class SampleInspector(Inspector):
    """:param is_positional: whether indices are positions in each worker's own stream."""

    def __init__(self, is_positional: bool) -> None:
        self._is_positional, self._measurer = is_positional, Measurer()

    def __call__(self, read: Read) -> Observations:
        if read.error is not None:
            if read.before_error is None:
                raise read.error
            index = self._index(cast(range, read.before_error.indices).stop)
            read.before_error.skip_nones()
            items = self(read.before_error).items
            text = f"raises {_words(read.error)} (which ends the stream)"
            last = Observation(index, (), Finding(index, "error", (), text), False, True)
            return Observations([*items, last])
        if not isinstance(read.samples, (list, tuple)) or len(read.samples) != len(read.indices):
            raise TypeError("to be surveyed, __getitems__ must return a list with each sample.")
        items = list(map(self._observed, read.samples, map(self._index, read.indices)))
        for skipped in read.skipped or ():
            index = self._index(skipped.index)
            failure = Finding(index, "error", (), f"raises {_words(skipped.exception)}")
            if (
                failure.text
                == f"raises {CollateError.__name__}: sample {shown(skipped.index)} is None."
            ):
                failure = Finding(index, "none", (), "is None")
            items.append(Observation(index, (), failure))
        return Observations(sorted(items, key=lambda each: each.index))  # type: ignore[arg-type, return-value]

    def _index(self, index: object) -> object:
        info = get_worker_info() if self._is_positional else None
        # The samples of `Shards` and `Mix` have a subclass of int, which no other sample shares.
        if info is not None and info.num_workers > 1 and type(index) is int:
            return WorkerIndex(info.id, index)
        return index

    def _observed(self, sample: object, index: object) -> Observation:
        try:
            return Observation(index, self._measurer.of(sample))
        except Exception as error:  # A lazy image, say, is decoded only now.
            text = f"raises {_words(error)} (when its contents are read)"
            return Observation(index, (), Finding(index, "error", (), text), can_skip=False)


def _words(error: BaseException) -> str:
    """Its type and message, without the notes that the loader adds."""
    message = str(traceback.TracebackException(type(error), error, None, compact=True))
    for note in getattr(error, "__notes__", ()):  # On Python 3.10 they are in the message too.
        message = message.replace(f"\n{note}", "")
    return f"{type(error).__name__}: {message[:_LONGEST_MESSAGE]}".removesuffix(": ")
