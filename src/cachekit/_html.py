"""Renders HTML tables for notebooks. All text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

_CELL_STYLE = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'


def render_table(rows: Sequence[Sequence[object]], notes: Iterable[str] = ()) -> str:
    """Render `rows` as a table, followed by a paragraph for each of `notes`.

    The first row is the header. If it is the only row, the table is omitted.
    """
    header, *body = rows
    paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes if note)
    if not body:
        return paragraphs
    body_html = "".join(_render_row(row, "td") for row in body)
    return f"<table>{_render_row(header, 'th')}{body_html}</table>{paragraphs}"


def _render_row(cells: Sequence[object], tag: str) -> str:
    cells_html = "".join(f"<{tag} {_CELL_STYLE}>{escape(str(cell))}</{tag}>" for cell in cells)
    return f"<tr>{cells_html}</tr>"
