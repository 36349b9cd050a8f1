"""What a loader remembers from one epoch to the next. It holds no iterator, which would keep that
iterator's workers running."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable
from time import perf_counter

from ..resume.accessors import Readings
from ..resume.generators import SavedGlobalRng
from ..resume.position import Position, Resumption
from ..resume.stored import State
from .stats import Stats


class Progress:
    """The record of one epoch, which its iterator writes by plain assignments."""

    __slots__ = ("drawn", "owner", "position", "previous", "stats", "used_at")

    def __init__(self, position: Position, stats: Stats, owner: object = None) -> None:
        self.position = self.previous = position  # After the last batch, and before it.
        self.drawn = position.order  # The order has run ahead to here.
        self.stats = stats
        self.used_at = -math.inf if owner is None else perf_counter()
        # The owner lives for as long as the epoch can go on.
        self.owner: Callable[[], object] = type(None) if owner is None else weakref.ref(owner)

    def __reduce__(self) -> tuple[object, ...]:
        slots = {"previous": self.previous, "drawn": self.drawn}
        return Progress, (self.position, self.stats), (None, slots)

    @property
    def is_running(self) -> bool:
        return self.position.phase != "after" and self.owner() is not None

    @property
    def is_peek(self) -> bool:
        """Whether it was dropped after one batch at most, as by `next(iter(loader))`."""
        return self.position.phase != "after" and self.owner() is None and self.stats.batches <= 1


class History:
    """The epochs so far, a state that has been loaded, and the choice of the next epoch."""

    def __init__(self) -> None:
        self.saved_rng = SavedGlobalRng()
        self.last_epoch = -1  # That of the latest iter().
        self.requested_epoch: int | None = None  # By `loader.set_epoch`.
        self.sampler_epochs: Readings = {}  # As they were at the latest iter() or request.
        self._epochs: list[Progress] = []
        self._resumption: Resumption | None = None
        self._loaded_state: State | None = None
        self._resumed: Progress | None = None  # The epoch that began from the resumption.
        self._shown: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        current = self.current()
        pending = {"_resumption": self.resumption(), "_resumed": None}
        return vars(self) | pending | {"_epochs": [] if current is None else [current]}

    def current(self) -> Progress | None:
        """The epoch that was used last. A peek does not count while a loop is running."""
        has_loop = any(progress.is_running for progress in self._epochs)
        counted = [progress for progress in self._epochs if not (has_loop and progress.is_peek)]
        return max(counted, key=lambda progress: progress.used_at, default=None)

    def resumption(self) -> Resumption | None:
        """A loaded position holds until an iterator has got beyond it, so that one which fails to
        start can be tried again."""
        resumed = self._resumed
        if resumed is not None and (resumed.stats.batches or resumed.position.phase == "after"):
            self._resumption = self._loaded_state = self._resumed = None
        return self._resumption

    def loaded_state(self) -> State | None:
        """The state as it was loaded, until `iter()` has been called."""
        return self._loaded_state if self._resumed is None else None

    def is_waiting_to_resume(self) -> bool:
        return self._resumption is not None and self._resumed is None

    def load(self, resumption: Resumption, state: State | None) -> None:
        self._resumption, self._loaded_state, self._resumed = resumption, state, None
        self.requested_epoch = None

    def request_epoch(self, epoch: int, sampler_epochs: Readings) -> None:
        self.requested_epoch, self.sampler_epochs = epoch, sampler_epochs

    def add(self, progress: Progress, last_epoch: int, sampler_epochs: Readings) -> None:
        """Record an `iter()` that has succeeded."""
        if self.resumption() is not None:
            self._epochs, self._resumed = [], progress
        self._epochs = [*(each for each in self._epochs if each.is_running), progress]
        self.last_epoch, self.sampler_epochs, self.requested_epoch = (
            last_epoch,
            sampler_epochs,
            None,
        )

    def warn_once(self, key: str, text: str) -> None:
        if key not in self._shown:
            self._shown.add(key)
            warnings.warn(text, stacklevel=2)
