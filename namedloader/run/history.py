"""What a loader remembers from one epoch to the next.

The history holds no iterator, since that would keep the iterator's workers running.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from ..rng.accessors import SavedAttributes
from ..rng.generators import SavedGlobalRng
from ..state.position import Position, Resumption
from ..state.stored import State
from .rank_channel import Channel
from .stats import Stats
from .tuning import Tuner

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Progress:
    """The record of one epoch, which its iterator writes by plain assignments."""

    __slots__ = ("fillers", "is_interrupted", "issued", "position", "previous", "stats", "used_at")

    def __init__(self, position: Position, stats: Stats) -> None:
        self.position = self.previous = position  # After the last batch, and before it.
        self.issued = position.order  # The schedule has run ahead to here.
        self.fillers = False, False  # Whether the last batch was filler, and the one before it.
        self.is_interrupted = False  # Whether the last `next()` was cut short.
        self.stats = stats
        self.used_at = perf_counter()


class _Epoch(NamedTuple):
    progress: Progress
    owner: Callable[[], object]  # A weak reference to what lives while the epoch can go on.


class History:
    """The epochs so far, a state that has been loaded, and the choice of the next epoch."""

    def __init__(self) -> None:
        self.tuner: Tuner | None = None  # Under `num_workers="auto"`.
        self.saved_rng = SavedGlobalRng()
        self.last_epoch = -1  # That of the latest iter().
        self.requested_epoch: int | None = None  # By `loader.set_epoch`.
        self.sampler_epochs: SavedAttributes = {}  # As they were at the latest iter() or request.
        self._epochs: list[_Epoch] = []  # The latest, and those that were running at its start.
        self._dropped: list[object] = []  # The references to owners, in the order of their deaths.
        self._resumption: Resumption | None = None
        self._loaded_state: State | None = None
        self._resumed: Progress | None = None  # The epoch that began from the resumption.
        self._shown: set[str] = set()
        self._channel: Channel | None = None

    def __getstate__(self) -> dict[str, object]:
        current = self.current()
        epochs = [] if current is None else [_Epoch(current, type(None))]
        pending = {"_resumption": self.resumption(), "_resumed": None, "_channel": None}
        return vars(self) | pending | {"_epochs": epochs, "_dropped": []}

    def current(self) -> Progress | None:
        """The epoch that was used last, unless that was a peek."""
        counted = [epoch.progress for epoch in self._epochs if not self._is_peek(epoch)]
        return max(counted, key=lambda progress: progress.used_at, default=None)

    def _is_peek(self, epoch: _Epoch) -> bool:
        """Whether it was dropped after one batch at most, while an earlier loop was running."""
        progress, dropped = epoch.progress, self._dropped
        if epoch.owner not in dropped or progress.stats.batches > 1:
            return False
        dropped_before = dropped[: dropped.index(epoch.owner)]
        return progress.position.phase != "after" and any(
            earlier.owner not in dropped_before and earlier.progress.position.phase != "after"
            for earlier in self._epochs[: self._epochs.index(epoch)]
        )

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

    def request_epoch(self, epoch: int, sampler_epochs: SavedAttributes) -> None:
        self.requested_epoch, self.sampler_epochs = epoch, sampler_epochs

    def add(
        self, progress: Progress, owner: object, last_epoch: int, sampler_epochs: SavedAttributes
    ) -> None:
        """Record an `iter()` that has succeeded."""
        if self.resumption() is not None:
            self._epochs, self._resumed = [], progress
        running = [each for each in self._epochs if each.owner() is not None]
        self._dropped.clear()
        # This callback runs no Python, so it cannot swallow a KeyboardInterrupt.
        self._epochs = [*running, _Epoch(progress, weakref.ref(owner, self._dropped.append))]
        self.last_epoch, self.sampler_epochs, self.requested_epoch = (
            last_epoch,
            sampler_epochs,
            None,
        )

    def expect_epoch(self, epoch: int) -> None:
        """Make this the next epoch, unless `set_epoch` chooses another."""
        self.last_epoch = epoch - 1

    def channel(self, group: ProcessGroup) -> Channel:
        if self._channel is None or self._channel.is_broken or self._channel.group is not group:
            self._channel = Channel(group)
        return self._channel

    def mute(self, key: str) -> None:
        self._shown.add(key)

    def warn_once(self, key: str, text: str) -> None:
        if key not in self._shown:
            self._shown.add(key)
            warnings.warn(text, stacklevel=2)
