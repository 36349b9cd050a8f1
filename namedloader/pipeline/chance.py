"""A path of release 0.2.0."""

from ..resume.accessors import StandIn

__all__ = ["StandIn"]
