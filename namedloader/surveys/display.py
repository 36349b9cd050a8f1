"""A survey as text, and as HTML."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..tensor.containers import Path, format_path
from .results import Field, Finding
from .verdict import number_text

_HEADER = ("field", "type", "dtype", "sizes", "values", "non-finite", "classes")
_MOST_ROWS, _MOST_LINES, _MOST_INDICES, _MOST_CLASSES = 40, 20, 5, 4
_LONGEST_CELL, _LONGEST_TEXT = 60, 200
_CHART_WIDTH, _CHART_HEIGHT = 120, 24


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


def _cells(path: Path, field: Field) -> list[str]:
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


def _lines(page: Page) -> list[str]:
    """One for all findings that differ only in their index, or in an exception's message."""
    groups: dict[object, list[Finding]] = {}
    for each in page.findings:
        text = each.text.partition(":")[0] if each.kind == "error" else each.text
        groups.setdefault((each.field, each.kind if each.kind == "values" else text), []).append(
            each
        )
    lines = []
    for group in list(groups.values())[:_MOST_LINES]:
        indices = ", ".join(repr(each.index) for each in group[:_MOST_INDICES])
        indices += f" and {len(group) - _MOST_INDICES:,} more" * (len(group) > _MOST_INDICES)
        what = f"{format_path('', group[0].field)} {group[0].text}".strip()
        line = f"sample{'s' * (len(group) > 1)} {indices}: {what[:_LONGEST_TEXT]}"
        lines.append(_short(line, 4 * _LONGEST_TEXT))
    return lines + [f"and {len(groups) - _MOST_LINES:,} more kinds"] * (len(groups) > _MOST_LINES)


def _verdict(page: Page) -> str:
    count = len({each.index for each in page.findings})
    return f"Findings in {count:,} sample{'s' * (count > 1)}:" if count else "No findings."


def _more_fields(page: Page) -> list[str]:
    more = len(page.fields) - _MOST_ROWS
    return [f"and {more:,} more fields"] if more > 0 else []


def as_text(page: Page) -> str:
    rows = [_HEADER, *(_cells(*item) for item in list(page.fields.items())[:_MOST_ROWS])]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    table = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)] + _more_fields(page)
    findings = [_verdict(page), *(f"  {line}" for line in _lines(page)), *page.notes]
    options = ["Options:", *(f"  {line}" for line in page.code.splitlines())] if page.code else []
    return "\n\n".join(
        "\n".join(part) for part in ([page.heading], table, findings, options) if part
    )


def _tag(name: str, text: str) -> str:
    style = ' style="text-align: left"' if name in ("td", "th") else ""
    return f"<{name}{style}>{html.escape(text)}</{name}>"


def _chart(bars: Sequence[tuple[str, int]]) -> str:
    if not bars:
        return ""
    width, tallest = _CHART_WIDTH / len(bars), max(count for _, count in bars)
    shapes = []
    for at, (label, count) in enumerate(bars):
        height = max(_CHART_HEIGHT * count / tallest, 1) if count else 0
        shapes.append(
            f'<rect x="{at * width:.1f}" y="{_CHART_HEIGHT - height:.1f}" width="{0.9 * width:.1f}"'
            f' height="{height:.1f}">{_tag("title", f"{label}: {count:,}")}</rect>'
        )
    size = f'width="{_CHART_WIDTH}" height="{_CHART_HEIGHT}"'
    return f'<svg {size} fill="steelblue" role="img">{"".join(shapes)}</svg>'


def as_html(page: Page) -> str:
    rows = ["".join(_tag("th", title) for title in (*_HEADER, "histogram"))]
    for path, field in list(page.fields.items())[:_MOST_ROWS]:
        cells = "".join(_tag("td", cell) for cell in _cells(path, field))
        rows.append(f"{cells}<td>{_chart(field.histogram)}</td>")
    parts = [
        _tag("p", page.heading),
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>",
        *(_tag("p", text) for text in [*_more_fields(page), _verdict(page)]),
        f"<ul>{''.join(_tag('li', line) for line in _lines(page))}</ul>",
        *(_tag("p", note) for note in page.notes),
        _tag("pre", page.code),
    ]
    return f"<div>{''.join(parts)}</div>"
