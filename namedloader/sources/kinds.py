"""What the rest of the loader may know about each kind of source, without asking for its kind."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..collate.pack import Pack
from ..foreign.inspection import Stateful, is_stateful
from ..foreign.wrappers import behind_subsets, state_holder, with_members
from ..ranks import ALONE, Ranks
from ..state.own_state import own_state
from ..state.position import SourcePosition, Task
from .corpus import Corpus
from .records import Records
from .rows import is_listed
from .status import COLLATING, IDLE, READING, SENDING, STARTING, shown

_STAGES = {READING: "reading", COLLATING: "collating", SENDING: "sending"}


@dataclass(frozen=True)
class Source:
    """A dataset and the options for reading it. Each worker process gets a copy."""

    dataset: Any  # Whatever DataLoader takes: anything that can be indexed, or an IterableDataset.
    concurrent_reads: int = 0
    is_read_ahead: bool = False  # A framework takes each batch from this process one step early.
    pipe_ranks: Ranks = ALONE  # The ranks among which a DataPipe divides itself.

    #: Whether a task names its samples, so that any batch can be made without those before it.
    is_indexed: ClassVar[bool] = False
    #: Whether the dataset, and not the loader, decides what each rank and worker gets.
    divides_itself: ClassVar[bool] = False
    #: Whether the tasks are those that the loader's `batch_sampler` or `sampler` gives.
    follows_sampler: ClassVar[bool] = False
    #: What `batch_size` counts.
    item_name: ClassVar[str] = "sample"

    @functools.cached_property
    def state_holder(self) -> Stateful | None:
        return state_holder(self.dataset)

    @functools.cached_property
    def file_digests(self) -> dict[str, str]:
        """For each `Records` within the dataset, by the way to it, a digest of its files."""
        found = with_members("dataset", self.dataset)
        return {path: each._digest() for path, each in found if isinstance(each, Records)}

    @property
    def has_position(self) -> bool:
        """Whether a copy of the source remembers what it has read."""
        return not self.is_indexed or self.state_holder is not None

    @functools.cached_property
    def overlaps_batches(self) -> bool:
        """Whether the reads of a task begin before the tasks ahead of it are done."""
        # A dataset's own state must not include the reads of a later batch.
        return self.concurrent_reads > 0 and not self.has_position

    @property
    def dataset_to_seed(self) -> object:
        """The dataset whose own generators are seeded for each batch, or None."""
        return self.dataset

    @property
    def repeated_samples(self) -> int:
        """If an epoch may read a sample more than once, how many different samples there are."""
        return 0

    def max_broken(self, name: str) -> int:
        """How many files of this source of a corpus may fail part-way."""
        return 0

    def present_position(self) -> SourcePosition | None:
        """Ask a dataset that is read in this process for its own state, if it has one."""
        state = own_state(1, source=self.state_holder)
        return None if state is None else SourcePosition(1).with_state(state)

    def keys_of(self, task: Task) -> object:
        """Return the indices that a task reads."""
        return task.indices

    def calls_for(self, task: Task) -> int:
        """How many calls of the dataset read the task's batch."""
        return 1

    def doing(self, number: int, place: int, task: Task) -> str:
        """Put a worker's status into words. `task` is the open task that it should be making."""
        if place in (STARTING, IDLE):
            return "starting" if place == STARTING else "between batches"
        others = ", and others at the same time" if self.concurrent_reads > 1 else ""
        sample = self._sample_at(number, place, task) if place >= 0 else None
        return f"reading {sample}{others}" if sample else self._doing_batch(number, place, task)

    def _sample_at(self, number: int, place: int, task: Task) -> str | None:
        raise NotImplementedError

    def _doing_batch(self, number: int, place: int, task: Task) -> str:
        return f"{_STAGES[place]} a batch"


@dataclass(frozen=True)
class IndexedSource(Source):
    """A map-style dataset whose batches a sampler chooses."""

    is_batched: bool = True
    is_indexed = True
    follows_sampler: ClassVar[bool] = True

    def calls_for(self, task: Task) -> int:
        is_one_call = bool(getattr(behind_subsets(self.dataset)[1], "__getitems__", None))
        keys = self.keys_of(task)
        return len(keys) if self.is_batched and not is_one_call and is_listed(keys) else 1

    def _sample_at(self, number: int, place: int, task: Task) -> str | None:
        indices = task.indices if self.is_batched else [task.indices]
        is_known = number == task.number and isinstance(indices, Sequence) and place < len(indices)
        return f"index {shown(indices[place])}" if is_known else None

    def _doing_batch(self, number: int, place: int, task: Task) -> str:
        if number != task.number:
            return "finishing a batch of the epoch before"
        indices = task.indices if self.is_batched else [task.indices]
        return f"{_STAGES.get(place, 'reading')} the batch of indices {shown(indices)}"


@dataclass(frozen=True, kw_only=True)
class MixSource(IndexedSource):
    """A `Mix` of map-style datasets. An index holds the number of a source, and a key in it."""

    shuffles: bool
    follows_sampler = False

    @property
    def corpus(self) -> Corpus:
        corpus: Corpus = self.dataset._corpus
        return corpus

    @property
    def repeated_samples(self) -> int:
        corpus = self.corpus
        return sum(itertools.compress(corpus.lengths, corpus.weights))

    def _sample_at(self, number: int, place: int, task: Task) -> str | None:
        indices = task.indices if self.is_batched else [task.indices]
        is_known = number == task.number and place < len(indices)
        return self.corpus.described(indices[place]) if is_known else None


@dataclass(frozen=True, kw_only=True)
class PlannedSource(IndexedSource):
    """A map-style dataset under `Pack(sizes=)`. A task names rows, each with its samples' parts."""

    pack: Pack
    shuffles: bool
    follows_sampler = False
    item_name = "row"

    @property
    def repeated_samples(self) -> int:
        return len(self.dataset)  # A sample may go on in the next batch.

    def keys_of(self, task: Task) -> object:
        return [index for row in task.indices for index, _, _ in row]

    def _sample_at(self, number: int, place: int, task: Task) -> str | None:
        if number != task.number or place >= len(task.indices):
            return None
        return f"one of the indices {shown([index for index, _, _ in task.indices[place]])}"

    def _doing_batch(self, number: int, place: int, task: Task) -> str:
        return super()._doing_batch(number, place, task._replace(indices=self.keys_of(task)))


@dataclass(frozen=True)
class StreamSource(Source):
    """A user's `IterableDataset`. Its own state can be taken only between two batches."""

    divides_itself = True

    @functools.cached_property
    def state_holder(self) -> Stateful | None:
        return self.dataset if is_stateful(self.dataset) else None

    def present_position(self) -> None:
        return None

    def _sample_at(self, number: int, place: int, task: Task) -> str:
        return f"sample {place} of its stream"


@dataclass(frozen=True, kw_only=True)
class CorpusSource(Source):
    """`Shards`, a `Mix` or a packed dataset, which the loader reads in lanes."""

    corpus: Corpus
    shuffles: bool
    seeds_reads: bool  # False in threads, which share the global generators.

    @property
    def repeated_samples(self) -> int:
        """Files are not counted, and a lane gives up by itself on a source with no good sample."""
        return sys.maxsize if self.corpus.ending.may_repeat else 0

    @property
    def dataset_to_seed(self) -> None:
        """A corpus seeds its transforms itself, for each block of samples that it reads."""
        return None

    def max_broken(self, name: str) -> int:
        return self.corpus.max_broken(name)

    def keys_of(self, task: Task) -> None:
        return None

    def _sample_at(self, number: int, place: int, task: Task) -> str:
        return self.corpus.described(place)
