"""What travels through the pipeline: a task on the way in, and a delivery on the way out."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..collate.budget import Sizing
from ..collate.collator import NamedCollate
from ..resume.cursor import Bookmark
from ..transport.failures import SentFailure

Outcome = Literal[
    "batch",
    "failure",
    "nothing",  # Every sample was skipped.
    "end",  # Of this worker's stream.
    "death",  # Of the worker.
]


class Recipe(NamedTuple):
    """All that a worker needs to make batches."""

    dataset: Any  # Whatever DataLoader takes: anything that can be indexed, or an IterableDataset.
    collate_fn: Callable[[Any], object]
    worker_init_fn: Callable[[int], None] | None
    collator: NamedCollate | None  # What is behind `collate_fn`, if that is all ours.
    is_stream: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    sizing: Sizing | None  # The budget of a stream.
    may_skip: bool


class Start(NamedTuple):
    """Tells a worker that an epoch begins, or goes on."""

    run: int  # Deliveries carry it, so that those of an abandoned epoch can be told apart.
    bookmark: Bookmark
    restores: bool  # Whether the dataset has yet to be brought to the bookmark.
    seed: int | None  # With `seed=`: this worker's own, for this epoch.
    pipe_seed: int | None  # For a DataPipe: the same in all workers of all ranks.


class Task(NamedTuple):
    number: int
    indices: Any  # Whatever the sampler gave. None for a stream.
    seed: int | None


class Slow(NamedTuple):
    index: object  # type: ignore[assignment]
    seconds: float


class Skipped(NamedTuple):
    index: object  # type: ignore[assignment]
    exception: BaseException


@dataclasses.dataclass(slots=True)
class Delivery:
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
    state: Bookmark | None = None  # The dataset's place after this batch.
    # The fields from here on do not cross to another process as they are.
    error: BaseException | None = None
    skipped: list[Skipped] | None = None
    batch: object = None
    indices: object = None

    def header(self) -> tuple[object, ...]:
        """All but the batch and its indices, as data that always pickles."""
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
