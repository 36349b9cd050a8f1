"""The options that mirror a sample, followed down its structure."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..tensor.containers import Kind, Path, items_of, kind_of
from .job import problem


class Specs(NamedTuple):
    names: Any
    check: Any
    fills: tuple[Any, ...]  # One for each Pad.


def for_children(
    specs: Specs, kind: Kind, keys: list[Any], samples: Sequence[Any], path: Path
) -> list[Specs]:
    def split(option: str, spec: Any) -> list[Any]:
        if spec is None or (option == "value" and isinstance(spec, numbers.Number)):
            return [spec] * len(keys)
        return _by_child(option, spec, kind, keys, samples, path)

    names, checks = split("names", specs.names), split("check", specs.check)
    fills = [split("value", fill) for fill in specs.fills]
    return [Specs(names[i], checks[i], tuple(f[i] for f in fills)) for i in range(len(keys))]


def _by_child(
    option: str, spec: Any, kind: Kind, keys: list[Any], samples: Sequence[Any], path: Path
) -> list[Any]:
    by_position = kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE)
    if by_position and isinstance(spec, (tuple, list)):
        if len(spec) > len(keys):
            raise problem(
                path, f"{option}= has {len(spec)} entries, but the samples have {len(keys)} here."
            )
        return [*spec, *[None] * (len(keys) - len(spec))]
    if kind_of(spec) is Kind.DATACLASS and type(spec) is type(samples[0]):
        spec = dict(items_of(spec, Kind.DATACLASS))
    if not isinstance(spec, Mapping):
        raise problem(
            path,
            f"{option}= gives {spec!r}, but the samples have a {type(samples[0]).__name__} here, "
            f"with fields {_listed(keys)}. Mirror it, with one entry for each array.",
        )
    for key in spec:
        if key not in keys and not (kind is Kind.MAPPING and any(key in s for s in samples)):
            raise problem(
                path,
                f"{option}= has the key {key!r}, which no sample has. Use one of {_listed(keys)}.",
            )
    return [spec.get(key) for key in keys]


def _listed(keys: list[Any]) -> str:
    return ", ".join(map(repr, keys[:20])) + ", ..." * (len(keys) > 20)


def require_none(specs: Specs | None, value: Any, path: Path) -> None:
    """For a field that is neither an array nor a container that we look into."""
    if specs is not None and (specs.names is not None or specs.check is not None):
        option = "names" if specs.names is not None else "check"
        raise problem(
            path,
            f"{option}= has an entry for it, but it is a {type(value).__name__}, not an array. "
            "Remove the entry, or return a plain tensor.",
        )
