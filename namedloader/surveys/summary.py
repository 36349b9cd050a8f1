"""Adds up what the workers measure, and turns it into a `Survey`."""

from __future__ import annotations

import random
from collections import Counter

from ..run.stats import Stats
from ..tensor.arrays import Array
from ..tensor.containers import Path
from .inspector import Observation
from .record import FieldRecord, Keys
from .report import Survey
from .results import Finding
from .suggestions import dimension_names, options_for, plain_path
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
        """The fields that most samples have, those that only some have, and all faults."""
        usual: dict[Path, Verdict] = {}
        others, faults, keys = list[Verdict](), list[Fault](), dict[Path, Keys]()
        for path, record in self._records.items():
            verdict, parent = Verdict(path, record), usual.get(path[:-1])
            if not path or path[-1] in keys.get(path[:-1], ()):
                usual[path] = verdict
                faults += verdict.faults()
                if verdict.is_container and not verdict.is_listed:
                    keys[path] = record.usual_keys()
            else:
                # The items of a ragged list have nothing to be compared with.
                faults += [fault._replace(is_skipped=False) for fault in verdict.non_finite()]
                others += [verdict] if parent is not None and parent.path in keys else []
        return [each for each in usual.values() if each.path not in keys], others, faults

    def result(self, stop: str | None, stats: Stats, read: int) -> Survey:
        """:param read: how many samples `stats` is about."""
        verdicts, others, faults = self._judged()
        # The loader skips a sample as often as it meets it.
        findings, bad = list(self._failures), Counter(f.index for f in self._failures.elements())
        unskippable, unlisted = set(self._unskippable), 0
        for fault in faults:
            indices, path = list(fault.group.indices()), plain_path(fault.field)
            findings += [Finding(index, fault.kind, path, fault.text) for index in indices]
            unlisted += fault.group.count - len(indices)
            if not fault.is_loaded:
                bad |= Counter(indices)
                unskippable.update(() if fault.is_skipped else indices)
        names = dimension_names(verdicts)
        options = options_for(verdicts, names, is_whole=stop is None and self._length is not None)
        if skipped := sum(n for index, n in bad.items() if index not in unskippable):
            options["max_skipped"] = skipped + unlisted
        sizes: dict[str, list[Array]] = {}
        for verdict in verdicts:
            for at, name in enumerate(names.get(verdict.path, ())):
                sizes.setdefault(name, []).append(verdict.sizes_along(at))
        return Survey(
            count=self.count,
            partial=stop is not None,
            fields={plain_path(each.path): each.field() for each in [*verdicts, *others]},
            findings=sorted(dict.fromkeys(findings), key=lambda each: each.index),  # type: ignore[arg-type, return-value]
            bad=sorted(bad),  # type: ignore[type-var]
            options=options,
            bytes_per_sample=self._nbytes / max(self.count - self._failures.total(), 1),
            seconds_per_sample=stats.read_seconds / max(read, 1),
            slowest=stats.slowest,
            unlisted=unlisted,
            _length=self._length,
            _sizes=sizes,
            _stop=stop,
            _unskippable=len(unskippable),
        )
