"""Judges one field, once every sample has been seen."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..tensor.arrays import Array
from ..tensor.containers import Path
from .extremes import Outliers
from .forms import differences, is_inexact, is_uneven_list, usual_form
from .measure import IGNORE_INDICES, MOST_ITEMS
from .record import FieldRecord
from .results import Field, FindingKind
from .sizes import OTHER
from .tally import Group, is_rare, is_very_rare

_BARS = 20
_MISFITS = ("none", "type", "dimensions", "names")
# A text or an array is blank or empty by mistake only if the others have about this length or more.
_SHORTEST = 8


class Fault(NamedTuple):
    """What is wrong with a group of samples."""

    kind: FindingKind
    field: Path
    text: str
    group: Group
    # What the suggested options do with such a sample.
    is_loaded: bool = False
    is_skipped: bool = False  # This holds only if the options have a check for the field.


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
        #: The ignore index, if the field has one.
        self.ignored = next((value for value, _ in sorted(record.true_ignored())), None)
        self.below, self.above = self._outliers(-1), self._outliers(1)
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
            or (form.category in ("sequence", "empty", "none", "mapping") and not self.is_container)
        )
        # Names for a number make sure that a list in its place fails the check.
        has_misfits = any(kind in _MISFITS for kind, _ in differences(counts).values())
        self.has_lists = any(each.type in ("list", "tuple") for each in counts)
        self.takes_names = can_pad and (bool(form.names) or has_misfits)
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
    def can_name(self) -> bool:
        return self.takes_names and not self.is_listed

    def _outliers(self, sign: int) -> Outliers | None:
        record = self.record
        has_classes = record.class_range.are_single or record.classes is not None or sign < 0
        is_label = has_classes and not is_inexact(self.form)
        found = (is_label and record.class_range.outliers(sign)) or record.extremes.outliers(sign)
        if found is not None and len(found.groups) == 1:
            ((value, group),) = found.groups.values()
            is_common = group.count >= max(5, record.count / 50)
            if value in IGNORE_INDICES and type(value) is int and is_common:
                self.ignored = value
                return None
        return found

    @property
    def is_container(self) -> bool:
        return any(keys for of, keys in self.record.key_sets.groups if of == self.form.category)

    def has_key(self, key: Hashable) -> bool:
        """Whether any sample of the usual kind has this key."""
        return any(
            key in keys for of, keys in self.record.key_sets.groups if of == self.form.category
        )

    def faults(self) -> Iterator[Fault]:
        forms = self.record.forms
        for form, (kind, text) in differences(forms.counts()).items():
            # A list of numbers passes for an array, and plain data takes any names.
            passes = kind == "names" or (kind == "type" and form.dtype is not None)
            is_checked = not passes and (kind != "dtype" or self.has_one_dtype)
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
        yield from self._of_contents()

    def _of_contents(self) -> Iterator[Fault]:
        record, path, is_text = self.record, self.path, self.form.category == "text"
        for trait in record.ignored.groups.keys() - record.true_ignored():
            text = f"has only {trait[0]} and one other value, but the others do not have {trait[0]}"
            yield Fault("values", path, text, record.ignored.groups[trait])
        for subject, value in record.odd_orders():
            text = f"has its labels along {subject.partition(': ')[0]} in another order than most"
            yield Fault("labels", path, text, record.orders.groups[subject, value])
        lengths, spreads = record.lengths, record.spreads
        if is_text or None in self.fixed:
            for each in lengths.outliers(1):
                text = f"is over {2 ** (each - lengths.median() - 0.5):,.0f} times as long as most"
                yield Fault("length", path, text, lengths.tally.groups[each])
            others = [each for each in lengths.tally.groups if each > -np.inf]
            # A count of objects comes down to 0 by small steps.
            least = lengths.median() if is_text else min(others, default=0) - np.log2(self._width())
            empties = lengths.tally.groups.get(-np.inf)
            if empties and is_very_rare(empties.count, record.count) and 2**least >= _SHORTEST:
                yield Fault("blank", path, "is blank" if is_text else "is empty", empties)
        is_signal = is_inexact(self.form) or record.classes is None
        for each in (
            spreads.outliers(-1) if is_signal and 4 * record.varied > 3 * record.count else ()
        ):
            group = spreads.tally.groups[each]
            if each == -np.inf:
                yield Fault("blank", path, "has the same value throughout", group)
            else:
                text = (
                    f"varies over {2 ** (spreads.median() - each - 0.5):,.0f} times less than most"
                )
                yield Fault("values", path, text, group)

    def _width(self) -> int:
        return max(math.prod(size for size in self.fixed if size is not None), 1)

    @property
    def is_sorted(self) -> bool:
        """Whether the class changes between samples far less often than it would by chance."""
        counts = np.array(list((self.record.classes or {}).values()))
        expected = counts.sum() - (counts**2).sum() / max(counts.sum(), 1)
        return bool(expected >= 30 and 0 < self.record.changes < expected / 5)

    def _of_keys(self) -> Iterator[Fault]:
        required, stray = self.record.required_and_stray_keys()
        for (category, keys), group in self.record.key_sets.groups.items():
            if category != self.form.category:  # Its type is the finding.
                continue
            for key in sorted(required - keys, key=repr):
                yield Fault("missing", (*self.path, key), "is missing", group, is_skipped=True)
            for key in sorted(keys & stray, key=repr):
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
                    yield Fault("size", self.path, text, group, is_skipped=True)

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
        extremes = record.extremes.furthest(-1), record.extremes.furthest(1)
        ends = [each for each in extremes if each is not None] + [
            n for n, _ in record.ignored.groups
        ]
        classes = None
        if record.classes and not is_inexact(form):
            classes = dict(sorted(record.classes.items(), key=lambda item: _rank(item[0])))
        return Field(
            type=form.type,
            dtype=form.dtype,
            names=form.names,
            sizes=tuple(sizes),
            low=min(ends, default=None),
            high=max(ends, default=None),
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
