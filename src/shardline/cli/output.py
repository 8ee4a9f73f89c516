"""Prints a command's result, as one JSON document or as a few human-readable lines."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import IO, TypeVar

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from shardline.records.base import Record

Shown = TypeVar("Shown")


def plain_console(file: IO[str]) -> Console:
    """Returns a Rich console that never reads labels or file names as markup or emoji codes."""
    width = None if file.isatty() else 10_000
    return Console(
        file=file, markup=False, emoji=False, highlight=False, soft_wrap=True, width=width
    )


def show(result: Shown, as_json: bool, for_people: Callable[[Shown], None]) -> None:
    """Prints a record, or a list or dictionary of records, as JSON or by calling `for_people`."""
    if as_json:
        print(json.dumps(result, indent=2, default=Record.model_dump))
    else:
        for_people(result)


def escape_controls(text: object) -> str:
    """Escapes control characters, with which a file's name could rewrite the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(text))


def line(title: str, text: str, style: str = "bold") -> None:
    """Prints one line, with its title in a fixed-width column on the left."""
    plain_console(sys.stdout).print(Text.assemble((f"{title:<10}", style), escape_controls(text)))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table in which only the last column wraps.

    If the terminal leaves that column too narrow, its cells are printed below their rows instead.
    """
    console = plain_console(sys.stdout)
    cells = [[escape_controls(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(headers, *cells, strict=True)]
    if console.width - sum(width + 2 for width in widths[:-1]) < min(40, widths[-1]):
        for number, row in enumerate([headers, *cells]):
            padded = (
                set_cell_size(cell, width) for cell, width in zip(row[:-1], widths, strict=False)
            )
            console.print("  ".join(padded).rstrip(), style=None if number else "bold")
            if number:
                console.print(Padding(Text(row[-1], "dim"), (0, 0, 0, 2)), soft_wrap=False)
        return
    drawn = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        drawn.add_column(header, no_wrap=header != headers[-1], overflow="fold")
    for row in cells:
        drawn.add_row(*map(Text, row))
    with console.capture() as captured:
        console.print(drawn, soft_wrap=False)
    print("\n".join(text.rstrip() for text in captured.get().splitlines()))


def short_path(path: str) -> str:
    """Returns the path relative to the current folder if it is inside it, and else unchanged."""
    return path.removeprefix(os.getcwd() + os.sep)
