"""Shows results as tables in a notebook."""

import html
from collections.abc import Iterable, Sequence

_MOST_ROWS = 60


def table(header: Sequence[str], rows: Sequence[Iterable[object]], caption: str = "") -> str:
    """Returns the first rows as an HTML table, with all text escaped."""

    def row(tag: str, cells: Iterable[object]) -> str:
        texts = (f"{c:.3f}" if isinstance(c, float) else "" if c is None else str(c) for c in cells)
        return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

    if len(rows) > _MOST_ROWS:
        caption = f"{caption} The first {_MOST_ROWS} of {len(rows):,} rows.".strip()
    body = row("th", header) + "".join(row("td", cells) for cells in rows[:_MOST_ROWS])
    return f"<table><caption>{html.escape(caption)}</caption>{body}</table>"
