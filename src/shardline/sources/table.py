"""Finds the delimiter and the header of a CSV or TSV label file, and reads its rows."""

import csv
import io
import itertools
from collections.abc import Iterator

from shardline.errors import InputError, first_few
from shardline.settings import Data
from shardline.sources import columns, filenames
from shardline.sources.rows import Cells, LabelRow, LabelTable, parse_split

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30


def _cells(content: str, delimiter: str, name: str) -> Iterator[Cells]:
    """The rows that are not empty."""
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True
    )
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            cells = [cell.strip().strip("\u200b") for cell in row]
            if any(cells):
                yield number, cells
    except csv.Error as error:
        raise InputError(f"{name}, row {number + 1}: {error}. Is a quote left open?") from None


def _is_path(cell: str) -> bool:
    return cell.startswith("gs://") or bool(filenames.named_as_image(cell))


def read(content: str, name: str, settings: Data) -> LabelTable:
    """The rows of the label file `name`."""
    # The first rows from the top, each split by the delimiter that gives it most cells first.
    candidates = sorted(
        (number, -len(cells), delimiter, cells)
        for delimiter in _DELIMITERS
        for number, cells in itertools.islice(_cells(content, delimiter, name), _HEADER_WITHIN)
        if len(cells) > 1
    )
    unknown_headers: dict[str, list[str]] = {}
    for number, _, delimiter, cells in candidates:
        rows = _cells(content, delimiter, name)
        if not any(map(_is_path, cells[:2])):
            if found := columns.read(
                cells, (row for row in rows if row[0] > number), name, settings
            ):
                return found
            if sum(map(bool, cells)) > 1:
                unknown_headers.setdefault(delimiter, cells)
        elif delimiter not in unknown_headers:
            below_title = itertools.dropwhile(lambda row: not any(map(_is_path, row[1])), rows)
            return LabelTable([_headerless(row, name) for row in below_title])
    seen = max(unknown_headers.values(), key=len, default=[])
    raise InputError(
        f"{name} has no header with a path column and a label column; "
        f"found {first_few(seen, 12) or 'no columns'}.\n"
        "Name them with data.path_column and data.label_column."
    )


def _headerless(row: Cells, name: str) -> LabelRow:
    """Vertex AI's import format, `[ML_USE,]PATH[,LABEL...]`, which also covers `path,label`."""
    number, cells = row
    split, path, *labels = ["", *cells] if _is_path(cells[0]) or len(cells) == 1 else cells
    return LabelRow(number, path, list(filter(None, labels)), parse_split(split, name, number))
