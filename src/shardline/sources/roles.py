"""The rows of a label file, and which column is the path, the label, the split and the group."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.records.datasets import Split
from shardline.settings import Data
from shardline.sources.found import for_another_job
from shardline.table import filenames
from shardline.table.examples import Example, encode_labels

Cells = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and the row's cells."""

Role = Literal["path", "label", "split", "group"]

# The usual titles for each role, in order of preference, normalised as by `plain`.
_USUAL_TITLES: dict[Role, str] = {
    "path": (
        "path filepath imagepath imgpath relativepath filename file imagefile imagename "
        "gcsfilepath uri imageuri url image img images filepaths filenames imagepaths imagenames "
        "imagefilename imgname fname imageindex imageid id name imageids imgid idcode "
        "sourceref folder directory dir"
    ),
    "label": (
        "label classname labelname class category breed species target labels tags classid labelid "
        "diagnosis dx classes categories classnames labelnames classlabel classlabels imagelabel "
        "imagelabels targets tag cls choice choices finelabel findinglabels categoryid emotion "
        "tagname scientificname"
    ),
    "split": ("split set subset mluse partition usage"),
    "group": ("group groupid patient patientid subjectid lesionid videoid"),
}
GROUP_WORD = (
    "(?:patient|subject|lesion|video|clip|person|participant|individual|driver|case|study|series"
    "|session|sequence|seq|burst|slide|specimen|group)"
)
_OFTEN_GROUPS = re.compile(rf"{GROUP_WORD}(s|ids?|(instance)?uid|no|nr|number|name|code)?")
"""Titles that usually name a group column.

The values must look like groups too, because `subject` may mean what the image shows.
"""
_SOMETIMES_GROUPS = re.compile(r".+ids?|sender|author|user|owner|photographer|album")
_EQUIPMENT = re.compile(r"(camera|device|site|location|batch|lot|line|machine|station)(ids?)?")
"""Titles of equipment columns, which are not used as groups unless the user chooses so.

In production the model will mostly see the same equipment again.
"""
_METADATA = re.compile(
    r".*(licen[cs]e|author|credit|copyright|attribution|photographer|source|url|width|height|size"
    r"|date|time|year|format|fold|split).*|sex|gender|age|view|mode|channels|[xy](min|max|\d)?"
)
"""Titles of metadata columns, which describe an image's origin or file and not its content."""
_NOT_THE_TRUTH = re.compile("predict|suggest|model|object|shape|region")
FEWEST_GROUPS = 10
_FLAGS = {"true": True, "false": False, "yes": True, "no": False}


class NoLabels(InputError):
    """Raised for a file that may be valid, but is not a table of images and their labels."""


class UnnamedLabels(NoLabels, NeedsChoice):
    """Raised for a table in which some column may hold the labels, but none has a label title."""


class NotClassificationData(NoLabels):
    """Raised for detection or segmentation annotations, such as boxes, outlines or masks."""

    def __init__(self, name: str, what: str) -> None:
        super().__init__(name, what)

    def __str__(self) -> str:
        return for_another_job(*self.args)


class LabelRow(NamedTuple):
    """What a label file says about one image."""

    number: int
    path: str
    labels: list[str] | None
    """The labels: None if the image is unlabelled, and an empty list if no label applies."""
    split: Split | Literal[""] = ""
    group: str = ""
    user_values: tuple[str, ...] = ()
    skipped: str = ""
    """The reason to ignore this row, if the label file itself gives one."""

    def applied_to(self, file: Example) -> Example:
        """Returns the file's example with this row's label, split, group and other values."""
        example = file._replace(
            row=self.number,
            listed_as="" if self.path == file.path else filenames.printable(self.path),
            label=encode_labels(self.labels),
            split=self.split or file.split,
            group=self.group or file.group,
            user_values=self.user_values,
        )
        return example.with_outcome("ignored", self.skipped) if self.skipped else example


class LabelTable(NamedTuple):
    """A parsed label file: its rows, the titles of their `user_values`, and notes for the user."""

    rows: list[LabelRow]
    user_titles: Sequence[str] = ()
    notes: Sequence[str] = ()
    label_title: str = ""
    """The title of the label column, or empty if labels were found by position or by content."""
    lacks: NoLabels | None = None
    """The error that explains why there are no labels, if the file only lists images or splits."""
    own: str = ""
    """A description of the table if Shardline wrote it, and otherwise empty."""
    image_folder: str = ""
    """The folder that the paths are relative to, if the table names one."""
    group_title: str = ""
    """The title of the column that gives the groups, if there is one."""

    def with_labels(self) -> "LabelTable":
        """Returns this table, or raises `lacks` if it has no labels."""
        if self.lacks:
            raise self.lacks
        return self


