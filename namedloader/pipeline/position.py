"""A path of release 0.2.0."""

from ..resume.position import Opening, Position, Progress, Resumption, Run

__all__ = ["Opening", "Position", "Progress", "Resumption", "Run"]
