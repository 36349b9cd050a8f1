"""What has been seen of one field so far."""

from __future__ import annotations

import functools
import math
import random
from collections import Counter
from collections.abc import Hashable, Sequence

from .extremes import ClassRange, Extremes, Magnitudes
from .forms import by_name, differences, is_inexact, layout_of, usual_form
from .measure import MOST_CLASSES, Category, Form, Measure, Values
from .sizes import Dimension
from .tally import Group, Tally, is_rare, is_very_rare

# A mapping with more sets of keys than this holds data in its keys, and has no fields.
_MOST_KEY_SETS = 64
_HISTOGRAM_SAMPLES = 512
_MOST_ORDERS = 256
# An array is a signal if it has so many values, and so many different ones among its probes.
_FEWEST_IN_A_SIGNAL, _FEWEST_LEVELS = 16, 4

Keys = frozenset[Hashable]


class FieldRecord:
    """:param length: of a map-style dataset."""

    def __init__(self, length: int | None, chance: random.Random) -> None:
        self.count = self.non_finite = 0
        self.forms = Tally[Form](lambda: differences(self.forms.counts()))
        self.key_sets = Tally[tuple[Category, Keys]](self._odd_key_sets)
        self.extremes, self.class_range = Extremes(), ClassRange()
        self.lengths, self.spreads = Magnitudes(factor=5), Magnitudes(factor=16)
        # By an ignore index, and by whether the sample has at most one class beside it.
        self.ignored = Tally[tuple[int, bool]](
            lambda: self.ignored.groups.keys() - self.true_ignored()
        )
        self.orders = Tally[tuple[str, str]](self.odd_orders)
        self.varied = 0  # How many samples have many different values, as a signal has.
        self.changes = -1  # How often a sample's class is not that of the sample before it.
        self._last_class: Hashable = None
        self.empties, self.with_nan, self.with_infinity = Group(), Group(), Group()
        self.classes: Counter[Hashable] | None = Counter()
        self.probes: list[Sequence[float]] = []  # Of samples drawn at random.
        self._layouts: dict[Hashable, list[Dimension]] = {}
        self._dimensions: dict[Form, list[Dimension]] = {}
        self._length, self._chance = length, chance

    def add(self, measure: Measure, index: object) -> None:
        form, shape, values, keys = measure.form, measure.shape, measure.values, measure.keys
        self.count += 1
        self.forms.add(form, index)
        if shape and (form.category == "text" or not keys):
            self.lengths.add(0 if measure.is_blank else math.prod(shape), index)
        if form.category == "empty":
            if self.empties.add(index):
                is_a_size = self._length is not None
                self.empties.review(is_a_size or is_rare(self.empties.count, self.count))
            return
        if shape:
            dimensions = self._dimensions.get(form) or self._new_dimensions(form, shape)
            for dimension, size in zip(dimensions, shape, strict=True):
                dimension.add(size, index)
        if keys is not None and not self.has_free_keys:
            self.key_sets.add((form.category, keys), index)
        # A stray float among labels must not end the counting of classes.
        is_counted = form.category == "text" or not (form.dtype is None or is_inexact(form))
        if is_counted and self.classes is not None:
            self._count_classes(self.classes, measure)
        if measure.classes and (form.category == "text" or not shape):
            (found,) = measure.classes
            self.changes, self._last_class = self.changes + (found != self._last_class), found
        for order in measure.orders:
            if len(self.orders.groups) < _MOST_ORDERS or order in self.orders.groups:
                self.orders.add(order, index)
        if values is None:
            return self._keep(shape[:1])
        self._keep(values.probes)
        self._add_range(values, math.prod(shape), index)
        self.non_finite += values.nans + values.infinities
        if values.nans:
            self.with_nan.add(index)
        if values.infinities and self.with_infinity.add(index):
            self.with_infinity.review(not self.is_usual(self.with_infinity))

    def _add_range(self, values: Values, size: int, index: object) -> None:
        low, high = values.low, values.high
        if values.ignored is not None:
            self.ignored.add((values.ignored, low is not None and low == high), index)
        if low is not None and high is not None:
            self.extremes.add(low, high, index)
            if type(low) is int and type(high) is int:
                self.class_range.add(low, high, size == 1, index)
            if size >= _FEWEST_IN_A_SIGNAL:
                self.spreads.add(high - low, index)
                self.varied += len(set(values.probes)) >= _FEWEST_LEVELS

    def true_ignored(self) -> set[tuple[int, bool]]:
        """A rare mask of 0 and 255 among masks of 0 and 1 has a wrong scale instead."""
        counts = self.ignored.counts()
        return {
            (value, is_alone)
            for (value, is_alone), count in counts.items()
            if value < 0 or (value, False) in counts or not is_very_rare(count, self.count)
        }

    def odd_orders(self) -> list[tuple[str, str]]:
        ranked = sorted(self.orders.groups, key=self.orders.counts().__getitem__, reverse=True)
        usual = dict(reversed(ranked))
        return [(subject, value) for subject, value in ranked if usual[subject] != value]

    def _new_dimensions(self, form: Form, shape: tuple[int, ...]) -> list[Dimension]:
        order = by_name(form)
        # The lengths of texts are not kept, since no budget can count them.
        new = functools.partial(Dimension, length=None if form.dtype is None else self._length)
        layout = form.dtype is None, layout_of(form)
        shared = self._layouts.setdefault(layout, [new(shape[at]) for at in order])
        self._dimensions[form] = [shared[order.index(at)] for at in range(len(shape))]
        return self._dimensions[form]

    def _count_classes(self, classes: Counter[Hashable], measure: Measure) -> None:
        for value, count in (measure.classes or {}).items():
            classes[value] += count
        if measure.classes is None or len(classes) > MOST_CLASSES:
            self.classes = None

    def _keep(self, probes: Sequence[float]) -> None:
        if len(self.probes) < _HISTOGRAM_SAMPLES:
            self.probes.append(probes)
        elif (at := int(self._chance.random() * self.count)) < _HISTOGRAM_SAMPLES:
            self.probes[at] = probes

    def dimensions(self, form: Form) -> list[Dimension]:
        return self._dimensions.get(form, [])

    def is_usual(self, group: Group) -> bool:
        return 2 * group.count > self.count

    @property
    def has_free_keys(self) -> bool:
        return len(self.key_sets.groups) > _MOST_KEY_SETS

    def _odd_key_sets(self) -> list[tuple[Category, Keys]]:
        required, stray = self.required_and_stray_keys()
        return [(of, keys) for of, keys in self.key_sets.groups if required - keys or keys & stray]

    def required_and_stray_keys(self) -> tuple[Keys, Keys]:
        """Only a rare few samples lack the first, or have the second. Other keys are optional."""
        usual, votes = usual_form(self.forms.counts()).category, Counter[Hashable]()
        counts = {trait: n for trait, n in self.key_sets.counts().items() if trait[0] == usual}
        for (_, keys), count in counts.items():
            votes.update(dict.fromkeys(keys, count))
        total = sum(counts.values())
        return (
            frozenset(key for key, count in votes.items() if is_rare(total - count, total)),
            frozenset(key for key, count in votes.items() if is_rare(count, total)),
        )
