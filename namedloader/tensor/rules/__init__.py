"""How operations propagate names, one family to a module. Importing a family fills the table."""

from . import (  # noqa: F401
    conversions,
    functional,
    indexing,
    joining,
    pointwise,
    products,
    reductions,
    shapes,
    spectral,
)
from .table import OPERATIONS, PLAIN, Operation

__all__ = ["OPERATIONS", "PLAIN", "Operation"]
