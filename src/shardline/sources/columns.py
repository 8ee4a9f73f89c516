"""Parses the rows below a header. Labels are in one column, maybe as lists, or in 0/1 columns."""

import ast
import collections
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.records.datasets import SPLITS, Split
from shardline.settings import Data
from shardline.sources import own_tables
from shardline.sources.records import flatten_all
from shardline.sources.roles import (
    Cells,
    LabelRow,
    LabelTable,
    NoLabels,
    NotClassificationData,
    Roles,
    UnnamedLabels,
    could_be_classes,
    flag,
    parse_split,
    plain,
)
from shardline.table import filenames

Lists = dict[str, list[str]]
Labeller = Callable[[LabelRow, list[str]], LabelRow]
"""A function that returns a row with the labels found in its cells."""

_PLURAL = re.compile(r".*(labels|tags|classes|categories|targets|choices|ids)")
_BOXES = {"xmin", "bbox", "boxes", "objects", "encodedpixels", "rle", "mask", "maskpath"}
_SWALLOWED_ROW = re.compile(r"[\r\n].*[,;|\t]")
_BLANK_ON_PURPOSE = 0.05


def as_cell(value: object) -> str:
    """Returns a workbook or JSON value as the text that a CSV file would hold."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else filenames.trim(str(value))


def _parse_label_lists(roles: Roles) -> tuple[Lists, list[str]]:
    """Returns the labels of each cell that is a list, and a note if other cells might be lists."""
    if "label" not in roles.of:
        return {}, []
    title, wanted = roles.header[roles.of["label"]], roles.settings.multi_label
    cells = set(roles.cells(roles.of["label"])) - {""}
    lists = {cell: items for cell in cells if (items := _parse_list_literal(cell)) is not None}
    lists = _split_at("[;|]", cells) | lists
    alone = cells - lists.keys()
    for separator in "," if lists else ", ":
        parts = _split_at(separator, alone)
        names = {name for cell in alone for name in parts.get(cell, [cell])}
        # `cat, dog` is a list if both words are also whole cells; `Lion, Asian` is one name.
        proven = {cell: found for cell, found in parts.items() if alone.issuperset(found)}
        lengths = {len(parts.get(cell, [cell])) for cell in alone}
        are_combinations = len(alone) > len(names) and len(lengths) > 1
        may_be_lists = (
            separator == "," or _PLURAL.fullmatch(plain(title)) or all(map(str.isdigit, names))
        )
        if parts and wanted is True and (proven or not lists):
            return lists | parts, []
        if may_be_lists and wanted == "auto" and are_combinations:
            return lists | parts, []
        if may_be_lists and proven:
            is_the_rule = wanted == "auto" and 2 * len(proven) > len(parts)
            return lists | (parts if is_the_rule else proven), []
        if parts and wanted == "auto" and _may_be_tags(parts, alone, len(names)):
            example = max(parts, key=lambda cell: (len(parts[cell]), cell))
            return lists, [
                f"A cell such as {example!r} is read as one class. If it is several labels, set "
                "data.multi_label=true."
            ]
    return lists, []


def _may_be_tags(parts: Lists, cells: set[str], names: int) -> bool:
    """Returns whether the words recur, or many cells equal another cell plus one word."""
    sets = {frozenset(parts.get(cell, [cell])) for cell in cells}
    extended = sum(any(words - {word} in sets for word in words) for words in sets)
    return len(cells) > names or 3 * extended >= len(cells)


def _split_at(separator: str, cells: set[str]) -> Lists:
    pattern = re.compile(r"\s+" if separator == " " else separator)
    split = {cell: [part.strip(" '\"") for part in pattern.split(cell)] for cell in cells}
    return {cell: parts for cell, parts in split.items() if len(parts) > 1 and all(parts)}


def _parse_list_literal(cell: str) -> list[str] | None:
    """Parses a JSON or Python list, or Label Studio's `{"choices": [...]}`, or returns None."""
    if cell[0] + cell[-1] not in ("[]", "{}"):
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell)
            value = value.get("choices") if isinstance(value, dict) else value
            if isinstance(value, list) and all(isinstance(v, str | int) for v in value):
                return list(filter(None, map(as_cell, value)))
    return _split_at("[;|,]", {cell[1:-1]}).get(cell[1:-1]) if cell[0] == "[" else None


