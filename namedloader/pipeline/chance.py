"""What a loader that release 0.2.0 pickled refers to."""

from ..resume.generators import SavedGlobalRng as StandIn

__all__ = ["StandIn"]
