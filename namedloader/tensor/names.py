"""Arithmetic on tuples of names. Nothing here touches a tensor, and Dynamo can trace all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .strictness import STATE

Name = str | None
Names = tuple[Name, ...]

# Marks a weak name: one that the user did not ask for, and that must cause no error.
# A prefix rather than a type, so that caches and Dynamo tell the two apart as they do any strings.
YIELDING = "~"
# Marks a dimension that a reshape has merged from named ones. It shows as None.
MERGED = "~~"


class NamingError(RuntimeError, ValueError):
    """Names are invalid, unknown or in conflict. Native names raised RuntimeError for these."""

    __module__ = "namedloader"


def occurrences(names: Sequence[Name], name: Name) -> int:
    """`names.count(name)`, which the Dynamo of torch 2.8 cannot trace."""
    return len([other for other in names if other == name])


def yielding(name: Name) -> Name:
    return name if name is None or name.startswith(YIELDING) else YIELDING + name


def is_mark(name: object) -> bool:
    return isinstance(name, str) and name.startswith(MERGED)


def shown(name: Name) -> Name:
    if name is None or not name.startswith(YIELDING):
        return name
    return None if is_mark(name) else name[1:]


def visible(names: Names) -> Names:
    """As the user sees them."""
    return tuple([shown(name) for name in names])


def firm(names: Names) -> Names:
    """Leave out the weak names."""
    return tuple([name if name == shown(name) else None for name in names])


def validated(names: Sequence[Any], ndim: int, known: Sequence[Any] = ()) -> Names:
    """A new name must be an identifier. One that is `known` from data, as from xarray, need not."""
    names = tuple(names)
    seen: list[str] = []
    for name in names:
        if name is None:
            continue
        if not isinstance(name, str):
            raise TypeError(
                f"a dimension name must be a str or None, but {names} holds {name!r}. "
                "Give one name for each dimension."
            )
        if not name.isidentifier() and (name not in known or not name or name != shown(name)):
            raise NamingError(
                f"invalid name {name!r} in {names}. Use letters, digits and underscores, "
                "and do not start with a digit."
            )
        if name in seen:
            raise NamingError(
                f"the name {name!r} is repeated in {names}. Give each dimension its own name."
            )
        seen.append(name)
    if len(names) != ndim:
        raise NamingError(
            f"got {len(names)} names {names} for {ndim} dimensions. "
            "Give one for each dimension, with None for an unnamed one."
        )
    return names


def settled(names: Sequence[Any], current: Names, ndim: int) -> Names:
    """`validated`, for names of which some are `current`. A new name replaces a weak one."""
    given = [None if name in current and name != shown(name) else name for name in names]
    validated(given, ndim, visible(current))
    return without_repeats(tuple(names))


def position(names: Names, name: str) -> int:
    if name in names:
        return names.index(name)
    if yielding(name) not in names:
        raise NamingError(
            f"no dimension is named {name!r}: the tensor's names are {visible(names)}."
        )
    return names.index(yielding(name))


def picks_one(part: slice) -> bool:
    """Whether its bounds say that it has one element, as in `x[:, :1]` or `x[-1:]`."""
    start = 0 if part.start is None else part.start
    if part.stop is None:
        return type(start) is int and start == -1
    return type(start) is int and type(part.stop) is int and part.stop - start == 1


def wrapped(dim: Any, ndim: int) -> int:
    """`dim` counted from the left. As in torch, a 0-d tensor accepts 0 and -1."""
    index, count = int(dim), max(ndim, 1)
    if not -count <= index < count:
        raise IndexError(dim)
    return index % count


def all_wrapped(dims: Any, ndim: int) -> list[int]:
    return [wrapped(dim, ndim) for dim in (dims if isinstance(dims, (tuple, list)) else [dims])]


def blank(count: int) -> Names:
    return (None,) * count


def widened(names: Names, ndim: int) -> Names:
    return blank(ndim - len(names)) + names


def removed(names: Names, positions: Sequence[int]) -> Names:
    return tuple([name for i, name in enumerate(names) if i not in positions])


def replaced(names: Names, index: int, *new: Name) -> Names:
    return names[:index] + new + names[index + 1 :]


def inserted(names: Names, index: int, name: Name = None) -> Names:
    return names[:index] + (name,) + names[index:]


def without_repeats(names: Names) -> Names:
    """A name in two places stays in neither, unless it is weak in one of them."""
    seen = visible(names)
    given = [name for name in seen if name is not None]
    if len(set(given)) == len(given):
        return names
    counts = [
        occurrences(names if n == shown(n) else seen, n if n == shown(n) else shown(n))
        for n in names
    ]
    return tuple([name if count == 1 else None for name, count in zip(names, counts, strict=True)])


def dispute(text: str) -> None:
    """Raise, unless checking is off."""
    if STATE.mode != "off":
        raise NamingError(f'{text} To go on without the disputed names, use checking("off").')


def dispute_broadcast(left: Names, right: Names, reason: str) -> None:
    dispute(
        f"names {visible(left)} and {visible(right)} do not broadcast: {reason}. Use align_to() or "
        "align_as() to bring the dimensions into one order, or rename() if they mean the same."
    )


def _differ(ours: Name, theirs: Name) -> bool:
    """Whether both are names that are not weak, and not the same one."""
    both = firm((ours, theirs))
    return None not in both and ours != theirs


def unified(left: Names, right: Names) -> Names:
    """Match names from the right, raising on a conflict. The result may repeat a name."""
    if left == right:
        return left
    ndim = max(len(left), len(right))
    for ours, theirs in zip(widened(left, ndim), widened(right, ndim), strict=True):
        if _differ(ours, theirs):
            dispute_broadcast(left, right, f"{ours!r} meets {theirs!r}")
    return agreed(left, right)


def agreed(left: Names, right: Names) -> Names:
    """Match names from the right, leaving a dimension unnamed where they differ."""
    ndim = max(len(left), len(right))
    pairs = zip(widened(left, ndim), widened(right, ndim), strict=True)
    return tuple([sole(pair)[0] for pair in pairs])


def sole(candidates: Sequence[Name]) -> Names:
    """One dimension, which is named if the candidates that have a name agree on it."""
    names: list[Name] = [name for name in firm(tuple(candidates)) if name is not None]
    names = names or [name for name in candidates if shown(name) is not None]
    names = names or [name for name in candidates if name is not None]
    return (names[0],) if names and occurrences(names, names[0]) == len(names) else blank(1)


def require_contracted(left: Name, right: Name) -> None:
    if STATE.mode == "strict" and _differ(left, right):
        dispute(f"{left!r} is contracted with {right!r}. Transpose an operand, or rename() one.")


def require_placed(what: str, given: Names, expected: Names, others: Names = ()) -> None:
    """For an argument whose dimensions stand for `expected`, matched from the right.

    A name at the wrong place, or among the `others`, is an error. One that is merely different is
    an error only under "strict".
    """
    ndim = max(len(given), len(expected))
    for name, wanted in zip(firm(widened(given, ndim)), widened(expected, ndim), strict=True):
        if name is not None and name != shown(wanted):
            is_misplaced = name in expected or name in others
            if is_misplaced or (STATE.mode == "strict" and _differ(name, wanted)):
                dispute(
                    f"{what} has names {visible(given)}, but its dimensions stand for "
                    f"{visible(expected)}: {name!r} is out of place. Use align_to() on it or on "
                    "the input, or rename() if they mean the same."
                )


def ellipsis_position(names: Sequence[Any]) -> int | None:
    found = [i for i, name in enumerate(names) if name is Ellipsis or name == "..."]
    if len(found) > 1:
        raise NamingError(f"names {tuple(names)} hold more than one '...'. Keep at most one.")
    return found[0] if found else None


def with_ellipsis_filled(names: tuple[Any, ...], current: Names) -> tuple[Any, ...]:
    at = ellipsis_position(names)
    if at is None:
        return names
    return replaced(names, at, *current[at : max(0, len(current) - (len(names) - at - 1))])