def parse_split(cell: str, name: str, number: int) -> Split | Literal[""]:
    """Returns the split that a cell names, or "" if it is empty or `unassigned`.

    Raises InputError for any other text, citing row `number` of the file `name`.
    """
    split = filenames.split_named(cell)
    if not split and cell.lower() not in ("", "unassigned"):
        raise InputError(
            f"{name}, row {number}: {cell!r} is not a split. Expected train, validation, test or "
            "nothing."
        )
    return split


def plain(title: str) -> str:
    """Returns a title in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", title.casefold())


def flag(cell: str) -> bool | None:
    """Returns the value of a yes-or-no cell, or None for any other text. -1 counts as no."""
    try:
        return {-1.0: False, 0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _FLAGS.get(cell.lower())


def is_label_title(title: str) -> bool:
    """Returns whether a title is one of the usual names of a label column."""
    return _for_matching(title) in _USUAL_TITLES["label"].split()


def _for_matching(title: str) -> str:
    """Returns the part of a title that says what the column is: `tags` for `image.tags.name`."""
    *outer, last = map(plain, title.split("."))
    if not outer or any(_NOT_THE_TRUTH.search(part) for part in outer):
        return plain(title)
    if last in ("name", "displayname", "value", "text") and is_label_title(outer[-1]):
        return outer[-1]
    is_usual = last in _USUAL_TITLES["label"].split() or re.search("path|file|split", last)
    return last if is_usual and not last.endswith("id") else plain(title)


def is_word_for_a_group(name: str) -> bool:
    """Returns whether a name usually denotes a group, such as `patient` or `video_id`."""
    return bool(_OFTEN_GROUPS.fullmatch(plain(name)))


def is_equipment(name: str) -> bool:
    """Returns whether a name denotes equipment or a site, such as `camera` or `lot_id`."""
    return bool(_EQUIPMENT.fullmatch(plain(name)))


def could_be_classes(title: str, cells: Sequence[str]) -> bool:
    """Returns whether a column could hold classes: a few recurring values, and a fitting title."""
    others = (_METADATA, _OFTEN_GROUPS, _EQUIPMENT)
    if any(kind.fullmatch(plain(title)) for kind in others):
        return False
    return 2 <= len(set(cells)) <= max(2, len(cells) / 2)


def may_name_groups(title: str) -> bool:
    """Returns whether a title, such as `sender_id`, suggests a group column.

    Such a column is treated as groups only if it has enough recurring values.
    """
    return bool(
        _SOMETIMES_GROUPS.fullmatch(plain(title)) and not _EQUIPMENT.fullmatch(plain(title))
    )


def by_title(header: list[str], settings: Data) -> dict[Role, int]:
    """Returns the column index for each role, from the settings or else from the usual titles."""
    roles: dict[Role, int] = {}
    for role in sorted(_USUAL_TITLES, key=lambda role: not _configured_column(settings, role)):
        given = _configured_column(settings, role)
        titles = list(map(plain if given else _for_matching, header))
        for wanted in [plain(given)] if given else _USUAL_TITLES[role].split():
            if wanted in titles and titles.index(wanted) not in roles.values():
                roles[role] = titles.index(wanted)
                break
    return roles


def _configured_column(settings: Data, role: Role) -> str:
    return str(getattr(settings, f"{role}_column"))


@dataclass
class Roles:
    """Assigns roles to the columns of one table, by title or, failing that, by their cells.

    `of` maps each role that was found to its column index.
    """

    name: str
    header: list[str]
    rows: list[Cells]
    settings: Data

    def __post_init__(self) -> None:
        self.of = by_title(self.header, self.settings)
        needs_guess = "path" not in self.of and not self.settings.path_column
        if needs_guess and (key := self._guess_path_column()) is not None:
            self.of["path"] = key
        self.split_flags = self._split_flags()
        """Columns such as `is_valid`, each with the split that it marks."""
        if self.of.get("split") in self.split_flags:
            del self.of["split"]
        if "group" not in self.of and not self.settings.group_column:
            for at in self._possible_groups(_OFTEN_GROUPS, FEWEST_GROUPS)[:1]:
                self.of["group"] = at

    @property
    def others(self) -> list[int]:
        """The indices of the columns that have a title but no role."""
        return [at for at, title in enumerate(self.header) if title and at not in self.of.values()]

    def cells(self, at: int) -> list[str]:
        """Returns the cells of the column at index `at`."""
        return [row[at] for _, row in self.rows]

    def _guess_path_column(self) -> int | None:
        """Returns a column of image names, or else one with a row for each patient or clip."""
        for at in self.others:
            if self._names_images(at):
                return at
        for at, title in enumerate(self.header):
            if is_word_for_a_group(title) and 0 < len(self.rows) == len(set(self.cells(at))):
                return at
        return None

    def _names_images(self, at: int) -> bool:
        sample = [row[at] for _, row in self.rows[:50]]
        return 2 * sum(bool(filenames.named_as_image(cell)) for cell in sample) > len(sample)

    def _split_flags(self) -> dict[int, Split]:
        given = self.settings.split_column
        candidates = [] if given else self.others
        if "split" in self.of:
            candidates = [self.of["split"]]
        found: dict[int, Split] = {}
        for at in candidates:
            words = filenames.words(self.header[at])
            split = filenames.split_within(self.header[at])
            # Among one-hot columns, a bare `train` is a class.
            is_named = given or words[:1] == ["is"] or (len(words) == 1 and "label" in self.of)
            if not (split and is_named) or None in (flags := list(map(flag, self.cells(at)))):
                continue
            # If `is_valid` is true for most rows, it describes quality and not a split.
            if given or split == "train" or 2 * flags.count(True) <= len(flags):
                found[at] = split
        return found

    def _possible_groups(self, titles: re.Pattern[str], fewest: int) -> list[int]:
        def has_groups(at: int) -> bool:
            cells = self.cells(at)
            values = set(cells) - {""}
            is_label_again = "label" in self.of and len(
                set(zip(cells, labels := self.cells(self.of["label"]), strict=True))
            ) == len(set(labels))
            return fewest <= len(values) < sum(map(bool, cells)) and not is_label_again

        return [a for a in self.others if titles.fullmatch(plain(self.header[a])) and has_groups(a)]

    def check(self) -> None:
        """Raises InputError if a column named in the settings is missing, or a used one repeats."""
        titles = list(map(plain, self.header))
        for role in _USUAL_TITLES:
            if (wanted := _configured_column(self.settings, role)) not in ("", "none") and (
                plain(wanted) not in titles
            ):
                raise InputError(
                    f"data.{role}_column={wanted}: {self.name} has only "
                    f"{first_few(self.header, 12)}."
                )
        for at in self.of.values():
            if titles.count(titles[at]) > 1:
                raise InputError(
                    f"{self.name} has two columns named {self.header[at]!r}. Rename one."
                )

    def notes(self) -> Iterator[str]:
        """Yields a note on each automatic choice of column that the user might want to override."""
        header, settings = self.header, self.settings
        if "label" in self.of and not settings.label_column:
            chosen = header[self.of["label"]]
            if alternatives := [
                title for title in header if title != chosen and is_label_title(title)
            ]:
                yield (
                    f"Labels come from {chosen!r}, not {first_few(alternatives)}; "
                    "data.label_column chooses."
                )
        if self.split_flags and not settings.split_column:
            titles = first_few(header[at] for at in self.split_flags)
            yield f"Splits come from {titles} in {self.name}; data.split_column=none ignores that."
        if settings.group_column:
            return
        if "group" not in self.of:
            kinds = (_OFTEN_GROUPS, _SOMETIMES_GROUPS, _EQUIPMENT)
            for at in self._possible_groups(re.compile("|".join(k.pattern for k in kinds)), 3)[:2]:
                values = len(set(self.cells(at)))
                if values < FEWEST_GROUPS or not may_name_groups(header[at]):
                    yield (
                        f"{header[at]!r} looks like a group, with {values:,} values. If images "
                        "that share one are alike, the score will be too high; "
                        f"data.group_column={header[at]} keeps them in one split."
                    )
        elif plain(title := header[self.of["group"]]) != "group":
            yield f"Images that share a {title!r} stay in one split."
