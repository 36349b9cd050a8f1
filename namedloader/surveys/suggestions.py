"""The loader options that fit what was found, as objects and as text."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence

import torch

from ..collate.options import Check
from ..tensor.containers import Attribute, Path
from .agreement import Axis
from .forms import by_name, is_inexact
from .verdict import Verdict

_LINE = 88


def plain_path(path: Path) -> Path:
    return tuple(str(key) if isinstance(key, Attribute) else key for key in path)


def dimension_names(
    verdicts: Sequence[Verdict], agreeing: Sequence[tuple[Axis, Axis]]
) -> dict[Path, tuple[str, ...]]:
    """Return each field's own names, and placeholders for the rest. Fields share a placeholder
    only where their sizes vary and agree."""
    taken = {name for verdict in verdicts for name in verdict.form.names}
    unused = (name for n in itertools.count() if (name := f"dim{n}") not in taken)
    given: dict[Axis, str] = {}
    result = {}
    for verdict in (each for each in verdicts if each.can_name):
        names, places = list[str](), by_name(verdict.form)
        for at, own in enumerate(verdict.form.names):
            axis = verdict.path, places.index(at)
            partners = [given[a] for a, b in agreeing if b == axis and a in given]
            # The two sides of a square are equal, and still need a name each.
            free = [name for name in partners if name not in (*names, *verdict.form.names)]
            is_ragged = verdict.fixed[at] is None
            names.append(own or (free[0] if free and is_ragged else next(unused)))
            if is_ragged:
                given[axis] = names[-1]
        result[verdict.path] = tuple(names)
    return result


def list_conflicting(verdicts: Sequence[Verdict], agreeing: Sequence[tuple[Axis, Axis]]) -> None:
    """Fields that are padded under one name must agree in that size, so list those that do not."""
    own = [
        (name, (each.path, place), each, each.fixed[at] is None)
        for each in verdicts
        for place, at in enumerate(by_name(each.form) if each.can_name else ())
        if (name := each.form.names[at])
    ]
    first = {name: axis for name, axis, _, is_ragged in reversed(own) if is_ragged}
    for name, axis, verdict, _ in own:
        pair = first.get(name, axis), axis
        verdict.is_listed |= pair[0] != axis and pair not in agreeing and pair[::-1] not in agreeing


def options_for(
    verdicts: Sequence[Verdict], names: Mapping[Path, tuple[str, ...]], is_whole: bool
) -> dict[str, object]:
    ragged = [
        name
        for each in verdicts
        for name, size in zip(names.get(each.path, ()), each.fixed, strict=False)
        if size is None
    ]
    # A list of numbers is an array only under names=, which a listed field does not get.
    checked = [v for v in verdicts if v.can_check and (v.can_name or not v.has_lists)]
    checks = {each.path: _check(each, names, is_whole) for each in checked}
    is_batch_taken = any("batch" in each.form.names for each in verdicts)
    options = {
        "batch_dim": "loader_batch" if is_batch_taken else None,
        "names": _mirror(names),
        "pad": tuple(dict.fromkeys(ragged)),
        "check": _mirror(checks),
        "as_list": _mirror({each.path: True for each in verdicts if each.is_listed}),
    }
    return {key: value for key, value in options.items() if value or (key, value) == ("names", ())}


def _check(verdict: Verdict, names: Mapping[Path, tuple[str, ...]], is_whole: bool) -> Check:
    form, record = verdict.form, verdict.record
    dims: Sequence[str | int] = names.get(verdict.path) or range(len(verdict.fixed))
    sizes = {dim: size for dim, size in zip(dims, verdict.fixed, strict=True) if size is not None}
    low, high = (None if side is None else side.bound for side in (verdict.below, verdict.above))
    # Other values may be random, or lie in the part that was not read.
    is_label = not form.names and 0 < 5 * len(record.classes or ()) <= record.count
    odd = [value for side in (verdict.below, verdict.above) if side for value in side.groups]
    classes = record.class_range.dense_range({*odd, verdict.ignored})
    if is_whole and is_label and form.dtype is torch.int64 and classes is not None:
        low, high = classes
    return Check(
        dtype=form.dtype if verdict.has_one_dtype else None,
        sizes=sizes or None,
        finite=verdict.must_be_finite and is_inexact(form),
        low=low if verdict.can_bound else None,
        high=high if verdict.can_bound else None,
        ignore=verdict.ignored if verdict.can_bound and (low, high) != (None, None) else None,
    )


def _mirror(entries: Mapping[Path, object]) -> object:
    if () in entries:
        return entries[()]
    children: dict[Hashable, dict[Path, object]] = {}
    for path, entry in entries.items():
        children.setdefault(plain_path(path)[0], {})[path[1:]] = entry
    return {key: _mirror(child) for key, child in children.items()}


def as_code(options: Mapping[str, object]) -> str:
    """Keyword arguments, one to a line."""
    return "\n".join(f"{option}={_code(value, 0)}," for option, value in options.items())


def _code(value: object, depth: int) -> str:
    if isinstance(value, Check):
        given = dataclasses.asdict(value).items()
        parts = [f"{key}={each!r}" for key, each in given if each is not None and each is not False]
        return f"Check({', '.join(parts)})"
    if not isinstance(value, dict):
        return repr(value)
    entries = [f"{key!r}: {_code(each, depth + 1)}" for key, each in value.items()]
    if len(line := f"{{{', '.join(entries)}}}") <= _LINE:
        return line
    indent = "    " * depth
    return "{\n" + "".join(f"{indent}    {entry},\n" for entry in entries) + indent + "}"
