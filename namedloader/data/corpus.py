"""A corpus: sources with weights, and the lanes that draw from them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ..collate.extra_fields import with_field
from ..errors import add_note
from ..resume.generators import derived
from ..resume.lanes import Cursor, FeedPosition, LanePosition, Plan
from ..tensor.containers import Kind, kind_of
from .division import GOLDEN, WHOLE, cuts_of, lanes_for
from .feed import Feed, Item, Unreadable
from .sources import Files, FileSource, Rows, RowSource, Source, file_order

Until = Literal["first", "all", "never"]

# A corpus has more than the fewest lanes only if each gets at least this much.
_LANE_BYTES, _LANE_FILES, _LANE_ROWS = 32 << 20, 2, 2048
_SOURCE_SHIFT = 56


class Corpus(NamedTuple):
    """What there is to read. A source that stands alone has the name ""."""

    names: tuple[str, ...]
    sources: tuple[Files | Rows, ...]
    weights: tuple[float, ...] = (1.0,)
    until: Until = "first"
    key: str | None = None

    def lane_count(self, fewest: int) -> int:
        wanted = [
            min(int(each.sizes.sum()) // _LANE_BYTES, len(each.paths) // _LANE_FILES)
            if isinstance(each, Files)
            else len(each) // _LANE_ROWS
            for each in self.sources
        ]
        return lanes_for(max(wanted), fewest)

    def plan(self, lanes: int, seed: int | None, shuffles: bool) -> Plan:
        cuts = [
            cuts_of(each.sizes[file_order(each, _seed_of(seed, name), shuffles)], lanes)
            if isinstance(each, Files)
            else tuple(-(-len(each) * lane // lanes) for lane in range(lanes + 1))
            for name, each in zip(self.names, self.sources, strict=True)
        ]
        return Plan(lanes, seed, tuple(cuts))


def _seed_of(seed: int | None, name: str) -> int | None:
    return None if seed is None else derived(seed, name)


class SampleId(int):
    """A number that no other sample of the corpus has, and that prints as where the sample is."""

    text: str

    def __repr__(self) -> str:
        return self.text


class OpenCorpus:
    """A corpus as one process reads it in one epoch.

    :param positions: those of the lanes that this process reads.
    """

    def __init__(
        self, corpus: Corpus, plan: Plan, shuffles: bool, positions: Mapping[int, LanePosition]
    ) -> None:
        self.corpus, self.seed, self.sources = corpus, plan.seed, list[Source]()
        for at, (name, each) in enumerate(zip(corpus.names, corpus.sources, strict=True)):
            cuts, seed = plan.cuts[at], _seed_of(plan.seed, name)
            cursors = {n: p.feeds[at].start if p.feeds else Cursor() for n, p in positions.items()}
            self.sources.append(
                FileSource(each, cuts, seed, shuffles, cursors)
                if isinstance(each, Files)
                else RowSource(each, cuts, seed, shuffles)
            )

    def id_of(self, source: int, spot: int) -> int:
        (number, text), name = self.sources[source].identity(spot), self.corpus.names[source]
        if isinstance(self.sources[source], FileSource):
            text = f"({text})"
        elif not name:
            return number
        sample_id = SampleId(source << _SOURCE_SHIFT | number)
        sample_id.text = f"{text} of {name!r}" if name and text[0] != "(" else text
        return sample_id

    def explained(self, unreadable: Unreadable) -> Exception:
        """The source's own exception, which now says where it was raised."""
        (error, spot), source = unreadable.failure, self.sources[unreadable.source]
        if isinstance(source, FileSource):
            text = (
                f"Raised while reading {source.identity(spot)[1]}. Mend or remove that file, or "
                "pass max_skipped= to leave out the rest of it."
            )
        else:
            text = f"The dataset raised this for index {self.id_of(unreadable.source, spot)}."
        if text not in getattr(error, "__notes__", ()):  # Lanes that share a file share its error.
            add_note(error, text)
        return error


