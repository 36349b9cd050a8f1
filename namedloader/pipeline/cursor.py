"""What a loader that release 0.2.0 pickled refers to. Each class unpickles as today's."""

from __future__ import annotations

from typing import Any

from ..resume.position import EpochStartState as Chance
from ..resume.version_1 import source_position

__all__ = ["Bookmark", "Chance"]


class Bookmark:
    """Unpickles as a SourcePosition."""

    def __new__(cls, *fields: Any) -> Any:
        return source_position(*fields)
