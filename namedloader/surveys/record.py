"""What has been seen of one field so far."""

from __future__ import annotations

import functools
import random
from collections import Counter
from collections.abc import Hashable, Sequence

from .extremes import Extremes
from .forms import by_name, differences, is_inexact, layout_of
from .measure import MOST_CLASSES, Category, Form, Measure
from .sizes import Dimension
from .tally import Group, Tally, is_rare

# A mapping with more sets of keys than this holds data in its keys, and has no fields.
_MOST_KEY_SETS = 64
_HISTOGRAM_SAMPLES = 512

Keys = frozenset[Hashable]


class FieldRecord:
    """:param length: of a map-style dataset."""

    def __init__(self, length: int | None, chance: random.Random) -> None:
        self.count = self.non_finite = 0
        self.forms = Tally[Form](lambda: differences(self.forms.counts()))
        self.key_sets = Tally[tuple[Category, Keys]](self._odd_key_sets)
        self.extremes = Extremes()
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
        if values is None:
            return self._keep(shape[:1])
        self._keep(values.probes)
        if values.low is not None and values.high is not None:
            self.extremes.add(values.low, values.high, index)
        self.non_finite += values.nans + values.infinities
        if values.nans:
            self.with_nan.add(index)
        if values.infinities and self.with_infinity.add(index):
            self.with_infinity.review(not self.is_usual(self.with_infinity))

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
        usual = self.usual_keys()
        return [trait for trait in self.key_sets.groups if trait[1] != usual]

    def usual_keys(self) -> Keys:
        """Those that at least half of the samples have."""
        counts, votes = self.key_sets.counts(), Counter[Hashable]()
        for (_, keys), count in counts.items():
            votes.update(dict.fromkeys(keys, count))
        total = sum(counts.values())
        return frozenset(key for key, count in votes.items() if 2 * count >= total)
