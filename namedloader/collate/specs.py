"""The options that mirror a sample, followed down its structure."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..tensor.containers import Kind, Path, items_of, kind_of
from .context import problem


class Specs(NamedTuple):
    """What the options say about one place in the sample. Released pickles hold the first three."""

    names: Any = None
    check: Any = None
    fills: tuple[Any, ...] = ()  # One for each Pad.
    as_list: Any = None
    other_names: Any = None  # What `...` stands for here.
    batch_dim: str | None = None
    free: frozenset[str] = frozenset()  # The dimensions that are padded or joined.

    @property
    def is_about_arrays(self) -> bool:
        return self.names is not None or self.check is not None


class Children(NamedTuple):
    specs: list[Specs]
    # Keys that an option mentions, and the first sample lacks, each with that option.
    absent: dict[object, str]


def for_children(specs: Specs, kind: Kind, keys: list[Any], first: object, path: Path) -> Children:
    absent: dict[object, str] = {}

    def split(option: str, spec: object) -> list[object]:
        if spec is None or (option == "value" and isinstance(spec, numbers.Number)):
            return [spec] * len(keys)
        entries = _by_key(option, spec, kind, keys, first, path)
        is_stray = [key not in keys and (key is not ... or option != "names") for key in entries]
        absent.update({key: option for key, stray in zip(entries, is_stray, strict=True) if stray})
        return [entries.get(key) for key in keys]

    names, checks = split("names", specs.names), split("check", specs.check)
    fills = [split("value", fill) for fill in specs.fills]
    lists = split("as_list", _as_mirror(specs.as_list, kind, keys))
    listed = specs.names if isinstance(specs.names, Mapping) else {}
    other_names = listed.get(..., specs.other_names)
    children = [
        specs._replace(
            names=names[i],
            check=checks[i],
            fills=tuple(fill[i] for fill in fills),
            as_list=None if lists[i] is False else lists[i],
            # An entry of None keeps a field, and all that is in it, from `...`.
            other_names=None if key in listed and listed[key] is None else other_names,
        )
        for i, key in enumerate(keys)
    ]
    return Children(children, absent)


def _as_mirror(spec: object, kind: Kind, keys: Sequence[object]) -> object:
    """`as_list=` as a mirror, if it gives a key or a list of them."""
    if spec is None or spec is False:
        return None
    if kind_of(spec) in (Kind.MAPPING, Kind.DATACLASS):
        return spec
    entries: list[Any] = list(spec) if isinstance(spec, (list, tuple, set, frozenset)) else [spec]
    if any(e is None or isinstance(e, bool) or kind_of(e) is not None for e in entries):
        return spec
    places = range(-len(keys), len(keys)) if kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE) else ()
    return {keys[entry] if entry in places else entry: True for entry in entries}


def _by_key(
    option: str, spec: object, kind: Kind, keys: list[Any], first: object, path: Path
) -> Mapping[object, object]:
    if kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE) and isinstance(spec, (tuple, list)):
        if len(spec) > len(keys):
            raise problem(
                path, f"{option}= has {len(spec)} entries, but the samples have {len(keys)} here."
            )
        return dict(zip(keys, spec, strict=False))
    if kind_of(spec) is Kind.DATACLASS and type(spec) is type(first):
        return dict(items_of(spec, Kind.DATACLASS))
    if not isinstance(spec, Mapping):
        raise problem(
            path,
            f"{option}= gives {spec!r}, but the samples have a {type(first).__name__} here, "
            f"with fields {_listed(keys)}. Mirror it, with one entry for each array.",
        )
    return spec


def require_somewhere(
    absent: Mapping[object, str], keys: list[Any], samples: Sequence[Any], path: Path
) -> None:
    for key, option in absent.items():
        # A key in as_list= is optional, so a whole batch of mappings may lack it.
        is_optional = option == "as_list" and isinstance(samples[0], Mapping)
        if not (is_optional or any(isinstance(each, Mapping) and key in each for each in samples)):
            raise problem(
                path,
                f"{option}= has the key {key!r}, which no sample has. Use one of {_listed(keys)}.",
            )


def _listed(keys: list[Any]) -> str:
    return ", ".join(map(repr, keys[:20])) + ", ..." * (len(keys) > 20)


def require_none(specs: Specs, value: object, path: Path) -> None:
    """For a field that is neither an array nor a container that we look into."""
    if specs.is_about_arrays:
        option = "names" if specs.names is not None else "check"
        raise problem(
            path,
            f"{option}= has an entry for it, but it is a {type(value).__name__}, not an array. "
            "Remove the entry, or return a plain tensor.",
        )
