"""A path of release 0.2.0."""

from ..resume.cursor import Bookmark, Chance

__all__ = ["Bookmark", "Chance"]
