"""CSV in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import IO


def encode(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """The bytes of the file."""
    write(text := io.StringIO(), header, rows)
    return text.getvalue().encode()


def write(text: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Short rows are filled up with empty cells."""
    writer = csv.writer(text)
    writer.writerow(map(_inert, header))
    writer.writerows([*map(_inert, row), *[""] * (len(header) - len(row))] for row in rows)


def _inert(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe stops that."""
    is_formula = isinstance(cell, str) and re.match(r"(?![+-]\d+\Z)\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if is_formula else cell
