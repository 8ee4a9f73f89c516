"""Reads the rows of cells in a label file, which may have a title, a header or neither."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal

from shardline import storage
from shardline.base.errors import InputError, first_few
from shardline.records.datasets import Split
from shardline.settings import Data
from shardline.sources import roles
from shardline.sources.roles import (
    Cells,
    ForAnotherJob,
    LabelRow,
    LabelTable,
    NoLabels,
    Roles,
    UnnamedLabels,
    flag,
    parse_split,
    plain,
    refuse_own_table,
)
from shardline.table import filenames

Lists = dict[str, list[str]]

_PLURAL = re.compile(r".*(labels|tags|classes|categories|targets|choices|ids)")

_BOXES = {"xmin", "bbox", "boxes", "objects", "encodedpixels", "rle", "mask", "maskpath"}

Grid = Callable[[], Iterator[Cells]]
"""One way to cut a file into cells. Each call gives the rows that are not empty."""

_HEADER_WITHIN = 30
_BOX_CELLS = 4


def as_cell(value: object) -> str:
    """A value of a workbook or of JSON, as a CSV file would show it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip().strip("\u200b")


def separated(roles: Roles) -> tuple[Lists, list[str]]:
    """The labels in each cell that is a list, and a note if others might be."""
    if "label" not in roles.of:
        return {}, []
    title, wanted = roles.header[roles.of["label"]], roles.settings.multi_label
    cells = set(roles.cells(roles.of["label"])) - {""}
    lists = {cell: items for cell in cells if (items := _written_out(cell)) is not None}
    lists = _split_at("[;|]", cells) | lists
    alone = cells - lists.keys()
    for separator in "," if lists else ", ":
        parts = _split_at(separator, alone)
        names = {name for cell in alone for name in parts.get(cell, [cell])}
        # `cat, dog` is a list if both also stand alone; `Lion, Asian` is one name.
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
    """Whether the words recur, or many cells are another cell with one word more."""
    sets = {frozenset(parts.get(cell, [cell])) for cell in cells}
    extended = sum(any(words - {word} in sets for word in words) for words in sets)
    return len(cells) > names or 3 * extended >= len(cells)


def _split_at(separator: str, cells: set[str]) -> Lists:
    pattern = re.compile(r"\s+" if separator == " " else separator)
    split = {cell: [part.strip(" '\"") for part in pattern.split(cell)] for cell in cells}
    return {cell: parts for cell, parts in split.items() if len(parts) > 1 and all(parts)}


def _written_out(cell: str) -> list[str] | None:
    """A list as JSON or Python prints it, or Label Studio's `{"choices": [...]}`."""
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
    """Raises NoLabels unless there is a column of paths, and one or several of labels.

    Raises OwnTable for a table that Shardline wrote.
    """
    # A repeated header is what joining two files leaves.
    rows = [(n, row + [""] * (len(header) - len(row))) for n, row in cells if row != header]
    refuse_own_table(header, rows, name, settings)
    roles = Roles(name, header, rows, settings)
    one_hot = [] if "label" in roles.of or settings.label_column else _one_hot_columns(roles)
    if "path" not in roles.of or not ("label" in roles.of or one_hot):
        raise _lacking(roles)
    roles.check()

    kept = [at for at in roles.others if at not in one_hot]
    lists, notes = separated(roles)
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
    """`below_header`, for numbered objects whose keys are the titles."""
    numbered = list(records)
    header = list({key: None for _, record in numbered for key in record})
    rows = ((n, [as_cell(record.get(key)) for key in header]) for n, record in numbered)
    return below_header(header, rows, name, settings)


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


def read_grid(grids: Sequence[Grid], name: str, settings: Data) -> LabelTable:
    """The first header that we know wins: from the top, and then by its number of cells."""
    starts = [list(itertools.islice(grid(), _HEADER_WITHIN)) for grid in grids]
    candidates = sorted(
        (number, -len(cells), way, at)
        for way, start in enumerate(starts)
        for at, (number, cells) in enumerate(start)
        if len(cells) > 1
    )
    failures: dict[int, tuple[int, NoLabels]] = {}
    for _, _, way, at in candidates:
        cells, below = starts[way][at][1], starts[way][at + 1 :]
        if any(map(_is_path, cells[:2])):
            if way not in failures:
                return without_header(list(grids[way]()), name)
            continue
        # A long file is gone through only below a row that may be its header.
        is_likely = "path" in roles.by_title(cells, settings) or (
            way not in failures and any(any(map(_is_path, row)) for _, row in below[:1])
        )
        rows = itertools.islice(grids[way](), at + 1, None) if is_likely else ()
        try:
            return below_header(cells, rows, name, settings)
        except NoLabels as error:
            if (filled := sum(map(bool, cells))) > 1:
                failures.setdefault(way, (filled, error))
    if failures:
        raise max(failures.values(), key=lambda failure: failure[0])[1]
    raise NoLabels(f"{name} has no path column and no label column; found no columns.")


def _is_path(cell: str) -> bool:
    return storage.is_remote(cell) or bool(filenames.named_as_image(cell))


def without_header(rows: list[Cells], name: str) -> LabelTable:
    """Vertex AI's import format, `[ML_USE,]PATH[,LABEL...]`, which also covers `path,label`."""
    parsed = []
    for number, cells in itertools.dropwhile(lambda row: not any(map(_is_path, row[1])), rows):
        split, path, *labels = ["", *cells] if _is_path(cells[0]) or len(cells) == 1 else cells
        given = parse_split(split, name, number)
        parsed.append(LabelRow(number, path, list(filter(None, labels)) or None, given))
    tails = [row.labels or [] for row in parsed]
    width, titles = len(tails[0]) if tails else 0, []
    if width > 1 and all(len(tail) == width for tail in tails):
        if all(set(tail) <= {"0", "1"} for tail in tails):  # One-hot; classes go by their place.
            marked = ([str(at) for at, cell in enumerate(tail) if cell == "1"] for tail in tails)
            parsed = [row._replace(labels=m) for row, m in zip(parsed, marked, strict=True)]
        elif width > _BOX_CELLS and all(all(map(_is_number, tail[1:])) for tail in tails):
            titles = [f"column {number}" for number in range(3, width + 2)]  # Such as a box.
            pairs = zip(parsed, tails, strict=True)
            parsed = [row._replace(labels=t[:1], user_values=tuple(t[1:])) for row, t in pairs]
    return LabelTable(parsed, titles, names_its_labels=False)


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "", 1).isdigit()
