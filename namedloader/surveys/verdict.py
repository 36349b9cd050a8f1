"""Judges one field, once every sample has been seen."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..tensor.arrays import Array
from ..tensor.containers import Path
from .forms import differences, is_inexact, is_uneven_list, usual_form
from .measure import MOST_ITEMS
from .record import FieldRecord
from .results import Field, FindingKind
from .sizes import OTHER
from .tally import Group, is_rare

_BARS = 20


class Fault(NamedTuple):
    """What is wrong with a group of samples."""

    kind: FindingKind
    field: Path
    text: str
    group: Group
    # What the suggested options do with such a sample.
    is_loaded: bool = False
    is_skipped: bool = False


def number_text(value: float) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class Verdict:
    """The usual form, sizes and values of a field, and the faults of the samples that differ."""

    def __init__(self, path: Path, record: FieldRecord) -> None:
        self.path, self.record, counts = path, record, record.forms.counts()
        self.form = form = usual_form(counts)
        self.dimensions = record.dimensions(form)
        #: Each dimension's size, and None for a ragged one.
        self.fixed = [
            None if form.category == "text" else each.fixed_size(0 if at else record.empties.count)
            for at, each in enumerate(self.dimensions)
        ]
        self.below, self.above = record.extremes.outliers(-1), record.extremes.outliers(1)
        is_array = form.category in ("array", "number", "numbers")
        can_pad = is_array and all(each.can_pad for each in counts)
        nones = sum(count for each, count in counts.items() if each.category == "none")
        self._is_optional = nones < record.count and not is_rare(nones, record.count)
        #: Whether it can only be loaded with `as_list=`.
        self.is_listed = (
            form.category in ("array-like", "object")
            or (None in self.fixed and not can_pad and form.category != "text")
            or self._is_optional
            or is_uneven_list(counts)
            or record.has_free_keys
        )
        self.can_name = can_pad and bool(form.names) and not self.is_listed
        self.can_check = is_array and not is_uneven_list(counts)
        has_nan, has_infinity = map(record.is_usual, (record.with_nan, record.with_infinity))
        self.must_be_finite = self.can_check and not (has_nan or has_infinity)
        # NaN fails any bound, and complex numbers have none.
        self.can_bound = self.must_be_finite and not (form.dtype and form.dtype.is_complex)
        self.has_one_dtype = all(
            each.dtype == form.dtype or each.category == "empty"
            for each in counts.keys() - differences(counts)
        )

    @property
    def is_container(self) -> bool:
        return any(keys for of, keys in self.record.key_sets.groups if of == self.form.category)

    def faults(self) -> Iterator[Fault]:
        forms = self.record.forms
        for form, (kind, text) in differences(forms.counts()).items():
            is_checked = kind == "dtype" and self.can_check and self.has_one_dtype
            is_loaded = kind == "order" or (kind == "none" and self._is_optional)
            yield Fault(kind, self.path, text, forms.groups[form], is_loaded, is_checked)
        if self.is_container and not self.is_listed:
            yield from self._of_keys()
        if not is_uneven_list(forms.counts()):
            yield from self._of_sizes()
        yield from self.non_finite()
        for side, outliers in (("down", self.below), ("up", self.above)):
            for value, group in outliers.groups.values() if outliers else ():
                assert outliers is not None
                text = f"has values {side} to {number_text(value)}, but the others only to "
                text += number_text(outliers.edge)
                yield Fault("values", self.path, text, group, is_skipped=self.can_bound)

    def _of_keys(self) -> Iterator[Fault]:
        usual = self.record.usual_keys()
        for (category, keys), group in self.record.key_sets.groups.items():
            if category != self.form.category:  # Its type is the finding.
                continue
            for key in sorted(usual - keys, key=repr):
                yield Fault("missing", (*self.path, key), "is missing", group)
            for key in sorted(keys - usual, key=repr):
                yield Fault("extra", (*self.path, key), "is there, but most samples lack it", group)

    def _of_sizes(self) -> Iterator[Fault]:
        for at, (dimension, usual) in enumerate(zip(self.dimensions, self.fixed, strict=True)):
            empties = [] if at or not self.record.empties.count else [(0, self.record.empties)]
            for size, group in [*dimension.tally.groups.items(), *empties] if usual else ():
                assert usual is not None
                is_told_by_keys = self.is_container and 0 < min(size, usual) < MOST_ITEMS
                if size != usual and not is_told_by_keys:
                    found = "another size" if size == OTHER else f"size {size}"
                    name = self.form.names[at] or at
                    text = f"has {found} in dimension {name!r}, but most have {usual}"
                    is_checked = self.can_check and group is not self.record.empties
                    yield Fault("size", self.path, text, group, is_skipped=is_checked)

    def non_finite(self) -> Iterator[Fault]:
        record, is_checked = self.record, self.must_be_finite
        if record.with_nan.count:
            is_usual = record.is_usual(record.with_nan)
            yield Fault("nan", self.path, "holds NaN", record.with_nan, is_usual, is_checked)
        # Most samples of an additive mask or of log-probabilities hold one on purpose.
        if record.with_infinity.count and not record.is_usual(record.with_infinity):
            group = record.with_infinity
            yield Fault("infinity", self.path, "holds an infinity", group, False, is_checked)

    def sizes_along(self, at: int) -> Array:
        sizes = self.dimensions[at].each()
        if not at and self.record.empties.count and len(sizes):
            sizes = sizes.copy()
            sizes[np.fromiter(self.record.empties.indices(), np.int64)] = 0
        return sizes

    def field(self) -> Field:
        record, form = self.record, self.form
        sizes = [(each.least, each.most) for each in self.dimensions] or [(0, 0)] * len(form.names)
        if sizes and record.empties.count:
            sizes[0] = 0, sizes[0][1]
        classes = None
        if record.classes and not is_inexact(form):
            classes = dict(sorted(record.classes.items(), key=lambda item: _rank(item[0])))
        return Field(
            type=form.type,
            dtype=form.dtype,
            names=form.names,
            sizes=tuple(sizes),
            low=record.extremes.furthest(-1),
            high=record.extremes.furthest(1),
            non_finite=record.non_finite,
            classes=classes,
            count=record.count,
            histogram=self._histogram(classes),
        )

    def _histogram(self, classes: dict[Hashable, int] | None) -> tuple[tuple[str, int], ...]:
        if classes is not None:
            return tuple((repr(value), count) for value, count in classes.items())
        values = np.array([value for each in self.record.probes for value in each], np.float64)
        if not len(values):
            return ()
        # Halves keep the width of any range finite, and np.histogram refuses a very narrow one.
        low, width = values.min() / 2, np.ptp(values / 2)
        if not width:
            return ((number_text(values[0]), len(values)),)
        bars = np.minimum(((values / 2 - low) / width * _BARS).astype(np.int64), _BARS - 1)
        edges = [number_text(2 * float(low + width * (at / _BARS))) for at in range(_BARS + 1)]
        counts = np.bincount(bars, minlength=_BARS).tolist()
        return tuple((f"{edges[at]} to {edges[at + 1]}", counts[at]) for at in range(_BARS))


def _rank(value: Hashable) -> tuple[float, str]:
    return (value, "") if isinstance(value, int) else (np.inf, str(value))
