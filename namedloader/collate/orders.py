"""Keeps the order of each field's dimensions and labels the same in all batches of a run.

No batch can be turned to an earlier batch's order, since that would make it depend on which worker
made it. So each worker reports the orders that are new to it, and the main process compares them.
"""

from __future__ import annotations

from typing import NamedTuple

# Every window of time has labels of its own, so only so many orders are remembered.
_MOST_ORDERS = 4096


class Order(NamedTuple):
    """How one sample has its dimensions, or its labels along one dimension."""

    subject: str  # Samples that agree in this must agree in `value`.
    value: str
    described: str  # Completes a sentence that begins with the sample.
    advice: str
    field: str
    sample: str

    def conflict_with(self, earlier: Order) -> str:
        return (
            f"{self.sample} {self.described}, but {earlier.sample} "
            f"{earlier.described}, so a position would mean different things in the two. "
            f"{self.advice}"
        )


class Orders:
    """The first order for each subject."""

    def __init__(self) -> None:
        self._first: dict[str, Order] = {}
        self.news: list[Order] = []  # Whoever sends them on empties this list.
        self.noted: dict[object, object] = {}  # Spares a field that is as it was in the last batch.

    def conflict(self, order: Order) -> str | None:
        """Remember the order, and say what is wrong if an earlier one differs from it."""
        first = self._first.get(order.subject)
        if first is None and len(self._first) < _MOST_ORDERS:
            self._first[order.subject] = order
            self.news.append(order)
        return None if first is None or first.value == order.value else order.conflict_with(first)
