"""A worker's answer to a task, and how that answer crosses to another process."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..collate.orders import Order
from ..sources.samples import Counts, Skipped
from ..sources.timing import Slow
from ..state.lane_position import LaneReport
from ..state.position import Changes
from ..transport.failures import SentFailure

Outcome = Literal[
    "batch",
    "spare",  # A batch that is set aside for a rank that has none.
    "failure",
    "nothing",  # Every sample was skipped.
    "end",  # Of this worker's stream.
    "death",  # Of the worker.
    "report",  # The answer to a Start.
]


class Findings(NamedTuple):
    """What the main process must compare with what the other workers have found."""

    orders: list[Order]
    stream: int | None  # A fingerprint of the first samples, which must differ from the others'.


@dataclasses.dataclass(slots=True)
class Delivery:
    """A worker's answer to a task."""

    run: int
    number: int
    worker: int
    outcome: Outcome = "batch"
    read_seconds: float = 0
    collate_seconds: float = 0
    send_seconds: float = 0
    slowest: Slow | None = None
    warnings: dict[str, str] | None = None  # Texts, by a key under which each is shown once.
    findings: Findings | None = None
    changes: Changes | None = None  # To the dataset's position, by this batch.
    is_filler: bool = False
    lane: LaneReport | None = None
    counts: Counts | None = None
    grown_bytes: int = 0  # Of the worker's private memory, if that keeps growing.
    # The fields from here on do not cross to another process as they are.
    error: BaseException | None = None
    skipped: list[Skipped] | None = None
    batch: object = None

    def header(self) -> tuple[object, ...]:
        """All but the batch, as data that always pickles."""
        if self.error is None and not self.skipped:
            return _plain_fields(self)
        where = f"in DataLoader worker process {self.worker}"
        error = None if self.error is None else SentFailure.of(self.error, where)
        skipped = [(index, SentFailure.of(why, where)) for index, why in self.skipped or ()]
        return *_plain_fields(self), error, skipped

    @classmethod
    def from_header(cls, header: Any) -> Delivery:
        delivery = cls(*header[: len(_PLAIN)])
        if len(header) > len(_PLAIN):
            error, skipped = header[len(_PLAIN) :]
            delivery.error = None if error is None else error.rebuilt()
            delivery.skipped = [Skipped(index, why.rebuilt()) for index, why in skipped]
        return delivery

    def fail(self, error: BaseException) -> None:
        if isinstance(error, StopIteration):  # The loop would take it for the epoch's end.
            cause, notes = error, " ".join(getattr(error, "__notes__", []))
            error = RuntimeError(
                f"__getitem__ or collate_fn raised StopIteration. {notes} Raise another exception "
                "there, or give next() a default."
            )
            error.__cause__ = cause
        self.outcome, self.error, self.batch = "failure", error, None


_NAMES = [field.name for field in dataclasses.fields(Delivery)]
_PLAIN = _NAMES[: _NAMES.index("error")]
_plain_fields: Callable[[Delivery], tuple[object, ...]] = operator.attrgetter(*_PLAIN)
