"""CSV in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import IO

_FORMULA = re.compile(r"'*(?:(?![+-]\d+\Z)\s*[=+\-@]|[\t\r])")
"""Also after apostrophes of the user's own, so that reading can tell those from ours."""


def encode(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """The bytes of the file."""
    write(text := io.StringIO(), header, rows)
    return text.getvalue().encode()


def write(text: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Short rows are filled up with empty cells."""
    writer = csv.writer(text)
    writer.writerow(map(_inert, header))
    writer.writerows([*map(_inert, row), *[""] * (len(header) - len(row))] for row in rows)


def as_written(cell: str) -> str:
    """The text that `write` was given for a cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _inert(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe stops that."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