def below_header(
    header: list[str], cells: Iterable[Cells], name: str, settings: Data
) -> LabelTable:
    """Parses the rows below a header. Raises NoLabels if there is no column of paths.

    `name` is the file's name, for messages. A table without labels is returned with `lacks` set.
    """
    # Skip repeated headers, which are left when two files are concatenated.
    rows = [(n, row + [""] * (len(header) - len(row))) for n, row in cells if row != header]
    if own := own_tables.kind(header):
        settings = own_tables.settings_for(header, rows, settings)
    roles = Roles(name, header, rows, settings)
    if "path" not in roles.of:
        raise _missing_column_error(roles)
    one_hot = [] if "label" in roles.of or settings.label_column else _one_hot_columns(roles)
    lacks = None if "label" in roles.of or one_hot else _missing_column_error(roles)
    if not lacks:
        roles.check()
    labelled, notes = (
        _multi_hot_labeller(roles, one_hot) if one_hot else _column_labeller(roles, bool(own))
    )
    numbered_splits = _numbered_splits(roles)
    user_columns = [
        at
        for at in roles.others
        if at not in one_hot and not (own and own_tables.is_our_title(header[at]))
    ]
    parsed = []
    for number, row in rows:
        value = {role: row[at] for role, at in roles.of.items()}
        if not own and any(map(_SWALLOWED_ROW.search, value.values())):
            raise InputError(
                f"{name}, row {number}: a cell runs over several lines. Is a quote left open?"
            )
        word = value.get("split", "")
        given = _split_from_flags(row, roles.split_flags) or numbered_splits.get(word)
        split = given or parse_split(word, name, number)
        user_values = tuple(row[at] for at in user_columns)
        bare = LabelRow(number, value["path"], None, split, value.get("group", ""), user_values)
        parsed.append(labelled(bare, row))
    if numbered_splits:
        meanings = ", ".join(f"{code} for {split}" for code, split in numbered_splits.items())
        notes.append(f"The splits in {name} are read as {meanings}.")
    has_folder = own and rows and "image_folder" in header
    return LabelTable(
        parsed,
        [header[at] for at in user_columns],
        [*roles.notes(), *notes],
        label_title=header[roles.of["label"]] if "label" in roles.of else "",
        group_title=header[roles.of["group"]] if "group" in roles.of else "",
        lacks=lacks,
        own=own,
        image_folder=rows[0][1][header.index("image_folder")] if has_folder else "",
    )


def _column_labeller(roles: Roles, is_own: bool) -> tuple[Labeller, list[str]]:
    if "label" not in roles.of:
        return lambda row, _: row, []
    at = roles.of["label"]
    if is_own:  # Shardline writes lists as JSON, so any other cell is one class name.
        cells = (cell for cell in set(roles.cells(at)) if cell.startswith(('["', "[]")))
        lists = {cell: items for cell in cells if (items := _parse_list_literal(cell)) is not None}
        notes: list[str] = []
    else:
        if any(map(_is_object, set(roles.cells(at)))):
            raise NotClassificationData(roles.name, f"objects under {roles.header[at]!r}")
        lists, notes = _parse_label_lists(roles)

    def labelled(row: LabelRow, cells: list[str]) -> LabelRow:
        if past_the_header := list(filter(None, cells[len(roles.header) :])):
            return row._replace(labels=list(filter(None, [cells[at], *past_the_header])))
        return row._replace(labels=lists.get(cells[at], [cells[at]]) if cells[at] else None)

    return labelled, notes


def _is_object(cell: str) -> bool:
    """Returns whether a cell holds JSON objects, other than Label Studio's list of choices."""
    return bool(re.match(r"""\[\s*\{\s*["']|\{\s*["'](?!choices)""", cell))


def _multi_hot_labeller(roles: Roles, columns: list[int]) -> tuple[Labeller, list[str]]:
    """Returns a labeller for multi-hot columns, and notes on how their cells are read.

    -1 means "no" in a table that has no 0, and otherwise "uncertain".
    """
    counts = collections.Counter(row[at] for _, row in roles.rows for at in columns)
    uncertain = {cell for cell in counts if cell.startswith("-") and flag(cell) is False}
    if not any(flag(cell) is False for cell in counts.keys() - uncertain):
        uncertain = set()
    blank_is_no = counts[""] > _BLANK_ON_PURPOSE * counts.total()
    notes = [f"An empty cell in {roles.name} is read as 0."] if blank_is_no else []
    if uncertain:
        notes.append(f"-1 in {roles.name} is read as uncertain; such images are set aside.")

    def labelled(row: LabelRow, cells: list[str]) -> LabelRow:
        flags = {roles.header[at]: cells[at] for at in columns}
        if not any(flags.values()):
            return row
        if uncertain.intersection(flags.values()):
            return row._replace(skipped="a label is uncertain")
        unclear = [t for t, c in flags.items() if flag(c) is None and (c or not blank_is_no)]
        if unclear:
            raise InputError(
                f"{roles.name}, row {row.number}: expected 0 or 1 under {first_few(unclear)}."
            )
        positive = [title for title, cell in flags.items() if flag(cell)]
        names = [title for title in positive if plain(title) != "unlabeled"]  # Roboflow's word.
        return row._replace(labels=names if names or not positive else None)

    return labelled, notes


