"""Label files of plain text: CSV with any usual delimiter, and lists with spaces."""

import csv
import functools
import io
import re
from collections.abc import Iterator

from shardline.errors import InputError
from shardline.settings import Data
from shardline.sources import filenames
from shardline.sources.label_files import grids
from shardline.sources.label_files.rows import Cells, LabelTable

_DELIMITERS = ",;\t|"
_SPACED = re.compile(
    rf"(?P<path>[^,;|\t]+{filenames.IMAGE_ENDING[:-1]})"
    r"(?: +(?=[^ ,;|])|\t(?=\d+,))(?P<labels>[^\s,;|]+|\d+([ ,]+\d+)+)",
    re.IGNORECASE,
)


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


def read(content: str, name: str, settings: Data) -> LabelTable:
    """The rows of the label file `name`."""
    if spaced := _spaced_list(content):
        return grids.without_header(spaced, name)
    ways = [functools.partial(_cells, content, delimiter, name) for delimiter in _DELIMITERS]
    return grids.read(ways, name, settings)


def _spaced_list(content: str) -> list[Cells]:
    """Lines of a path, a space, and a word or some numbers. The path may hold spaces too."""
    rows = []
    for number, line in enumerate(io.StringIO(content, newline=None), 1):
        if match := _SPACED.fullmatch(line.strip()):
            rows.append((number, [match["path"], *re.split(r"[ ,]+", match["labels"])]))
        elif line.strip():
            return []
    return rows