class Lane:
    """Draws one lane's samples from the sources, by their weights.

    `held` has the samples that the position had drawn, and not yet put in a batch.
    """

    def __init__(
        self, opened: OpenCorpus, lane: int, position: LanePosition, weights: Sequence[float]
    ) -> None:
        self._corpus, self._lanes = opened.corpus, opened.sources[0].lanes
        feeds = position.feeds or (FeedPosition(),) * len(opened.sources)
        self._feeds = [Feed(s, at, lane, feeds[at]) for at, s in enumerate(opened.sources)]
        self._draws, self._phase = position.draws, derived(opened.seed, lane) % WHOLE
        tickets = list(zip(position.held_sources, position.held_ordinals, strict=True))
        found = [
            _caught_up(opened, at, feed, feeds[at], {n for source, n in tickets if source == at})
            for at, feed in enumerate(self._feeds)
        ]
        self.held = [found[source][ordinal] for source, ordinal in tickets]
        if (key := self._corpus.key) is not None:
            self.held = [_with_source(item, key, self._corpus) for item in self.held]
        totals = list(itertools.accumulate(weights))
        self._bounds = [round(total / totals[-1] * WHOLE) for total in totals]
        self._drawn_from = [f for f, weight in zip(self._feeds, weights, strict=True) if weight]
        self._is_over = self._has_ended()

    def _has_ended(self) -> bool:
        until, laps = self._corpus.until, [feed.lap for feed in self._drawn_from]
        return until != "never" and (any if until == "first" else all)(laps)

    def draw(self) -> Item | None:
        """None at the lane's end. It goes on after an `Unreadable`."""
        at = bisect.bisect(self._bounds, (self._phase + self._draws * GOLDEN) % WHOLE)
        empty_laps, key = 0, self._corpus.key
        while not self._is_over:
            if (item := self._feeds[at].draw()) is not None:
                self._draws += 1
                return item if key is None else _with_source(item, key, self._corpus)
            self._is_over, empty_laps = self._has_ended(), empty_laps + 1
            if empty_laps > self._lanes + 1:
                self._is_over = True
                raise ValueError(
                    f"the source {self._corpus.names[at]!r} has no samples, so the Mix cannot "
                    "repeat it. Remove it, or give it the weight 0."
                )
        return None

    def position(self, held: Sequence[Item]) -> LanePosition:
        _, sources, _, ordinals = zip(*held, strict=True) if held else ((),) * 4
        oldest = dict(sorted(zip(sources, ordinals, strict=True), reverse=True))
        feeds = tuple(feed.position(oldest.get(at)) for at, feed in enumerate(self._feeds))
        return LanePosition(0, False, self._draws, feeds, sources, ordinals)


def _caught_up(
    opened: OpenCorpus, at: int, feed: Feed, position: FeedPosition, held: set[int]
) -> dict[int, Item]:
    cause, fault = None, ""
    try:
        if (items := feed.catch_up(position, held)) is not None:
            return items
        last = opened.id_of(at, max(position.end.spot - 1, position.start.spot))
        fault = f"it has other samples near {last}"
    except Unreadable as unreadable:
        cause = opened.explained(unreadable)
        fault = f"sample {opened.id_of(at, unreadable.failure.spot)} raises {cause!r}"
    raise RuntimeError(
        f"the corpus has changed since the state was saved: {fault}. Give it the data that it had, "
        "or start afresh without the state."
    ) from cause


def _with_source(item: Item, key: str, corpus: Corpus) -> Item:
    """Add the field that `Mix(key=)` asks for: by its key, or else after the others."""
    sample, name = item[0], corpus.names[item[1]]
    kind = kind_of(sample)
    if sample is None:
        return item
    if kind is None or kind is Kind.SEQUENCE:
        return (*sample, name) if type(sample) is tuple else (sample, name), *item[1:]
    return with_field(sample, kind, key, name, "the Mix's key="), *item[1:]


class CorpusDataset(IterableDataset[Any]):
    """Outside a `NamedDataLoader` it has a lane for each worker, and does not shuffle."""

    _corpus: Corpus

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        number, count = (0, 1) if info is None else (info.id, info.num_workers)
        plan = self._corpus.plan(count, None, False)
        opened = OpenCorpus(self._corpus, plan, False, {number: LanePosition()})
        try:
            for item in iter(Lane(opened, number, LanePosition(), self._corpus.weights).draw, None):
                yield item[0]
        except Unreadable as unreadable:
            error = opened.explained(unreadable)
            raise error from error.__cause__


def corpus_of(dataset: object) -> Corpus | None:
    """None also for a subclass with its own `__iter__`, which makes it an ordinary stream."""
    is_ours = getattr(type(dataset), "__iter__", None) is CorpusDataset.__iter__
    return dataset._corpus if is_ours and isinstance(dataset, CorpusDataset) else None
