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
from shardline.table.examples import Example, written_label

Cells = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""

Role = Literal["path", "label", "split", "group"]

# In order of preference, lower-cased and without spaces or punctuation.
_USUAL: dict[Role, str] = {
    "path": (
        "path filepath imagepath imgpath relativepath filename file imagefile imagename "
        "gcsfilepath uri imageuri url image img images filepaths filenames imagepaths imagenames "
        "imagefilename imgname fname imageindex imageid id name imageids imgid idcode "
        "sourceref folder directory dir"
    ),
    "label": (
        "label classname labelname class category breed species target labels tags classid labelid "
        "diagnosis dx classes categories classnames labelnames classlabel classlabels imagelabel "
        "imagelabels targets tag cls choice choices finelabel findinglabels categoryid emotion"
    ),
    "split": ("split set subset mluse partition usage"),
    "group": ("group groupid patient patientid subjectid lesionid videoid"),
}
GROUP_WORD = (
    "(?:patient|subject|lesion|video|clip|person|participant|individual|driver|case|study|series"
    "|session|sequence|seq|burst|slide|specimen|group)"
)
_OFTEN_GROUPS = re.compile(rf"{GROUP_WORD}(s|ids?|(instance)?uid|no|nr|number|name|code)?")
"""Taken for the group only if the column also looks like one: `subject` may be what is shown."""
_SOMETIMES_GROUPS = re.compile(r".+ids?|sender|author|user|owner|photographer|album")
_EQUIPMENT = re.compile(r"(camera|device|site|location|batch|lot|line|machine|station)(ids?)?")
"""The model will mostly meet the same ones again, so holding some out is for the user to choose."""
_CIRCUMSTANCES = re.compile(
    r".*(licen[cs]e|author|credit|copyright|attribution|photographer|source|url|width|height|size"
    r"|date|time|year|format|fold|split).*|sex|gender|age|view|mode|channels|[xy](min|max|\d)?"
)
"""These say where an image came from or what its file is like, and not what it shows."""
FEWEST_GROUPS = 10
_FLAGS = {"true": True, "false": False, "yes": True, "no": False}


class NoLabels(InputError):
    """A file that may be perfectly good, but is no table of images and their labels."""


class UnnamedLabels(NoLabels, NeedsChoice):
    """A table of images in which some column may be the label, though none is called so."""


class ForAnotherJob(NoLabels):
    """Annotations that say where things are in an image."""

    def __init__(self, name: str, what: str) -> None:
        super().__init__(name, what)

    def __str__(self) -> str:
        return for_another_job(*self.args)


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
    label_title: str = ""
    """Empty where the labels were told by their place or their look."""
    lacks: NoLabels | None = None
    """Why no row has a label, in a list that only names images and perhaps their splits."""
    own: str = ""
    """What it holds, if Shardline wrote it."""
    image_folder: str = ""
    """Where its paths start, if it says so."""

    def with_labels(self) -> "LabelTable":
        """Raises `lacks`."""
        if self.lacks:
            raise self.lacks
        return self


def parse_split(cell: str, name: str, number: int) -> Split | Literal[""]:
    """The split in row `number` of the file `name`."""
    split = filenames.split_named(cell)
    if not split and cell.lower() not in ("", "unassigned"):
        raise InputError(
            f"{name}, row {number}: {cell!r} is not a split. Expected train, validation, test or "
            "nothing."
        )
    return split


def plain(title: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", title.casefold())


def flag(cell: str) -> bool | None:
    """What a cell of a yes-or-no column says, or None if it is not one."""
    try:
        return {-1.0: False, 0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _FLAGS.get(cell.lower())


def is_label_title(title: str) -> bool:
    """Whether it is one of the usual names of a label column."""
    return plain(title) in _USUAL["label"].split()


def is_word_for_a_group(name: str) -> bool:
    """Such as `patient` and `video_id`."""
    return bool(_OFTEN_GROUPS.fullmatch(plain(name)))


def is_equipment(name: str) -> bool:
    """Such as `camera` and `lot_id`."""
    return bool(_EQUIPMENT.fullmatch(plain(name)))


def could_be_classes(title: str, cells: Sequence[str]) -> bool:
    """Whether a column has a few values, which recur, and its title does not rule that out."""
    others = (_CIRCUMSTANCES, _OFTEN_GROUPS, _EQUIPMENT)
    if any(kind.fullmatch(plain(title)) for kind in others):
        return False
    return 2 <= len(set(cells)) <= max(2, len(cells) / 2)


def may_name_groups(title: str) -> bool:
    """Whether a column with enough values that recur is taken for groups, such as `sender_id`."""
    return bool(
        _SOMETIMES_GROUPS.fullmatch(plain(title)) and not _EQUIPMENT.fullmatch(plain(title))
    )


def by_title(header: list[str], settings: Data) -> dict[Role, int]:
    """The columns that the settings name, and then those with a usual name."""
    titles = [plain(title) for title in header]
    roles: dict[Role, int] = {}
    for role in sorted(_USUAL, key=lambda role: not _given(settings, role)):
        given = _given(settings, role)
        for wanted in [plain(given)] if given else _USUAL[role].split():
            if wanted in titles and titles.index(wanted) not in roles.values():
                roles[role] = titles.index(wanted)
                break
    return roles


def _given(settings: Data, role: Role) -> str:
    return str(getattr(settings, f"{role}_column"))


@dataclass
class Roles:
    """The columns of one table. What no title settles, the cells may."""

    name: str
    header: list[str]
    rows: list[Cells]
    settings: Data

    def __post_init__(self) -> None:
        self.of = by_title(self.header, self.settings)
        is_open = "path" not in self.of and not self.settings.path_column
        if is_open and (key := self._key()) is not None:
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
        """The titled columns that have no role."""
        return [at for at, title in enumerate(self.header) if title and at not in self.of.values()]

    def cells(self, at: int) -> list[str]:
        """Of one column."""
        return [row[at] for _, row in self.rows]

    def _key(self) -> int | None:
        """A column of image names, or else one with a row for each patient or clip."""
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
            # If most rows are `is_valid`, that is about their quality.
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
        """Refuses a column that the settings name and the table lacks, or that it has twice."""
        titles = list(map(plain, self.header))
        for role in _USUAL:
            if (wanted := _given(self.settings, role)) not in ("", "none") and (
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
        """On each choice that the user might make otherwise."""
        header, settings = self.header, self.settings
        if "label" in self.of and not settings.label_column:
            chosen = header[self.of["label"]]
            if rivals := [title for title in header if title != chosen and is_label_title(title)]:
                yield (
                    f"Labels come from {chosen!r}, not {first_few(rivals)}; data.label_column "
                    "chooses."
                )
        if self.split_flags and not settings.split_column:
            titles = first_few(header[at] for at in self.split_flags)
            yield f"Splits come from {titles} in {self.name}; data.split_column=none does without."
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
