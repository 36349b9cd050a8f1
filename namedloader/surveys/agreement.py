"""Finds the dimensions of different fields whose sizes agree in all samples, or in nearly all."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ..tensor.containers import Path
from .forms import by_name
from .measure import Measure
from .tally import Group, is_very_rare

# A field, and one of its dimensions in the order of `by_name`.
Axis = tuple[Path, int]
Pair = tuple[Axis, Axis]

_MOST_AXES = 48


class Agreement:
    """For each pair of dimensions, the samples in which their sizes differ."""

    def __init__(self) -> None:
        self._axes: list[Axis] = []
        self._pairs: dict[Pair, Group] = {}  # A pair that often differs is dropped.
        self._count = 0

    def add(self, measures: Sequence[Measure], index: object) -> None:
        sizes = {
            (measure.path, place): measure.shape[at]
            for measure in measures
            if measure.shape and measure.form.category != "text"
            for place, at in enumerate(by_name(measure.form))
        }
        self._count += 1
        for axis in sizes if len(self._axes) < _MOST_AXES else ():
            if axis not in self._axes:
                self._pairs |= {(each, axis): Group() for each in self._axes if each[0] != axis[0]}
                self._axes.append(axis)
        differing = [
            (a, b)
            for a, b in self._pairs
            if sizes.get(a, sizes.get(b)) != sizes.get(b, sizes.get(a))
        ]
        for pair in differing:
            if self._pairs[pair].add(index):
                self._pairs[pair].review(True)
            if self._pairs[pair].count > 64 + self._count / 4:
                del self._pairs[pair]

    def pairs(self) -> Iterator[tuple[Axis, Axis, Group]]:
        """Yield each pair that nearly always agrees, with the samples in which it does not."""
        near = {
            pair: group
            for pair, group in self._pairs.items()
            if is_very_rare(group.count, self._count)
        }
        # If most images are square, an image's height also nearly agrees with its mask's width.
        fewest: dict[tuple[Axis, Path], int] = {}
        for pair, group in near.items():
            for ours, (path, _) in itertools.permutations(pair):
                fewest[ours, path] = min(group.count, fewest.get((ours, path), group.count))
        for (a, b), group in near.items():
            if group.count == fewest[a, b[0]] == fewest[b, a[0]]:
                yield a, b, group
