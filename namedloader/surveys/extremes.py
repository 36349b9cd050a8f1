"""Finds the samples whose values lie far outside the others'."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Container, Hashable, Mapping
from typing import NamedTuple

from .tally import Group, Tally, is_rare, is_very_rare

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
# If the samples' extremes lie close together, an outlier lies so many times their spread beyond
# them.
_FAR_FROM_TIGHT = 8
_MOST_COUNTED = 4096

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
    groups: Mapping[Hashable, tuple[float, Group]]  # Each with its furthest value.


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
        middle = next(span.least for _, span, total in bins if 2 * total >= count)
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
            gap = outer.least - inner.most
            is_far = body > 0 and outer.least - origin > far * reach * (reach / body)
            is_tight = gap > max(_FAR_FROM_TIGHT * (inner.most - middle), reach / 2)
            if is_far or (
                is_tight and not (is_whole or self._are_single) and total >= _FEW_SAMPLES
            ):
                room = min(reach, gap / 2)
                bound = inner.most if is_class else _rounded(inner.most + room, room, is_whole)
                groups: Mapping[Hashable, tuple[float, Group]] = {
                    k: (sign * s.most, side.tally.groups[k]) for k, s, _ in bins[at:]
                }
                return Outliers(sign * inner.most, sign * bound, groups)
        return None


def _rounded(value: float, scale: float, is_whole: bool) -> float:
    """To the first digit of `scale`."""
    rounded = round(value, -math.floor(math.log10(scale)))
    return int(rounded) if is_whole else rounded


class ClassRange:
    """Finds the labels outside a range of classes that has no holes."""

    def __init__(self) -> None:
        self._sides = {1: self._side(1), -1: self._side(-1)}
        self.are_single = True

    def _side(self, sign: int) -> Tally[int]:
        return Tally(lambda: found.groups if (found := self.outliers(sign)) else ())

    def add(self, low: int, high: int, is_single: bool, index: object) -> None:
        self.are_single &= is_single
        if len(self._sides[1].groups) + len(self._sides[-1].groups) < 2 * _MOST_COUNTED:
            self._sides[1].add(high, index)
            self._sides[-1].add(low, index)

    def outliers(self, sign: int) -> Outliers | None:
        tally = self._sides[sign]
        counts = tally.counts()
        values, total = sorted(counts, key=lambda value: sign * value), sum(counts.values())
        for at in range(max(len(values) - _MOST_WRONG_CLASSES, 1), len(values)):
            inner, edge, odd = (
                values[:at],
                values[at - 1],
                sum(map(counts.__getitem__, values[at:])),
            )
            gap, mean = sign * (values[at] - edge), (total - odd) / len(inner)
            if len(values) >= _MOST_COUNTED or not is_very_rare(odd, total) or min(inner) < 0:
                continue
            is_dense = len(inner) >= 0.9 * (max(inner) - min(inner) + 1) and len(inner) > 1
            if sign < 0:  # No class is negative, but a measurement may just pass zero.
                near = counts.get(0, 0) + counts.get(1, 0)
                is_edge = near >= 6 * odd or (near >= mean / 2 and len(inner) > 20)
                is_odd = values[at] < 0 and edge <= 1 and is_edge
            elif not self.are_single:  # Most arrays lack most classes, so only the edge tells.
                is_odd = gap > 1 and counts[edge] >= max(10 * odd, total / 20)
            elif gap > 1:
                last = min(counts[n] for n in inner[-3:])
                is_odd = is_dense and last >= max(mean / 2, 5)
            else:  # The next class is a mistake only beside classes that are all well filled.
                is_odd = len(inner) > 2 and min(counts[n] for n in inner) >= max(20 * odd, mean / 2)
            if is_odd:
                return Outliers(edge, edge, {n: (n, tally.groups[n]) for n in values[at:]})
        return None

    def dense_range(self, left_out: Container[Hashable]) -> tuple[int, int] | None:
        """Return the first and the last class, if every class between them has been seen."""
        values = [value for value in self._sides[1].groups if value not in left_out]
        is_dense = self.are_single and values and max(values) - min(values) + 1 == len(values)
        return (min(values), max(values)) if is_dense and min(values) >= 0 else None


class Magnitudes:
    """Finds the samples in which a length or a spread is zero, or of quite another order."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self.tally = Tally[float](lambda: [*self.outliers(1), *self.outliers(-1)])

    def add(self, value: float, index: object) -> None:
        """The bins are half an octave wide."""
        self.tally.add(math.log2(min(value, 1e300)) // 0.5 / 2 if value else -math.inf, index)

    def median(self) -> float:
        counts = sorted(self.tally.counts().items())
        totals = list(itertools.accumulate(count for _, count in counts))
        return counts[bisect.bisect_left(totals, totals[-1] / 2)][0] if counts else -math.inf

    def outliers(self, sign: int) -> list[float]:
        """Return the bins beyond a gap that is wider than the way from the median to that gap."""
        counts, median = self.tally.counts(), self.median()
        bins = sorted((each for each in counts if sign * each >= sign * median), reverse=sign < 0)
        for at, (inner, outer) in enumerate(itertools.pairwise(bins), 1):
            is_gap = abs(outer - inner) > max(math.log2(self._factor), abs(inner - median)) + 0.25
            odd = sum(map(counts.__getitem__, bins[at:]))
            if is_gap and math.isfinite(median) and is_very_rare(odd, sum(counts.values())):
                return bins[at:]
        return []
