"""Cells that hold several labels: `["cat", "dog"]`, `cat;dog`, `cat, dog` and `cat dog`."""

import ast
import contextlib
import json
import re

from shardline.sources.label_files.roles import Roles, plain

Lists = dict[str, list[str]]

_PLURAL = re.compile(r".*(labels|tags|classes|categories|targets|choices|ids)")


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
