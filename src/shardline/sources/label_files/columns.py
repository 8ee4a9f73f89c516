"""Reads the rows below a header."""

from collections.abc import Iterable, Mapping
from typing import Literal

from shardline.errors import InputError, first_few
from shardline.records.datasets import Split
from shardline.settings import Data
from shardline.sources.label_files import cell_lists, own_tables
from shardline.sources.label_files.roles import Roles, flag, plain
from shardline.sources.label_files.rows import (
    Cells,
    ForAnotherJob,
    LabelRow,
    LabelTable,
    NoLabels,
    UnnamedLabels,
    parse_split,
)

_BOXES = {"xmin", "bbox", "boxes", "objects", "encodedpixels", "rle", "mask", "maskpath"}


def read(header: list[str], cells: Iterable[Cells], name: str, settings: Data) -> LabelTable:
    """Raises NoLabels unless there is a column of paths, and one or several of labels.

    Raises OwnTable for a table that Shardline wrote.
    """
    # A repeated header is what joining two files leaves.
    rows = [(n, row + [""] * (len(header) - len(row))) for n, row in cells if row != header]
    own_tables.refuse_unless_chosen(header, rows, name, settings)
    roles = Roles(name, header, rows, settings)
    one_hot = [] if "label" in roles.of or settings.label_column else _one_hot_columns(roles)
    if "path" not in roles.of or not ("label" in roles.of or one_hot):
        raise _lacking(roles)
    roles.check()

    kept = [at for at in roles.others if at not in one_hot]
    lists, notes = cell_lists.separated(roles)
    parsed = []
    for number, row in rows:
        value = {role: row[at] for role, at in roles.of.items()}
        if any("\n" in cell for cell in value.values()):
            raise InputError(
                f"{name}, row {number}: a cell runs over several lines. Is a quote left open?"
            )
        if one_hot:
            labels = _marked({header[at]: row[at] for at in one_hot}, f"{name}, row {number}")
        elif further := list(filter(None, row[len(header) :])):  # Cells past the header.
            labels = list(filter(None, [value["label"], *further]))
        else:
            labels = lists.get(value["label"], [value["label"]]) if value["label"] else None
        split = _flagged(row, roles.split_flags) or parse_split(
            value.get("split", ""), name, number
        )
        theirs = tuple(row[at] for at in kept)
        parsed.append(
            LabelRow(number, value["path"], labels, split, value.get("group", ""), theirs)
        )
    return LabelTable(parsed, [header[at] for at in kept], [*roles.notes(), *notes], not one_hot)


def from_records(
    records: Iterable[tuple[int, Mapping[str, object]]], name: str, settings: Data
) -> LabelTable:
    """`read`, for numbered objects whose keys are the titles."""
    numbered = list(records)
    header = list({key: None for _, record in numbered for key in record})
    rows = ((n, [cell_lists.as_cell(record.get(key)) for key in header]) for n, record in numbered)
    return read(header, rows, name, settings)


def _lacking(roles: Roles) -> NoLabels:
    found = f"found {first_few(filter(None, roles.header), 12) or 'no columns'}"
    missing = [role for role in ("path", "label") if role not in roles.of]
    problem = (
        f"{roles.name} has no {' and no '.join(f'{role} column' for role in missing)}; {found}."
    )
    if missing == ["label"] and _BOXES.intersection(map(plain, roles.header)):
        return ForAnotherJob(roles.name, "a table of boxes or masks")
    marks, others = _columns_of_flags(roles)
    rivals = list(filter(roles.could_be_classes, others))
    if missing == ["label"] and len(marks) > 1:
        advice = "If the labels are its columns of 0 and 1:"
        if rivals:
            advice = f"If they are in {roles.header[rivals[0]]!r}, set data.label_column. {advice}"
        return UnnamedLabels(f"{problem}\n{advice}", {"data.multi_label": True})
    if missing == ["label"] and (likely := rivals or marks):
        title = roles.header[likely[0]]
        return UnnamedLabels(
            f"{problem}\nIf the labels are in {title!r}:", {"data.label_column": title}
        )
    settings = " and ".join(f"data.{role}_column" for role in missing)
    return NoLabels(f"{problem}\nName {'them' if missing[1:] else 'it'} with {settings}.")


def _columns_of_flags(roles: Roles) -> tuple[list[int], list[int]]:
    """Of those with no role: the ones that are mostly 0 and 1, and the others."""
    free = [at for at in roles.others if at not in roles.split_flags]
    counts = {at: sum(flag(cell) is not None for cell in roles.cells(at)) for at in free}
    marks = [at for at in free if 2 * counts[at] >= len(roles.rows)]
    return marks, [at for at in free if at not in marks]


def _one_hot_columns(roles: Roles) -> list[int]:
    """Beside a column that could be the label, they may be `is_dark` and `is_blurred`."""
    marks, others = _columns_of_flags(roles)
    if len(marks) < 2 or not others or roles.settings.multi_label is True:
        return marks if len(marks) > 1 else []
    covers_each = all(any(flag(row[at]) for at in marks) for _, row in roles.rows)
    is_alone = not any(map(roles.could_be_classes, others))
    return marks if len(roles.rows) > len(marks) and (covers_each or is_alone) else []


def _marked(cells: dict[str, str], where: str) -> list[str] | None:
    if unclear := [title for title, cell in cells.items() if flag(cell) is None]:
        raise InputError(f"{where}: expected 0 or 1 under {first_few(unclear)}.")
    marked = [title for title, cell in cells.items() if flag(cell)]
    names = [title for title in marked if plain(title) != "unlabeled"]  # Roboflow's word.
    return names if names or not marked else None


def _flagged(row: list[str], columns: dict[int, Split]) -> Split | Literal[""]:
    if not columns:
        return ""
    marked = {split for at, split in columns.items() if flag(row[at])}
    unmarked: Split = "test" if "train" in columns.values() else "train"
    strictest_first: tuple[Split, ...] = ("test", "validation", "train")
    return next((split for split in strictest_first if split in marked), unmarked)
