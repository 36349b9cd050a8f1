"""Where an epoch's time went."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable
from typing import NamedTuple

from ..schedule.ordering import Estimate
from ..sources.samples import Skipped
from ..sources.timing import MOST_SLOW, Slow
from ..workers.delivery import Delivery
from .advice import Remedies, Symptoms, advice


class SourceCounts(NamedTuple):
    """What the batches have held of one source of a `Mix`."""

    samples: int
    elements: int  # Along the packed dimension.
    share: float  # Of the elements, or without `pack=` of the samples.


@dataclasses.dataclass(repr=False)
class Stats:
    """What ``loader.stats()`` returns. Print it for a table that says what to change."""

    __module__ = "namedloader"

    #: Batches handed over.
    batches: int = 0
    #: Time that the loop spent inside ``iter()`` and ``next()``.
    wait_seconds: float = 0.0
    #: ``(index, seconds)`` of the slowest samples to read, slowest first.
    slowest: list[Slow] = dataclasses.field(default_factory=list)
    #: ``(index, exception)`` of each sample that ``max_skipped`` left out.
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    total_seconds: float = 0.0
    # Summed over the workers.
    read_seconds: float = 0.0
    collate_seconds: float = 0.0
    send_seconds: float = 0.0
    #: How many workers make the batches: under ``num_workers="auto"``, the present choice.
    workers: int = 0
    concurrent_reads: int = 0
    counts: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    is_tuned: bool = False  # Whether num_workers is "auto".
    #: For each worker whose private memory keeps growing, by how many bytes at least. Linux only.
    growing: dict[int, int] = dataclasses.field(default_factory=dict)
    #: ``(index, exception)`` of the first record that was left out of each broken file.
    broken: list[Skipped] = dataclasses.field(default_factory=list)
    # For each worker: how many records the user's `read` has given, and how many it has kept.
    reads: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    has_ended: bool = False
    remedies: Remedies = dataclasses.field(default_factory=Remedies)
    # An estimate may have to count a few files, so it is made only when somebody asks.
    estimate: Callable[[], Estimate] | None = dataclasses.field(default=None, compare=False)

    @property
    def progress(self) -> float | None:
        """The share of the epoch that has been delivered. It is exact if the loader has a length,
        estimated for ``Shards`` and ``pack=``, and None if nothing tells."""
        if self.has_ended or self.estimate is None:
            return float(self.has_ended)
        return self.estimate().progress

    @property
    def unread(self) -> dict[str, float]:
        """For each source of a ``Mix`` that has no length, an estimate of the share that this
        rank's lanes have not yet read once."""
        return {} if self.estimate is None else self.estimate().unread

    @property
    def wait_fraction(self) -> float:
        """`wait_seconds` over the time from ``iter()`` to the latest batch."""
        return min(self.wait_seconds / self.total_seconds, 1.0) if self.total_seconds else 0.0

    @property
    def sources(self) -> dict[str, SourceCounts]:
        """For each source of a ``Mix``: its ``samples``, its ``elements`` along the packed
        dimension, and its ``share`` of those, or without ``pack=`` of the samples."""
        at = int(any(elements for _, elements in self.counts.values()))
        total = sum(each[at] for each in self.counts.values()) or 1
        return {name: SourceCounts(*each, each[at] / total) for name, each in self.counts.items()}

    def copy(self) -> Stats:
        return dataclasses.replace(
            self, slowest=list(self.slowest), skipped=list(self.skipped), broken=list(self.broken)
        )

    def __reduce__(self) -> tuple[type[Stats], tuple[object, ...]]:
        # A loader that has run must still pickle, whatever exceptions it has met.
        fields = dataclasses.replace(self, skipped=[], broken=[], estimate=None)
        return Stats, tuple(vars(fields).values())

    def __repr__(self) -> str:
        if not (self.batches or self.skipped or self.broken):
            return "no batch has been loaded yet"
        stages = {
            "reading": self.read_seconds,
            "collating": self.collate_seconds,
            "sending": self.send_seconds,
        }
        work, count = sum(stages.values()) or 1.0, max(self.batches, 1)
        rows = {
            "batches": f"{self.batches:,}",
            "workers": f"{self.workers}, chosen by num_workers='auto'" * self.is_tuned,
            "waiting": f"{self.wait_seconds:.3f} s, {self.wait_fraction:.0%} of the loop's time",
            **{k: f"{1e3 * s / count:.2f} ms a batch, {s / work:.0%}" for k, s in stages.items()},
            "sources": ", ".join(
                f"{name} ({samples:,} samples, {share:.1%}{' of the packed data' * (elements > 0)})"
                for name, (samples, elements, share) in self.sources.items()
            ),
            "unread": ", ".join(
                f"{name} (about {share:.0%})"
                for name, share in (self.unread if self.has_ended and self.counts else {}).items()
                if share >= 0.005
            ),
            "memory": ", ".join(
                f"worker {worker} has grown by over {size / 1e6:,.0f} MB"
                for worker, size in sorted(self.growing.items())
            ),
            "slowest": ", ".join(f"{reprlib.repr(i)} ({1e3 * s:.2f} ms)" for i, s in self.slowest),
            "skipped": _listed(self.skipped, reprlib.repr),
            "broken": _listed(self.broken, repr),
        }
        table = [f"{label:<11}{text}" for label, text in rows.items() if text]
        read, kept = (sum(each[at] for each in self.reads.values()) for at in (0, 1))
        slowest = self.slowest[0].seconds if self.slowest else 0.0
        seen = Symptoms(
            stage=max(stages, key=stages.__getitem__),
            wait_fraction=self.wait_fraction,
            workers=self.workers,
            is_tuned=self.is_tuned,
            concurrent_reads=self.concurrent_reads,
            is_growing=bool(self.growing),
            reads_per_record=read / kept if kept else 1.0,
            slowest_in_batches=slowest * count / (self.read_seconds or 1.0),
        )
        return "\n".join([*table, *advice(seen, self.remedies)])


def _listed(skipped: list[Skipped], shown: Callable[[object], str]) -> str:
    texts = [f"{shown(index)} ({type(why).__name__})" for index, why in skipped[:MOST_SLOW]]
    return ", ".join(texts + [f"and {len(skipped) - MOST_SLOW} more"] * (len(skipped) > MOST_SLOW))


def add_delivery(stats: Stats, delivery: Delivery) -> None:
    stats.read_seconds += delivery.read_seconds
    stats.collate_seconds += delivery.collate_seconds
    stats.send_seconds += delivery.send_seconds
    if delivery.counts and delivery.outcome in ("batch", "spare"):
        before = dict.fromkeys(delivery.counts, (0, 0)) | stats.counts
        stats.counts = {
            name: (before[name][0] + samples, before[name][1] + elements)
            for name, (samples, elements) in delivery.counts.items()
        }
    if delivery.lane is not None and delivery.lane.reads[0]:
        stats.reads = stats.reads | {delivery.worker: delivery.lane.reads}
    if delivery.grown_bytes:
        stats.growing = stats.growing | {delivery.worker: delivery.grown_bytes}
    if delivery.slowest is not None:
        ranked = sorted([*stats.slowest, delivery.slowest], key=lambda slow: -slow.seconds)
        stats.slowest = ranked[:MOST_SLOW]
