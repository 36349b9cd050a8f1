"""Finds the samples whose values lie far outside the others'."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import NamedTuple

from .tally import Group, Tally, is_rare

# An outlier reaches this many times as far as the others, and further if they have a long tail.
_FAR = 4
# So many samples with the very same extreme mark the end of a range, and not a tail that thins out.
_EDGE_SAMPLES = 5
# A small integer that is rare is more likely a rare class.
_LEAST_INTEGER_GAP = 16
# Many samples that are spread over more classes than this are a tail.
_MOST_WRONG_CLASSES = 3
# With fewer samples than about this, a wide gap comes by chance.
_FEW_SAMPLES = 16

Bin = tuple[int, int]


@dataclasses.dataclass(slots=True)
class _Span:
    """The exact extremes in one bin."""

    least: float
    most: float
    at_most: int = 0


class Outliers(NamedTuple):
    """Those on one side."""

    edge: float  # The furthest value among the other samples.
    bound: float  # A round number between that and the outliers.
    groups: dict[Bin, tuple[float, Group]]  # Each with its furthest value.


class _Side:
    """Each sample's greatest value, in four bins to an octave. The low side holds them negated."""

    def __init__(self, tally: Tally[Bin]) -> None:
        self.tally, self.spans = tally, dict[Bin, _Span]()

    def add(self, value: float, index: object) -> None:
        mantissa, exponent = math.frexp(value)
        key = exponent, int(8 * mantissa)
        span = self.spans.get(key)
        if span is None:
            span = self.spans[key] = _Span(value, value)
        if value > span.most:
            span.most, span.at_most = value, 0
        elif value < span.least:
            span.least = value
        span.at_most += value == span.most
        self.tally.add(key, index)

    def ascending(self) -> list[tuple[Bin, _Span, int]]:
        """Each bin, with the number of samples up to and including it."""
        keys = sorted(self.spans, key=lambda key: self.spans[key].most)
        totals = itertools.accumulate(self.tally.groups[key].count for key in keys)
        return [(key, self.spans[key], total) for key, total in zip(keys, totals, strict=True)]

    def usual(self) -> float:
        """What all samples but a rare few stay within."""
        bins = self.ascending()
        count = bins[-1][2]
        return next(span.most for _, span, total in bins if is_rare(count - total, count))


class Extremes:
    """The least and the greatest value of each sample of one field."""

    def __init__(self) -> None:
        self._sides = {1: self._side(1), -1: self._side(-1)}
        self._are_single = True

    def _side(self, sign: int) -> _Side:
        return _Side(Tally(lambda: found.groups if (found := self.outliers(sign)) else ()))

    def add(self, low: float, high: float, index: object) -> None:
        self._are_single &= low == high
        self._sides[1].add(high + 0, index)  # This makes a number of a bool.
        self._sides[-1].add(-low, index)

    def furthest(self, sign: int) -> float | None:
        spans = self._sides[sign].spans.values()
        return sign * max(span.most for span in spans) if spans else None

    def outliers(self, sign: int) -> Outliers | None:
        """On the high side for a `sign` of 1, and on the low side for -1."""
        side, other = self._sides[sign], self._sides[-sign]
        if not side.spans or not other.spans:
            return None
        bins, origin, usual = side.ascending(), -other.usual(), side.usual()
        count = bins[-1][2]
        for at, ((_, inner, total), (_, outer, _)) in enumerate(itertools.pairwise(bins), 1):
            reach, body = inner.most - origin, usual - origin
            if not is_rare(count - total, count) or reach <= 0:
                continue
            is_whole = isinstance(inner.most, int)
            is_class, far = is_whole and self._are_single, _FAR * (1 + _FEW_SAMPLES / total)
            if is_whole and outer.least - inner.most < _LEAST_INTEGER_GAP:
                continue
            if is_class and len(bins) - at > _MOST_WRONG_CLASSES and count - total > count / 100:
                continue
            if inner.at_most >= _EDGE_SAMPLES:
                body, far = reach, far / 2 if is_class else far
            elif is_whole:  # Classes that follow each other closely are no tail, however rare.
                body = max(body, min(at / 2, reach))
            if body > 0 and outer.least - origin > far * reach * (reach / body):
                bound = inner.most if is_class else _rounded(inner.most + reach, reach, is_whole)
                groups = {k: (sign * s.most, side.tally.groups[k]) for k, s, _ in bins[at:]}
                return Outliers(sign * inner.most, sign * bound, groups)
        return None


def _rounded(value: float, scale: float, is_whole: bool) -> float:
    """To the first digit of `scale`."""
    rounded = round(value, -math.floor(math.log10(scale)))
    return int(rounded) if is_whole else rounded
