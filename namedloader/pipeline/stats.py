"""A path of release 0.2.0."""

from ..run.stats import Stats

__all__ = ["Stats"]
