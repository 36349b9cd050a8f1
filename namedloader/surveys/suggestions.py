"""The loader options that fit what was found, as objects and as text."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence

import torch

from ..collate.options import Check
from ..tensor.containers import Attribute, Path
from .forms import is_inexact
from .verdict import Verdict

_LINE = 88


def plain_path(path: Path) -> Path:
    return tuple(str(key) if isinstance(key, Attribute) else key for key in path)


def dimension_names(verdicts: Sequence[Verdict]) -> dict[Path, tuple[str, ...]]:
    """Each field's own, and placeholders for the rest. Fields share a placeholder only where
    their sizes vary, and are equal in every sample."""
    taken = {name for verdict in verdicts for name in verdict.form.names}
    unused = (name for n in itertools.count() if (name := f"dim{n}") not in taken)
    shared: dict[Hashable, str] = {}
    result = {}
    for verdict in (each for each in verdicts if each.can_name):
        names: list[str] = []
        traits = [
            (each.digest, 0 if at else verdict.record.empties.count)
            for at, each in enumerate(verdict.dimensions)
        ]
        for at, own in enumerate(verdict.form.names):
            # The two sides of a square are equal, and still need a name each.
            trait = (
                (traits[at], traits[:at].count(traits[at])) if verdict.fixed[at] is None else None
            )
            is_free = trait in shared and shared[trait] not in verdict.form.names
            names.append(own or (shared[trait] if is_free else next(unused)))
            if trait is not None:
                shared.setdefault(trait, names[-1])
        result[verdict.path] = tuple(names)
    return result


def options_for(
    verdicts: Sequence[Verdict], names: Mapping[Path, tuple[str, ...]], is_whole: bool
) -> dict[str, object]:
    ragged = [
        name
        for each in verdicts
        for name, size in zip(names.get(each.path, ()), each.fixed, strict=False)
        if size is None
    ]
    checks = {each.path: _check(each, names, is_whole) for each in verdicts if each.can_check}
    is_batch_taken = any("batch" in each.form.names for each in verdicts)
    options = {
        "batch_dim": "loader_batch" if is_batch_taken else None,
        "names": _mirror(names),
        "pad": tuple(dict.fromkeys(ragged)),
        "check": _mirror({path: check for path, check in checks.items() if check != Check()}),
        "as_list": _mirror({each.path: True for each in verdicts if each.is_listed}),
    }
    return {option: value for option, value in options.items() if value}


def _check(verdict: Verdict, names: Mapping[Path, tuple[str, ...]], is_whole: bool) -> Check:
    form, record = verdict.form, verdict.record
    dims: Sequence[str | int] = names.get(verdict.path) or range(len(verdict.fixed))
    sizes = {dim: size for dim, size in zip(dims, verdict.fixed, strict=True) if size is not None}
    low, high = (None if side is None else side.bound for side in (verdict.below, verdict.above))
    # Other values may be random, or lie in the part that was not read.
    is_label = not form.names and 0 < 5 * len(record.classes or ()) <= record.count
    if is_whole and is_label and form.dtype is torch.int64:
        low = record.extremes.furthest(-1) if low is None else low
        high = record.extremes.furthest(1) if high is None else high
    return Check(
        dtype=form.dtype if verdict.has_one_dtype else None,
        sizes=sizes or None,
        finite=verdict.must_be_finite and is_inexact(form),
        low=low if verdict.can_bound else None,
        high=high if verdict.can_bound else None,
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
