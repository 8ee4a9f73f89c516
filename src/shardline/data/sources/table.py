"""The rows of a CSV or TSV label file, whatever its delimiter and the names of its columns."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from shardline.config import Data
from shardline.data import filenames
from shardline.errors import InputError, some

# In order of preference, lower-cased and without spaces or punctuation.
_USUAL = {
    "path": (
        "path filepath imagepath imgpath relativepath filename file imagefile imagename "
        "gcsfilepath uri imageuri url image img images filepaths imageid id name"
    ),
    "label": (
        "label classname labelname class category breed species target labels tags classid "
        "labelid diagnosis dx"
    ),
    "split": "split set subset dataset mluse partition usage",
    "group": "group groupid patient patientid subject subjectid lesionid video videoid",
}
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30


@dataclass(slots=True)
class Row:
    number: int
    path: str
    labels: list[str]
    split: str = ""
    group: str = ""


Cells = tuple[int, list[str]]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _cells(content: str, delimiter: str, name: str) -> Iterator[Cells]:
    """The rows that are not empty, numbered as a spreadsheet shows them."""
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


def _columns(header: list[str], settings: Data) -> dict[str, int]:
    plain, columns = [_plain(cell) for cell in header], dict[str, int]()
    given = {role: getattr(settings, f"{role}_column") for role in _USUAL}
    for role in sorted(_USUAL, key=lambda role: not given[role]):
        for wanted in [_plain(given[role])] if given[role] else _USUAL[role].split():
            if wanted in plain and plain.index(wanted) not in columns.values():
                columns[role] = plain.index(wanted)
                break
    return columns


def read(content: str, name: str, settings: Data) -> tuple[list[Row], list[str]]:
    """The rows, and notes on what had to be chosen."""
    starts = {
        d: list(itertools.islice(_cells(content, d, name), _HEADER_WITHIN)) for d in _DELIMITERS
    }
    candidates = sorted(
        (number, -len(cells), delimiter, cells)
        for delimiter, rows in starts.items()
        for number, cells in rows
        if len(cells) > 1
    )
    for number, _, delimiter, cells in candidates:
        rest = (row for row in _cells(content, delimiter, name) if row[0] > number)
        if any(map(_is_path, cells[:2])):
            if number > 1 and any(
                n < number and d == delimiter and all(c[:2]) for n, _, d, c in candidates
            ):
                break  # The row above is a header that we do not know.
            # Rows with no path, above the first that has one, are a title.
            rows = itertools.dropwhile(
                lambda row: not any(map(_is_path, row[1])), _cells(content, delimiter, name)
            )
            return [_headerless(row, name) for row in rows], []
        columns = _columns(cells, settings)
        if "path" in columns and (
            found := _with_header(cells, list(rest), columns, name, settings)
        ):
            return found
    seen = min(candidates, key=lambda candidate: candidate[1::-1])[3] if candidates else []
    raise InputError(
        f"{name} has no header with a path column and a label column; "
        f"found {some(seen, 12) or 'no columns'}.\n"
        "Name them with data.path_column and data.label_column."
    )


def _with_header(
    header: list[str], rows: list[Cells], columns: dict[str, int], name: str, settings: Data
) -> tuple[list[Row], list[str]] | None:
    plain = [_plain(cell) for cell in header]
    others = [at for at, cell in enumerate(header) if cell and at not in columns.values()]
    flags = [
        at for at in others if all(_flag(cells[at : at + 1]) is not None for _, cells in rows[:1])
    ]
    one_hot = len(flags) > 1 and "label" not in columns and not settings.label_column
    if "label" not in columns and not one_hot:
        return None
    for role in _USUAL:
        if (wanted := getattr(settings, f"{role}_column")) and role not in columns:
            raise InputError(f"data.{role}_column={wanted}: {name} has only {some(header, 12)}.")
        if role in columns and plain.count(plain[columns[role]]) > 1:
            raise InputError(f"{name} has two columns named {header[columns[role]]!r}. Rename one.")
    notes = []
    if rivals := [header[at] for at in others if plain[at] in _USUAL["label"].split()]:
        chosen = header[columns["label"]] if not one_hot else "the 0/1 columns"
        notes += (
            []
            if settings.label_column
            else [f"Labels come from {chosen!r}, not {some(rivals)}; data.label_column chooses."]
        )
    if "group" in columns and not settings.group_column and plain[columns["group"]] != "group":
        notes.append(f"Images that share a {header[columns['group']]!r} stay in one split.")

    parsed = []
    for number, cells in rows:
        if cells == header:  # Files were joined end to end.
            continue
        cells = cells + [""] * (len(header) - len(cells))
        value = {role: cells[at] for role, at in columns.items()}
        if any("\n" in cell for cell in value.values()):
            raise InputError(
                f"{name}, row {number}: a cell runs over several lines. Is a quote left open?"
            )
        if one_hot:
            if unclear := [header[at] for at in flags if _flag(cells[at : at + 1]) is None]:
                raise InputError(f"{name}, row {number}: expected 0 or 1 under {some(unclear)}.")
            labels = [header[at] for at in flags if _flag([cells[at]]) and plain[at] != "unlabeled"]
        else:  # Cells past the header are further labels.
            labels = list(filter(None, [value["label"], *cells[len(header) :]]))
        split = parse_split(value.get("split", ""), name, number)
        parsed.append(Row(number, value["path"], labels, split, value.get("group", "")))
    if not one_hot:
        _separate_lists(parsed, plural=plain[columns["label"]] in ("labels", "tags"))
    return parsed, notes


def _flag(cell: list[str]) -> bool | None:
    """A cell of a one-hot column; None if it is missing or neither 0 nor 1."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell[0]))
    except (IndexError, ValueError):
        return None


def _separate_lists(rows: list[Row], plural: bool) -> None:
    """`cat;dog` is two labels. So is `cat, dog` if both also stand alone; `Lion, Asian` is one."""
    alone = {row.labels[0] for row in rows if len(row.labels) == 1}
    lists = {}
    for label in alone:
        is_list = label.startswith("[") and label.endswith("]")
        parts = [
            part.strip(" '\"") for part in re.split(r"[;|,]", label[1:-1] if is_list else label)
        ]
        if plural and len(parts) == 1:
            parts, is_list = label.split(), False
        if (
            len(parts) > 1
            and all(parts)
            and (is_list or re.search(r"[;|]", label) or alone >= set(parts))
        ):
            lists[label] = parts
    for row in rows:
        row.labels = lists.get(row.labels[0], row.labels) if len(row.labels) == 1 else row.labels


def _headerless(row: Cells, name: str) -> Row:
    """Vertex AI's import format, `[ML_USE,]PATH[,LABEL...]`, which also covers `path,label`."""
    number, cells = row
    split, path, *labels = ["", *cells] if _is_path(cells[0]) or len(cells) == 1 else cells
    return Row(number, path, list(filter(None, labels)), parse_split(split, name, number))


def parse_split(cell: str, name: str, number: int) -> str:
    split = filenames.split_named(cell)
    if not split and cell.lower() not in ("", "unassigned"):
        raise InputError(
            f"{name}, row {number}: {cell!r} is not a split. Expected train, validation, test or "
            "nothing; data.split_column names another column."
        )
    return split
