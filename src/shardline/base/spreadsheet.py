"""Writes CSV in which a spreadsheet cannot mistake users' text for a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import IO

_FORMULA = re.compile(r"'*(?:(?![+-]\d+\Z)\s*[=+\-@]|[\t\r])")
"""Matches a cell that starts like a formula, after any leading apostrophes. Escaping those cells
too lets `as_written` tell the user's apostrophes from ours.
"""


def encode(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Returns the CSV file that `write` would write, as UTF-8."""
    write(text := io.StringIO(), header, rows)
    return text.getvalue().encode()


def write(text: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes CSV with formula-like cells escaped. Short rows are padded with empty cells."""
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, header))
    writer.writerows([*map(_escape_formula, row), *[""] * (len(header) - len(row))] for row in rows)


def as_written(cell: str) -> str:
    """Returns a cell's original text, without the apostrophe that `write` may have added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escape_formula(cell: object) -> object:
    """Prefixes an apostrophe to a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
