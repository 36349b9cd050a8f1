"""Notices a source that fills one buffer anew for each sample, which overwrites earlier samples."""

from __future__ import annotations

from ..errors import DatasetFault
from ..state.digests import crc_of_items


class Witness:
    """A sample that must stay as it is while the next ones are read."""

    def __init__(self, sample: object) -> None:
        self.sample, self._crc = sample, crc_of_items([sample], 0, every=True)

    def require_unchanged(self, who: str) -> None:
        if crc_of_items([self.sample], 0, every=True) != self._crc:
            raise DatasetFault(
                f"{who} has changed a sample that it gave earlier, as happens when it fills one "
                "array or dict anew each time. Make it give a copy, as in array.copy()."
            )
