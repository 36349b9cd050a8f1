"""A path of release 0.2.0."""

from ..settings import RunOptions

__all__ = ["RunOptions"]
