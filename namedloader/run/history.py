"""What a loader remembers from one epoch to the next.

The history holds no iterator, since that would keep the iterator's workers running.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from ..collate.orders import Orders
from ..notices import warn
from ..rng.accessors import SavedAttributes
from ..rng.generators import SavedGlobalRng
from ..state.position import Position, Resumption, SourcePosition
from .rank_channel import Channel
from .stats import Stats
from .tuning import Tuner

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclasses.dataclass(slots=True)
class Progress:
    """The record of one epoch, which its iterator writes by plain assignments."""

    position: Position  # After the last batch.
    previous: Position  # Before the last batch.
    issued: SourcePosition  # The schedule has run ahead to here.
    stats: Stats
    # If this iterator turns out to be a peek: how many batches it may take as one, and the position
    # to go back to. Without that position, only the epoch's number is given back.
    peek_batches: int
    opening: Position | None
    fillers: tuple[bool, bool] = (False, False)  # Whether the last two batches were filler.
    is_interrupted: bool = False  # Whether the last `next()` was cut short.
    has_raised: bool = False
    used_at: float = dataclasses.field(default_factory=perf_counter)


class _Epoch(NamedTuple):
    progress: Progress
    owner: Callable[[], object]  # A weak reference to what lives while the epoch can go on.


class History:
    """The epochs so far, a state that has been loaded, and the choice of the next epoch."""

    def __init__(self) -> None:
        self.tuner: Tuner | None = None  # Under `num_workers="auto"`.
        self.saved_rng = SavedGlobalRng()
        self.last_epoch = -1  # The number of the latest iter().
        self.requested_epoch: int | None = None  # By `loader.set_epoch`.
        self.sampler_epochs: SavedAttributes = {}  # As they were at the latest iter() or request.
        self.frees_peeks = True  # A framework that counts the epochs itself turns this off.
        self.peeked: Position | None = None  # The start of an epoch that a peek has disturbed.
        self._may_be_peek = self._follows_peek = False  # Of the latest iter().
        self._epochs: list[_Epoch] = []  # The latest, and those that were running at its start.
        self._dropped: list[object] = []  # The references to owners, in the order of their deaths.
        self._resumption: Resumption | None = None
        self._resumed: Progress | None = None  # The epoch that began from the resumption.
        self._shown: set[str] = set()
        self._channel: Channel | None = None
        self.orders = Orders()  # Of dimensions and labels, in all batches so far.

    def __getstate__(self) -> dict[str, object]:
        current = self.current()
        epochs = [] if current is None else [_Epoch(current, type(None))]
        pending = {"_resumption": self.resumption(), "_resumed": None, "_channel": None}
        return vars(self) | pending | {"_epochs": epochs, "_dropped": []}

    def current(self) -> Progress | None:
        """Return the epoch that was used last, leaving out a peek from within a loop."""
        counted = [epoch.progress for epoch in self._epochs if not self._is_inner_peek(epoch)]
        return max(counted, key=lambda progress: progress.used_at, default=None)

    def _is_inner_peek(self, epoch: _Epoch) -> bool:
        """Whether it was dropped after its first batch at most, while an earlier loop was
        running."""
        progress, dropped = epoch.progress, self._dropped
        if epoch.owner not in dropped or not _is_short(progress):
            return False
        dropped_before = dropped[: dropped.index(epoch.owner)]
        return any(
            earlier.owner not in dropped_before and earlier.progress.position.phase != "after"
            for earlier in self._epochs[: self._epochs.index(epoch)]
        )

    def forgive_inner_peek(self) -> None:
        """Give back the epoch of a peek from within a loop. The loop's own position stands."""
        if self._may_be_peek and self._is_inner_peek(self._epochs[-1]):
            self._give_back(self._epochs[-1].progress)

    def forgive_peek(self, is_restarted: bool) -> None:
        """Before an `iter()`: if the latest iterator was only a peek, give its epoch back.

        Some programs call `next(iter(loader))` for every step. So a peek that follows another peek
        uses up its epoch. An iterator that was never asked for a batch is always free.

        :param is_restarted: whether this `iter()` takes over the latest iterator's workers.
        """
        self.forgive_inner_peek()
        if not self._may_be_peek:
            return
        progress, owner = self._epochs[-1]
        is_peek = (
            (is_restarted or owner() is None)
            and _is_short(progress)
            and not progress.is_interrupted
        )
        was_asked = progress.stats.batches > 0 or progress.has_raised
        if is_peek and not (was_asked and self._follows_peek):
            self._give_back(progress)
            self._go_back(progress)
        self._may_be_peek = False
        self._follows_peek = is_peek and (was_asked or self._follows_peek)

    def _give_back(self, progress: Progress) -> None:
        seeds, self._may_be_peek = progress.position.seeds, False
        self.last_epoch = seeds.epoch - 1
        if self.requested_epoch is None and seeds.was_set:
            self.requested_epoch = seeds.epoch

    def _go_back(self, progress: Progress) -> None:
        if (opening := progress.opening) is None:
            return
        self._resumption = self._resumed = None
        if opening.phase == "during":
            self._resumption = Resumption(opening, opening.seeds.epoch)
            return
        # Only taking a batch has shown which of a source's attributes it changes.
        sources = zip(
            (opening.order, *opening.readers),
            (progress.issued, *progress.position.readers),
            strict=False,
        )
        order, *readers = (then._replace(carried=now.carried) for then, now in sources)
        self.peeked = opening._replace(order=order, readers=tuple(readers))

    def resumption(self) -> Resumption | None:
        """A loaded position holds until an iterator has got beyond it, so that an iterator which
        fails to start can be tried again."""
        resumed = self._resumed
        if resumed is not None and (resumed.stats.batches or resumed.position.phase == "after"):
            self._resumption = self._resumed = None
        return self._resumption

    def resumes_lanes(self) -> bool:
        """Whether the next `iter()` goes on with an epoch that is read in lanes."""
        if (resumption := self.resumption()) is None or resumption.position.lanes is None:
            return False
        return self.requested_epoch in (None, resumption.position.seeds.epoch)

    def is_waiting_to_resume(self) -> bool:
        return self._resumption is not None and self._resumed is None

    def load(self, resumption: Resumption) -> None:
        self._resumption, self._resumed, self.requested_epoch = resumption, None, None
        self.peeked, self._may_be_peek, self._follows_peek = None, False, False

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
        self.last_epoch, self.sampler_epochs = last_epoch, sampler_epochs
        self.requested_epoch, self.peeked, self._may_be_peek = None, None, self.frees_peeks

    def expect_epoch(self, epoch: int) -> None:
        """Make this the next epoch, unless `set_epoch` chooses another."""
        self.last_epoch = epoch - 1

    def channel(self, group: ProcessGroup) -> Channel:
        if self._channel is None or self._channel.is_broken or self._channel.group is not group:
            self._channel = Channel(group)
        return self._channel

    def mute(self, key: str) -> None:
        self._shown.add(key)

    def refuse(self, key: str, text: str) -> None:
        if key not in self._shown:
            raise ValueError(text)

    def warn_once(self, key: str, text: str) -> None:
        if key not in self._shown:
            self._shown.add(key)
            warn(text)


def _is_short(progress: Progress) -> bool:
    return progress.stats.batches <= progress.peek_batches and progress.position.phase != "after"
