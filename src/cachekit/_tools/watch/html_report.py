"""Renders the report as an HTML page with no scripts or external resources, escaping all text."""

from html import escape
from typing import NamedTuple

from cachekit._units import escape_unprintable, format_duration

_COLORS_BY_KIND = {
    "first compile": "#999",
    "recompile": "#d55e00",
    "retrace": "#e69f00",
    "fast path miss": "#0072b2",
}
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Why did it recompile?</title>
<style>
  :root {{ color-scheme: light dark }}
  body {{ font: 15px system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }}
  table {{ width: 100%; table-layout: fixed }}
  th {{ width: 14em; text-align: left; font-weight: normal; overflow-wrap: anywhere }}
  td {{ position: relative; height: 1.4em; background: #8882 }}
  td span {{ position: absolute; top: 0; bottom: 0; min-width: 3px; border-left: 1px solid Canvas }}
  pre {{ white-space: pre-wrap; overflow-wrap: anywhere }}
</style>
<h1>Why did it recompile?</h1>
<h2>Timeline, from 0 to {length}</h2>
<p>{legend} &nbsp; Point at a bar to see its cause.</p>
<table>{rows}</table>
<h2>Findings, most expensive first</h2>
<pre>{text}</pre>
</html>
"""


class TimelineSpan(NamedTuple):
    """One bar of the timeline."""

    function: str
    kind: str
    start: float
    seconds: float
    cause: str


def render_page(text: str, timeline: list[TimelineSpan]) -> str:
    duration = max((span.start + span.seconds for span in timeline), default=0)
    bars_by_function: dict[str, list[str]] = {}
    for span in timeline:
        left, width = (100 * seconds / (duration or 1) for seconds in (span.start, span.seconds))
        style = f"left:{left:.2f}%;width:{width:.2f}%;background:{_COLORS_BY_KIND[span.kind]}"
        title = f"{span.kind}, {format_duration(span.seconds)}. {span.cause}"
        bar = f'<span style="{style}" title="{escape(title)}"></span>'
        bars_by_function.setdefault(escape_unprintable(span.function), []).append(bar)
    return _PAGE_TEMPLATE.format(
        length=format_duration(duration),
        legend=" &nbsp; ".join(
            f'<b style="color:{color}">■</b> {label}' for label, color in _COLORS_BY_KIND.items()
        ),
        rows="".join(
            f"<tr><th>{escape(label)}<td>{''.join(bars)}\n"
            for label, bars in bars_by_function.items()
        ),
        text=escape(text),
    )
