"""A survey as text. The HTML page shows the same cells and lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..tensor.containers import Path, format_path
from .results import Field, Finding
from .verdict import number_text

HEADER = ("field", "type", "dtype", "sizes", "values", "non-finite", "classes")
_MOST_ROWS, _MOST_LINES, _MOST_INDICES, _MOST_CLASSES = 40, 20, 5, 4
_LONGEST_CELL, _LONGEST_TEXT = 60, 200


class Page(NamedTuple):
    """What both forms show."""

    heading: str
    fields: Mapping[Path, Field]
    findings: Sequence[Finding]
    notes: Sequence[str]
    code: str


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def amount(nbytes: float) -> str:
    power = sum(nbytes >= 999.5 * 1000**step for step in range(4))
    return f"{nbytes / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def _short(text: str, most: int) -> str:
    """On one line, and without what a terminal would obey."""
    text = text if len(text) <= most else text[: most - 3] + "..."
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _range(low: float, high: float, between: str) -> str:
    return between.join(dict.fromkeys(map(number_text, (low, high))))


def cells_of(path: Path, field: Field) -> list[str]:
    sizes = [
        (f"{name}=" if name else "") + _range(*bounds, "..")
        for name, bounds in zip(field.names, field.sizes, strict=True)
    ]
    cells = [
        format_path("", path) or "sample",
        field.type,
        str(field.dtype or "").removeprefix("torch."),
        f"({', '.join(sizes)})" if sizes else "",
        "" if field.low is None or field.high is None else _range(field.low, field.high, " to "),
        f"{field.non_finite:,}" if field.non_finite else "",
        _classes(field),
    ]
    return [_short(cell, _LONGEST_CELL) for cell in cells]


def _classes(field: Field) -> str:
    classes = field.classes or {}
    if sum(classes.values()) < 2 * len(classes):  # They are more likely ids.
        return ""
    if len(classes) <= _MOST_CLASSES:
        return ", ".join(f"{value!r}: {count:,}" for value, count in classes.items())
    least, most = min(classes.values()), max(classes.values())
    return f"{len(classes)}, with {least:,}{f' to {most:,}' * (most > least)} each"


def line_of(group: Sequence[Finding]) -> str:
    indices = ", ".join(repr(each.index) for each in group[:_MOST_INDICES])
    indices += f" and {len(group) - _MOST_INDICES:,} more" * (len(group) > _MOST_INDICES)
    who = "the stream" if group[0].index is None else f"sample{'s' * (len(group) > 1)} {indices}"
    what = f"{format_path('', group[0].field)} {group[0].text}".strip()
    return _short(f"{who}: {what[:_LONGEST_TEXT]}", 4 * _LONGEST_TEXT)


def lines_of(page: Page, most: int = _MOST_LINES) -> list[str]:
    """One for all findings that differ only in their index, or in an exception's message."""
    groups: dict[object, list[Finding]] = {}
    for each in page.findings:
        text = each.text.partition(":")[0] if each.kind == "error" else each.text
        groups.setdefault(
            (each.field, each.kind if each.kind in ("values", "length") else text), []
        ).append(each)
    lines = list(map(line_of, list(groups.values())[:most]))
    return lines + [f"and {len(groups) - most:,} more kinds"] * (len(groups) > most)


def verdict_of(page: Page) -> str:
    count = len({each.index for each in page.findings} - {None})
    where = f" in {count:,} sample{'s' * (count > 1)}" if count else ""
    return f"Findings{where}:" if page.findings else "No findings."


def _more_fields(page: Page) -> list[str]:
    more = len(page.fields) - _MOST_ROWS
    return [f"and {more:,} more fields"] if more > 0 else []


def as_text(page: Page) -> str:
    rows = [HEADER, *(cells_of(*item) for item in list(page.fields.items())[:_MOST_ROWS])]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    table = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)] + _more_fields(page)
    findings = [verdict_of(page), *(f"  {line}" for line in lines_of(page)), *page.notes]
    options = ["Options:", *(f"  {line}" for line in page.code.splitlines())] if page.code else []
    return "\n\n".join(
        "\n".join(part) for part in ([page.heading], table, findings, options) if part
    )
