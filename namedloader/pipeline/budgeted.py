"""A path of release 0.2.0."""

from ..order.budget import BudgetBatches

__all__ = ["BudgetBatches"]
