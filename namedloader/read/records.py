"""What passes between the loop and a worker, besides a task."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..resume.lanes import LaneReport, Lanes
from ..resume.position import Changes, SourcePosition
from ..transport.failures import SentFailure

Outcome = Literal[
    "batch",
    "failure",
    "nothing",  # Every sample was skipped.
    "end",  # Of this worker's stream.
    "death",  # Of the worker.
    "report",  # The answer to a Start.
]
Reason = Literal[
    "epoch",  # The dataset is where the position says.
    "resume",
    "restart",  # The workers before these were stopped in mid-epoch.
]


class Start(NamedTuple):
    """Tells a worker that an epoch begins, or goes on."""

    run: int  # Deliveries carry it, so that those of an abandoned epoch can be told apart.
    reason: Reason
    position: SourcePosition  # Of this worker's copy of the dataset.
    seed: int | None  # With `seed=`: this worker's own, for this epoch.
    pipe_seed: int | None  # For a DataPipe: the same in all workers of all ranks.
    epoch: int | None  # For the dataset's set_epoch, if this copy may not have heard of it.
    wants_report: bool  # Whether to answer with the position before the first batch.
    epoch_number: int = 0
    abandons_earlier: bool = False  # Whether the tasks before it need no answer.
    lanes: Lanes | None = None  # Of a corpus: those that this worker reads.


class Slow(NamedTuple):
    """A sample that took long to read."""

    index: object  # type: ignore[assignment]
    seconds: float


class Skipped(NamedTuple):
    """A sample that `max_skipped` left out, and why."""

    index: object  # type: ignore[assignment]
    exception: BaseException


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
    fingerprints: dict[str, int] | None = None  # Of what should differ between workers.
    changes: Changes | None = None  # To the dataset's position, by this batch.
    is_filler: bool = False
    lane: LaneReport | None = None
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
        self.outcome, self.error, self.batch = "failure", error, None


_NAMES = [field.name for field in dataclasses.fields(Delivery)]
_PLAIN = _NAMES[: _NAMES.index("error")]
_plain_fields: Callable[[Delivery], tuple[object, ...]] = operator.attrgetter(*_PLAIN)
