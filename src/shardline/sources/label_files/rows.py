"""The rows of a label file, whatever its format."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from shardline.errors import InputError, NeedsChoice
from shardline.records.datasets import Split
from shardline.sources import filenames, foreign
from shardline.sources.example import Example, written_label

Cells = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""


class NoLabels(InputError):
    """A file that may be perfectly good, but is no table of images and their labels."""


class UnnamedLabels(NoLabels, NeedsChoice):
    """A table of images in which some column may be the label, though none is called so."""


class ForAnotherJob(NoLabels):
    """Annotations that say where things are in an image."""

    def __init__(self, name: str, what: str) -> None:
        super().__init__(name, what)

    def __str__(self) -> str:
        return foreign.for_another_job(*self.args)


class LabelRow(NamedTuple):
    """What a label file says about one image."""

    number: int
    path: str
    labels: list[str] | None
    """None if it has not been labelled; empty if no label applies to it."""
    split: Split | Literal[""] = ""
    group: str = ""
    user_values: tuple[str, ...] = ()
    skipped: str = ""
    """Why it is no example, if the file itself says so."""

    def applied_to(self, file: Example) -> Example:
        """The example for the file that this row names."""
        example = file._replace(
            row=self.number,
            listed_as="" if self.path == file.path else filenames.printable(self.path),
            label=written_label(self.labels),
            split=self.split or file.split,
            group=self.group or file.group,
            user_values=self.user_values,
        )
        return example.settled("ignored", self.skipped) if self.skipped else example


class LabelTable(NamedTuple):
    """A label file's rows, the titles of their `user_values`, and notes on what was chosen."""

    rows: list[LabelRow]
    user_titles: Sequence[str] = ()
    notes: Sequence[str] = ()
    names_its_labels: bool = True
    """False where the labels were told by their place or their look, and not by a title."""


def parse_split(cell: str, name: str, number: int) -> Split | Literal[""]:
    """The split in row `number` of the file `name`."""
    split = filenames.split_named(cell)
    if not split and cell.lower() not in ("", "unassigned"):
        raise NeedsChoice(
            f"{name}, row {number}: {cell!r} is not a split. Expected train, validation, test or "
            "nothing. Correct it, or do without that column:",
            {"data.split_column": "none"},
        )
    return split
