"""No workers: the loop's own thread makes each batch."""

from __future__ import annotations

from collections import deque
from typing import cast

from ..read.fetcher import Fetcher, seed_data_pipe
from ..read.recipe import Recipe
from ..read.records import Delivery, Start
from ..read.status import IDLE
from ..resume.generators import SavedGlobalRng
from ..resume.position import Task
from .inbox import Inbox
from .pool import Workers, shard_by_rank


class Inline(Workers):
    """Fetches only when it is asked to collect, since the dataset may use the global generators."""

    def __init__(self, recipe: Recipe, saved_rng: SavedGlobalRng) -> None:
        self._dataset = recipe.dataset
        tasks = self._tasks = deque[Task]()
        self._inbox = Inbox(lambda waits: tasks.popleft() if tasks else None)
        self._fetcher = Fetcher(recipe, 0, [0, IDLE], None, saved_rng, self._inbox.coming)
        self._report: Delivery | None = None

    def begin(self, starts: list[Start]) -> None:
        (start,) = starts
        seed_data_pipe(self._dataset, start.pipe_seed)
        shard_by_rank(self._dataset)
        report = self._fetcher.begin(start)
        self._report = report if start.wants_report else None

    def submit(self, worker: int, task: Task) -> None:
        self._tasks.append(task)

    def wait(self, seconds: float) -> None:
        pass

    def collect(self) -> list[Delivery]:
        report, self._report = self._report, None
        return [report or self._fetcher.fetch(cast(Task, self._inbox.next()))]

    def close(self) -> None:
        self._fetcher.close()
