"""No workers: the loop's own thread makes each batch."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator

from ..rng.generators import SavedGlobalRng
from ..sources.status import IDLE
from ..state.position import Start, Task
from .delivery import Delivery
from .fetcher import Fetcher, seed_data_pipe
from .interface import Recipe, Workers, shard_by_rank


class Inline(Workers):
    """Fetches only when it is asked to collect, since the dataset may use the global generators."""

    def __init__(self, recipe: Recipe, saved_rng: SavedGlobalRng) -> None:
        self._source = recipe.source
        self._tasks, self._unseen = deque[Task](), deque[Task]()
        self._reads_ahead = recipe.source.overlaps_batches
        coming = functools.partial(_drained, self._unseen)
        self._fetcher = Fetcher(recipe, 0, [0, IDLE], None, saved_rng, coming)
        self._report: Delivery | None = None

    def begin(self, starts: list[Start]) -> None:
        (start,) = starts
        seed_data_pipe(self._source.dataset, start.pipe_seed)
        shard_by_rank(self._source)
        report = self._fetcher.begin(start)
        self._report = report if start.wants_report else None

    def submit(self, worker: int, task: Task) -> None:
        self._tasks.append(task)
        if self._reads_ahead:
            self._unseen.append(task)

    def collect(self) -> list[Delivery]:
        report, self._report = self._report, None
        if report is not None:
            return [report]
        if len(self._unseen) == len(self._tasks):
            self._unseen.popleft()
        return [self._fetcher.fetch(self._tasks.popleft())]

    def close(self) -> None:
        self._fetcher.close()


def _drained(tasks: deque[Task]) -> Iterator[Task]:
    while tasks:
        yield tasks.popleft()
