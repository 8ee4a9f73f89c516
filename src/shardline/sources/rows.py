"""The rows of a label file, whatever its format."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from shardline.errors import InputError, first_few
from shardline.records.datasets import Split
from shardline.sources import filenames
from shardline.sources.example import Example

Cells = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""


class LabelRow(NamedTuple):
    """What a label file says about one image."""

    number: int
    path: str
    labels: list[str]
    split: Split | Literal[""] = ""
    group: str = ""
    user_values: tuple[str, ...] = ()

    def applied_to(self, file: Example) -> Example:
        """The example for the file that this row names."""
        example = file._replace(
            row=self.number, split=self.split, group=self.group, user_values=self.user_values
        )
        if len(self.labels) == 1:
            return example._replace(label=filenames.class_name(self.labels[0]))
        reason = f"multi-label: {first_few(self.labels)}" if self.labels else "no label"
        return example if example.outcome else example.settled("rejected", reason)


class LabelTable(NamedTuple):
    """A label file's rows, the titles of their `user_values`, and notes on what was chosen."""

    rows: list[LabelRow]
    user_titles: Sequence[str] = ()
    notes: Sequence[str] = ()


def parse_split(cell: str, name: str, number: int) -> Split | Literal[""]:
    """The split in row `number` of the file `name`."""
    split = filenames.split_named(cell)
    if not split and cell.lower() not in ("", "unassigned"):
        raise InputError(
            f"{name}, row {number}: {cell!r} is not a split. Expected train, validation, test or "
            "nothing; data.split_column names another column, or none."
        )
    return split
