"""Adds up what the workers measure, and turns it into a `Survey`."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable

from ..run.stats import Stats
from ..tensor.arrays import Array
from ..tensor.containers import Path, format_path
from .agreement import Agreement, Axis
from .forms import by_name
from .inspector import Observation
from .record import FieldRecord, Keys
from .report import Survey
from .results import Finding
from .suggestions import dimension_names, list_conflicting, options_for, plain_path
from .verdict import Fault, Verdict

# Keys that are data, such as words, would otherwise add fields without end.
_MOST_FIELDS = 4096


class Summary:
    """
    :param length: of a map-style dataset.
    :param may_repeat: whether an epoch may have a sample several times, as that of a `Mix` may.
    """

    def __init__(self, length: int | None, may_repeat: bool = False) -> None:
        self._may_repeat = may_repeat
        self.count = self.failures_in_a_row = 0
        self._length, self._nbytes, self._chance = length, 0, random.Random(0)
        self._records: dict[Path, FieldRecord] = {}
        self._agreement = Agreement()
        self._failures = Counter[Finding]()
        self._unskippable: set[object] = set()  # The indices of some of those.

    def add(self, observation: Observation) -> None:
        index, measures, failure, can_skip, _ = observation
        if failure in self._failures and not self._may_repeat:
            return  # Each lane that shares a file meets its error.
        self.count += 1
        if failure is not None:
            self._failures[failure] += 1
            self._unskippable.update(() if can_skip else [index])
        self.failures_in_a_row = 0 if failure is None else self.failures_in_a_row + 1
        self._agreement.add(measures, index)
        for measure in measures:
            self._nbytes += measure.nbytes
            record = self._records.get(measure.path) or self._new_record(measure.path)
            if record is not None:
                record.add(measure, index)

    def _new_record(self, path: Path) -> FieldRecord | None:
        parent = self._records.get(path[:-1])
        if path and (parent is None or parent.has_free_keys or len(self._records) > _MOST_FIELDS):
            return None
        self._records[path] = FieldRecord(self._length, self._chance)
        return self._records[path]

    def _judged(self) -> tuple[list[Verdict], list[Verdict], list[Fault]]:
        """Return the fields that the options cover, the rare ones among them, and all faults."""
        found: dict[Path, Verdict] = {}
        strays, faults = list[Verdict](), list[Fault]()
        opened: dict[Path, tuple[Keys, Keys]] = {}  # The containers whose fields are collated.
        for path, record in self._records.items():
            verdict = Verdict(path, record)
            required, stray = opened.get(path[:-1], ((), ()))
            is_field = path[:-1] in opened and (not path or found[path[:-1]].has_key(path[-1]))
            if path and (not is_field or path[-1] in stray):
                # The items of a ragged list, and stray fields, have nothing to be compared with.
                faults += [fault._replace(is_skipped=False) for fault in verdict.non_finite()]
                if is_field:
                    verdict.is_listed, verdict.can_check = True, False
                    strays.append(found.setdefault(path, verdict))
                continue
            found[path] = verdict
            verdict.is_listed |= bool(path) and path[-1] not in required
            faults += verdict.faults()
            if verdict.is_container and not verdict.is_listed:
                opened[path] = record.required_and_stray_keys()
        _list_unchecked(found, faults)
        fields = [
            each
            for path, each in found.items()
            if (each.is_listed or path not in opened)
            and not any(found[path[:n]].is_listed for n in range(len(path)))
        ]
        return fields, strays, faults

    def _disagreements(
        self, verdicts: list[Verdict]
    ) -> tuple[list[tuple[Axis, Axis]], list[Fault]]:
        """Return the dimensions that agree, and the faults of the samples in which they do not."""
        axes = {
            (each.path, place): (each, at)
            for each in verdicts
            for place, at in enumerate(by_name(each.form) if each.dimensions else ())
        }
        agreeing, faults = [], []
        for a, b, group in self._agreement.pairs():
            if a in axes and b in axes:
                (first, first_at), (second, at) = axes[a], axes[b]
                name, is_ragged = second.form.names[at], second.fixed[at] is None
                is_named_alike = name is not None and name == first.form.names[first_at]
                if not group.count or (
                    is_ragged and (is_named_alike or second.dimensions[at].is_varied())
                ):
                    agreeing.append((a, b))
                    other = format_path("", plain_path(first.path))
                    text = f"differs from {other} in the size of dimension {name or at!r}"
                    is_padded = first.can_name and second.can_name
                    faults.append(Fault("size", second.path, text, group, is_skipped=is_padded))
        return agreeing, faults

    def result(self, stop: str | None, stats: Stats, read: int) -> Survey:
        """:param read: how many samples `stats` is about."""
        verdicts, strays, faults = self._judged()
        agreeing, disagreements = self._disagreements([v for v in verdicts if v not in strays])
        list_conflicting(verdicts, agreeing)
        checked = _checked_paths(verdicts)
        # The loader skips a sample as often as it meets it.
        findings, bad = list(self._failures), Counter(f.index for f in self._failures.elements())
        skippable, unlisted = bad.keys() - self._unskippable, 0
        for number, fault in enumerate(faults + disagreements):
            indices, path = list(fault.group.indices()), plain_path(fault.field)
            if number >= len(faults):  # A disagreement may only follow from another fault.
                indices = [index for index in indices if index not in bad]
            else:
                unlisted += fault.group.count - len(indices)
            findings += [Finding(index, fault.kind, path, fault.text) for index in indices]
            if not fault.is_loaded:
                bad |= Counter(indices)
                skippable.update(indices if fault.is_skipped and fault.field in checked else ())
        findings = sorted(dict.fromkeys(findings), key=lambda each: each.index)  # type: ignore[arg-type, return-value]
        for each in verdicts if self._length is None else ():
            text = "is sorted, so read the files with Records, or shuffle them first"
            findings += [Finding(None, "sorted", plain_path(each.path), text)] * each.is_sorted
        names = dimension_names(verdicts, agreeing)
        options = options_for(verdicts, names, is_whole=stop is None and self._length is not None)
        if bad or unlisted:
            options["max_skipped"] = bad.total() + unlisted
        sizes: dict[str, list[Array]] = {}
        for verdict in verdicts:
            for at, name in enumerate(names.get(verdict.path, ())):
                sizes.setdefault(name, []).append(verdict.sizes_along(at))
        return Survey(
            count=self.count,
            partial=stop is not None,
            fields={plain_path(each.path): each.field() for each in verdicts},
            findings=findings,
            bad=sorted(bad),  # type: ignore[type-var]
            options=options,
            bytes_per_sample=self._nbytes / max(self.count - self._failures.total(), 1),
            seconds_per_sample=stats.read_seconds / max(read, 1),
            slowest=stats.slowest,
            unlisted=unlisted,
            _length=self._length,
            _sizes=sizes,
            _stop=stop,
            _unskippable=len(bad.keys() - skippable),
        )


def _checked_paths(verdicts: Iterable[Verdict]) -> set[Path]:
    """Return the paths at which a sample of another structure would fail the suggested checks."""
    checked = [each.path for each in verdicts if each.can_check and not each.is_listed]
    return {path[:length] for path in checked for length in range(len(path) + 1)}


def _list_unchecked(found: dict[Path, Verdict], faults: list[Fault]) -> None:
    """A sample that no check leaves out must not stop its batch, so its field becomes a list."""
    for fault in sorted(faults, key=lambda fault: -len(fault.field)):
        path = fault.field
        if fault.kind in ("missing", "extra", "none", "type", "size") and path in found:
            within = (each for each in found.values() if each.path[: len(path)] == path)
            if path not in _checked_paths(within):
                is_keyed = fault.kind in ("missing", "extra")  # Only a mapping may lack a key.
                is_length = is_keyed and found[path[:-1]].form.category != "mapping"
                found[path[:-1] if is_length else path].is_listed = True
