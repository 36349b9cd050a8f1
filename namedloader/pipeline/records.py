"""A path of release 0.2.0."""

from ..read.records import Skipped, Slow

__all__ = ["Skipped", "Slow"]
