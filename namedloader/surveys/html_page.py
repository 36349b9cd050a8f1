"""A survey as HTML. Every text that comes from the data passes through `_tag`, which escapes it."""

from __future__ import annotations

import base64
import html
from collections.abc import Sequence

from .display import HEADER, Page, cells_of, lines_of, verdict_of
from .thumbnails import Comparison

_CHART_WIDTH, _CHART_HEIGHT, _MOST_LINES = 180, 32, 1000
_STYLE = """
.survey table { border-collapse: collapse }
.survey th, .survey td {
  padding: 0.4em 0.9em; text-align: left; border-bottom: 1px solid #8885; white-space: nowrap
}
.survey td:nth-last-child(2) { white-space: normal; min-width: 8em }
.survey .wide { overflow-x: auto }
.survey .range { display: flex; justify-content: space-between; gap: 1em; font-size: 0.75em }
.survey figure { display: inline-block; vertical-align: top; width: 15em; margin: 0 1.5em 1em 0 }
.survey img { margin-right: 0.5em; border: 1px solid #888; vertical-align: top }
.survey figcaption { font-size: 0.85em }
.survey pre { padding: 0.8em; background: #8882; overflow-x: auto }
"""


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(text.encode(errors='backslashreplace').decode())}</{name}>"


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
    ends = dict.fromkeys([bars[0][0].partition(" to ")[0], bars[-1][0].rpartition(" to ")[2]])
    return (
        f'<svg {size} fill="steelblue" role="img">{"".join(shapes)}</svg>'
        f'<div class="range">{"".join(_tag("span", end[:14]) for end in ends)}</div>'
    )


def _figure(images: Comparison) -> str:
    pictures = "".join(
        f'<img alt="{alt}" src="data:image/png;base64,{base64.b64encode(png).decode()}"/>'
        for alt, png in (("this sample", images.found), ("an ordinary sample", images.ordinary))
    )
    return f"<figure>{pictures}{_tag('figcaption', images.caption)}</figure>"


def fragment(page: Page, images: Sequence[Comparison]) -> str:
    rows = ["".join(_tag("th", title) for title in (*HEADER, "histogram"))]
    for path, field in page.fields.items():
        cells = "".join(_tag("td", cell) for cell in cells_of(path, field))
        rows.append(f"{cells}<td>{_chart(field.histogram)}</td>")
    parts = [
        f"<style>{_STYLE}</style>",
        _tag("p", page.heading),
        f'<div class="wide"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>',
        _tag("h3", verdict_of(page)),
        f"<ul>{''.join(_tag('li', line) for line in lines_of(page, _MOST_LINES))}</ul>",
        *(_tag("p", note) for note in page.notes),
        _tag("p", "Each pair shows the sample, and then an ordinary one.") * bool(images),
        *map(_figure, images),
        (_tag("h3", "Options:") + _tag("pre", page.code)) * bool(page.code),
    ]
    return f'<div class="survey">{"".join(parts)}</div>'


def document(body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>Survey</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<style>body { font-family: system-ui, sans-serif; margin: 2em; color-scheme: light dark }"
        f"</style></head><body><h1>Survey</h1>{body}</body></html>\n"
    )
