"""Groups samples of similar shape, where a batch is padded along several dimensions."""

from __future__ import annotations

import numpy as np

from ..tensor.arrays import Array
from .grouping import Groups, Limits, rooms_for

# Samples with less padding than this among them are as good as equal.
_SLIGHT_PADDING = 0.02
# What a place that stays empty in a batch costs, beside one that is filled with padding.
_EMPTY_WEIGHT = 0.3


def by_shape(sizes: Array, keys: Array, ties: Array, limits: Limits, slack: float) -> Groups:
    """Cuts the samples in two along one dimension's `keys`, and so on while that saves padding.
    Each part then fills batches of its own, the largest part first.

    :param ties: what orders the samples within a part.
    :param slack: the padding that the noise in the keys makes it useless to save.
    """
    sizes = sizes.astype(np.float64)
    areas = sizes.prod(axis=1)
    # From this order on, the parts depend on the keys alone, and so does the number of batches.
    waiting, parts = [np.lexsort(keys.T)] if len(sizes) else [], []
    while waiting:
        part = waiting.pop()
        box = sizes.take(part, axis=0).max(axis=0).prod()
        is_tight = areas[part].sum() >= (1 - _SLIGHT_PADDING - slack) * box * len(part)
        if halves := None if is_tight else _best_cut(part, sizes, keys, limits):
            waiting += halves
        else:
            parts.append((box, part))
    parts.sort(key=lambda each: -each[0])
    rooms = rooms_for(np.array([box for box, _ in parts], np.float64), limits).tolist()
    bounds, orders = [0], [np.zeros(0, np.int64)]
    for (_, part), room in zip(parts, rooms, strict=True):
        start, count = bounds[-1], -(-len(part) // room)
        bounds += [start + len(part) * (k + 1) // count for k in range(count)]
        orders.append(part[np.argsort(ties[part])])
    return Groups(np.concatenate(orders), np.array(bounds))


def _best_cut(part: Array, sizes: Array, keys: Array, limits: Limits) -> list[Array] | None:
    least, halves = np.inf, None
    for column in keys.T:
        order = part[np.argsort(column[part], kind="stable")]
        columns = [each[order] for each in sizes.T]
        before = _costs(columns, limits)
        after = _costs([each[::-1] for each in columns], limits)[::-1]
        costs = before[:-1] + after[1:]
        at = int(costs.argmin())
        if costs[at] < min(least, before[-1]):
            least, halves = costs[at], [order[: at + 1], order[at + 1 :]]
    return halves


def _costs(columns: list[Array], limits: Limits) -> Array:
    """Of making one part of the first sample, of the first two, and so on."""
    boxes = np.prod([np.maximum.accumulate(each) for each in columns], axis=0)
    counts = np.arange(1, len(boxes) + 1)
    costs: Array = boxes * (counts + _EMPTY_WEIGHT * (-counts % rooms_for(boxes, limits)))
    return costs
