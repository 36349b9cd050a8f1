"""What a loader that release 0.2.0 pickled refers to. Each class unpickles as today's."""

from __future__ import annotations

from typing import Any

from ..resume import position, version_1
from ..resume.position import EpochSeeds as Opening
from ..run import history
from ..run.stats import Stats

__all__ = ["Opening", "Position", "Progress", "Resumption", "Run"]


class Position:
    """Unpickles as a Position of today."""

    def __new__(cls, *fields: Any) -> Any:
        seeds, phase, order, _, ahead, readers, turn, batches, skipped, readings = fields
        found = position.Position(
            seeds, phase, order, ahead, readers, batches, skipped, (), readings
        )
        return version_1.converted(found, turn)


class Resumption:
    """Unpickles as a Resumption of today."""

    def __new__(cls, found: position.Position, is_own_rank: bool, checksum: int | None) -> Any:
        return position.Resumption(found, found.seeds.epoch, is_own_rank, checksum)


class Progress:
    """Holds the attributes that `Run` takes over."""

    position: position.Position
    stats: Stats


class Run(history.History):
    """Unpickles as a History."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        history.History.__init__(self)
        self.saved_rng, self._shown, old = state["stand_in"], state["_shown"], state["progress"]
        if old is not None:
            self.add(history.Progress(old.position, old.stats), old, old.position.seeds.epoch, {})
        if state["resumption"] is not None:
            self.load(state["resumption"], None)
        self.__class__ = history.History  # type: ignore[assignment]