def _numbered_splits(roles: Roles) -> dict[str, Split]:
    """Returns the split for each code, if the split column holds 0, 1 and 2 and is mostly 0.

    Raises NeedsChoice if the column holds no splits at all.
    """
    if "split" not in roles.of:
        return {}
    counts = collections.Counter(filter(None, roles.cells(roles.of["split"])))
    if counts.keys() == {"0", "1", "2"} and 2 * counts["0"] > counts.total():
        return dict(zip("012", SPLITS, strict=True))
    if not any(map(filenames.split_named, counts)) and set(map(str.lower, counts)) - {"unassigned"}:
        raise NeedsChoice(
            f"{roles.name}: {min(counts)!r} is not a split, and neither is anything else under "
            f"{roles.header[roles.of['split']]!r}. Expected train, validation or test. To do "
            "without that column:",
            {"data.split_column": "none"},
        )
    return {}


def from_records(
    records: Iterable[tuple[int, Mapping[str, object]]], name: str, settings: Data
) -> LabelTable:
    """Parses (row number, record) pairs like `below_header`, with the keys as column titles."""
    numbered = list(records)
    flat = flatten_all(record for _, record in numbered)
    numbered = [(number, row) for (number, _), row in zip(numbered, flat, strict=True)]
    header = list({key: None for _, record in numbered for key in record})
    rows = ((n, [as_cell(record.get(key)) for key in header]) for n, record in numbered)
    return below_header(header, rows, name, settings)


def _missing_column_error(roles: Roles) -> NoLabels:
    """Returns the error for a table with no path column or no label column, with advice."""
    found = f"found {first_few(filter(None, roles.header), 12) or 'no columns'}"
    missing = [role for role in ("path", "label") if role not in roles.of]
    problem = (
        f"{roles.name} has no {' and no '.join(f'{role} column' for role in missing)}; {found}."
    )
    if missing == ["label"] and _BOXES.intersection(map(plain, roles.header)):
        return NotClassificationData(roles.name, "a table of boxes or masks")
    flag_columns, others = _columns_of_flags(roles)
    classes = _possible_classes(roles, others)
    if missing == ["label"] and len(flag_columns) > 1:
        advice = "If the labels are its columns of 0 and 1:"
        if classes:
            advice = f"If they are in {roles.header[classes[0]]!r}, set data.label_column. {advice}"
        return UnnamedLabels(f"{problem}\n{advice}", {"data.multi_label": True})
    if missing == ["label"] and (likely := classes or flag_columns):
        titles = [roles.header[at] for at in likely[:3]]
        first, *rest = ({"data.label_column": title} for title in titles)
        return UnnamedLabels(f"{problem}\nThe labels may be in {first_few(titles)}:", first, rest)
    settings = " and ".join(f"data.{role}_column" for role in missing)
    return NoLabels(f"{problem}\nName {'them' if missing[1:] else 'it'} with {settings}.")


def _columns_of_flags(roles: Roles) -> tuple[list[int], list[int]]:
    """Splits the columns with no role into those that hold mostly 0 and 1, and the others."""

    def holds_flags(at: int) -> bool:
        filled = list(filter(None, roles.cells(at)))
        return 0 < len(filled) <= 2 * sum(flag(cell) is not None for cell in filled)

    free = [at for at in roles.others if at not in roles.split_flags]
    flag_columns = list(filter(holds_flags, free))
    return flag_columns, [at for at in free if at not in flag_columns]


def _possible_classes(roles: Roles, columns: list[int]) -> list[int]:
    return [at for at in columns if could_be_classes(roles.header[at], roles.cells(at))]


def _one_hot_columns(roles: Roles) -> list[int]:
    """Returns the 0/1 columns that hold the labels, if there are any.

    Next to a column that could be the label, 0/1 columns may be mere attributes, such as `is_dark`
    and `is_blurred`.
    """
    flag_columns, others = _columns_of_flags(roles)
    if len(flag_columns) < 2 or not others or roles.settings.multi_label is True:
        return flag_columns if len(flag_columns) > 1 else []
    covers_each = all(any(flag(row[at]) for at in flag_columns) for _, row in roles.rows)
    is_alone = not _possible_classes(roles, others)
    return flag_columns if len(roles.rows) > len(flag_columns) and (covers_each or is_alone) else []


def _split_from_flags(row: list[str], columns: dict[int, Split]) -> Split | Literal[""]:
    """Returns the split that a row's flag columns, such as `is_valid`, give it."""
    if not columns:
        return ""
    marked = {split for at, split in columns.items() if flag(row[at])}
    unmarked: Split = "test" if "train" in columns.values() else "train"
    strictest_first: tuple[Split, ...] = ("test", "validation", "train")
    return next((split for split in strictest_first if split in marked), unmarked)
