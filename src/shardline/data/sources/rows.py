"""A row of a label file, whatever its format."""

from dataclasses import dataclass

from shardline.data import filenames
from shardline.errors import InputError

Cells = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""


@dataclass(slots=True)
class Row:
    number: int
    path: str
    labels: list[str]
    split: str = ""
    group: str = ""


def parse_split(cell: str, name: str, number: int) -> str:
    split = filenames.split_named(cell)
    if not split and cell.lower() not in ("", "unassigned"):
        raise InputError(
            f"{name}, row {number}: {cell!r} is not a split. Expected train, validation, test or "
            "nothing; data.split_column names another column, or none."
        )
    return split
