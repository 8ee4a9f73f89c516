"""Reads a label file of any format: delimited text, a workbook, or JSON."""

import codecs
import contextlib
import csv
import functools
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardline.base import limits
from shardline.base.errors import InputError, first_few, first_line
from shardline.settings import Data
from shardline.sources import columns, roles
from shardline.sources.roles import (
    Cells,
    ForAnotherJob,
    LabelRow,
    LabelTable,
    NoLabels,
    parse_split,
)
from shardline.table import filenames

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

_DELIMITERS = ",;\t|"
_SPACED = re.compile(
    rf"(?P<path>[^,;|\t]+{filenames.IMAGE_ENDING[:-1]})"
    r"(?: +(?=[^ ,;|])|\t(?=\d+,))(?P<labels>[^\s,;|]+|\d+([ ,]+\d+)+)",
    re.IGNORECASE,
)

_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Items = list[tuple[int, Any]]
"""Each with its line, or with its place in a list."""


def parse(data: bytes, name: str, settings: Data) -> LabelTable:
    """It has at least one row."""
    if name.lower().endswith(_WORKBOOK_ENDINGS):
        table, guesses = _read_workbook(data, name, settings), list[str]()
    elif name.lower().endswith(roles.PARQUET_ENDINGS):
        records = enumerate(pq.read_table(pa.BufferReader(data)).to_pylist(), 1)
        table, guesses = columns.from_records(records, name, settings), []
    else:
        content, guesses = decode_text(data, name)
        if not content.strip():
            raise NoLabels(f"{name} is empty.")
        is_json = content.lstrip().startswith("{") or name.lower().endswith(("json", "jsonl"))
        table = (_read_json if is_json else _read_delimited)(content, name, settings)
    if not table.rows:
        raise NoLabels(f"{name} lists no images.")
    return table._replace(notes=[*guesses, *table.notes])


def decode_text(data: bytes, name: str) -> tuple[str, list[str]]:
    """The text, and a note if its encoding had to be guessed."""
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and data[:200].count(0) > len(data[:200]) / 4:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    notes = []
    try:
        try:
            content = data.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            # A file with some valid UTF-8 beyond ASCII is a mixture, which no guess reads right.
            if encoding or not data.decode(errors="ignore").isascii():
                raise
            content = data.decode("cp1252")
            notes.append(f"{name} is not UTF-8, so it was read as Windows-1252. Check the labels.")
    except UnicodeDecodeError as error:
        row = data[: error.start].count(b"\n") + 1
        raise InputError(f"{name}, row {row}: not valid text. Save the file as UTF-8.") from None
    return content.replace("\ufeff", "").rstrip("\x1a"), notes


def _cells(content: str, delimiter: str, name: str) -> Iterator[Cells]:
    """The rows that are not empty."""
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


def _read_delimited(content: str, name: str, settings: Data) -> LabelTable:
    """The rows of the label file `name`."""
    if spaced := _spaced_list(content):
        return columns.without_header(spaced, name)
    ways = [functools.partial(_cells, content, delimiter, name) for delimiter in _DELIMITERS]
    return columns.read_grid(ways, name, settings)


def _spaced_list(content: str) -> list[Cells]:
    """Lines of a path, a space, and a word or some numbers. The path may hold spaces too."""
    rows = []
    for number, line in enumerate(io.StringIO(content, newline=None), 1):
        if match := _SPACED.fullmatch(line.strip()):
            rows.append((number, [match["path"], *re.split(r"[ ,]+", match["labels"])]))
        elif line.strip():
            return []
    return rows


def _read_workbook(data: bytes, name: str, settings: Data) -> LabelTable:
    """The first sheet with labels; or all of them, if they are named for splits."""
    tables, failures = {}, []
    for title, rows in _sheets(data, name).items():
        try:
            tables[title] = columns.read_grid(
                [rows.__iter__], f"{name}, sheet {title!r},", settings
            )
        except NoLabels as error:
            failures.append((len(rows), error))
    if not tables:
        raise max(failures, key=lambda failure: failure[0])[1]
    (title, first), *others = tables.items()
    if not others:
        return first
    if all(
        filenames.split_within(t) and tables[t].user_titles == first.user_titles for t in tables
    ):
        return first._replace(
            rows=[
                row._replace(split=row.split or filenames.split_within(sheet))
                for sheet, table in tables.items()
                for row in table.rows
            ]
        )
    note = (
        f"Labels come from the sheet {title!r}, not {first_few(t for t, _ in others)}. To use "
        "another, move it to the front."
    )
    return first._replace(notes=[note, *first.notes])


def _sheets(data: bytes, name: str) -> dict[str, list[Cells]]:
    import python_calamine

    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > limits.FILE_BYTES:
            raise InputError(f"{name} expands too far: {limits.too_big(size)}. Save it as CSV.")
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            title: book.get_sheet_by_name(title).to_python(skip_empty_area=False)
            for title in book.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise InputError(
            f"{name} is damaged, has a password or is no workbook: {first_line(error)}. "
            "Save its sheet as CSV."
        ) from None
    return {
        title: [
            (number, cells)
            for number, row in enumerate(rows, 1)
            if any(cells := list(map(columns.as_cell, row)))
        ]
        for title, rows in sheets.items()
    }


def _read_json(content: str, name: str, settings: Data) -> LabelTable:
    """The rows of the file `name`."""
    items = _items(content, name)
    first = items[0][1] if items else {}
    if all(isinstance(item, list) and item for _, item in items):
        return columns.read_grid(
            [[(n, list(map(columns.as_cell, i))) for n, i in items].__iter__], name, settings
        )
    if odd := [number for number, item in items if not isinstance(item, dict)]:
        raise NoLabels(f"{name}, row {odd[0]}: expected an object with a path and a label.")
    if "imageGcsUri" in first:
        return _each(_vertex_row, items, name, "a Vertex AI import object")
    if isinstance(first.get("data"), dict) and "annotations" in first:
        return _each(_label_studio_row, items, name, "a Label Studio task")
    return columns.from_records(items, name, settings)


def _items(content: str, name: str) -> Items:
    with contextlib.suppress(ValueError, RecursionError):
        return list(enumerate(_listed(json.loads(content), name), 1))
    items: Items = []
    for number, line in enumerate(io.StringIO(content, newline=None), 1):
        try:
            if line.strip():
                items.append((number, json.loads(line if items or _is_whole(line) else content)))
        except (ValueError, RecursionError) as error:
            at = number if items else getattr(error, "lineno", 1)
            cause = getattr(error, "msg", "nested too deeply")
            raise InputError(f"{name}, row {at}: not valid JSON: {cause}.") from None
    return items


def _is_whole(line: str) -> bool:
    return line.strip()[0] + line.strip()[-1] in ("{}", "[]")


def _listed(document: Any, name: str) -> list[Any]:
    """The rows of a document that is a list, wraps one, or maps files to labels or the reverse."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"images", "annotations", "categories"} <= document.keys():
        return _coco_rows(document, name)
    if document and all(map(filenames.named_as_image, document)):
        return [
            {"path": path, **(said if isinstance(said, dict) else {"label": said})}
            for path, said in document.items()
        ]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    if len(lists) == len(document) and all(
        isinstance(path, str) and filenames.named_as_image(path)
        for paths in lists.values()
        for path in paths
    ):
        role = "split" if all(map(filenames.split_named, lists)) else "label"
        return [{"path": path, role: key} for key, paths in lists.items() for path in paths]
    tables = {key: rows for key, rows in lists.items() if isinstance(rows[0], dict | list)}
    if len(tables) > 1 and all(
        filenames.split_named(k) and isinstance(tables[k][0], dict) for k in tables
    ):
        return [{"split": split, **row} for split, rows in tables.items() for row in rows]
    is_one_row = any(isinstance(v, str) and filenames.named_as_image(v) for v in document.values())
    return next(iter(tables.values())) if len(tables) == 1 and not is_one_row else [document]


def _coco_rows(document: dict[str, Any], name: str) -> list[Any]:
    """Without boxes and outlines, as iNaturalist uses it, COCO's format holds plain labels."""
    try:
        if any(mark.get("bbox") or mark.get("segmentation") for mark in document["annotations"]):
            raise ForAnotherJob(name, "COCO's boxes or outlines")
        names = {category["id"]: category["name"] for category in document["categories"]}
        labels: dict[object, list[str]] = {}
        for mark in document["annotations"]:
            labels.setdefault(mark["image_id"], []).append(names[mark["category_id"]])
        return [{"path": i["file_name"], "label": labels.get(i["id"])} for i in document["images"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is not whole as a COCO file: {error!r}.") from None


def _each(
    read_row: Callable[[Any, int, str], LabelRow], items: Items, name: str, expected: str
) -> LabelTable:
    rows = []
    for number, item in items:
        try:
            rows.append(read_row(item, number, name))
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{name}, row {number}: expected {expected}; {cause}.") from None
    return LabelTable(rows)


def _vertex_row(item: Any, number: int, name: str) -> LabelRow:
    if item.get("boundingBoxAnnotations"):
        raise ForAnotherJob(name, "Vertex AI's bounding boxes")
    single = [item["classificationAnnotation"]] if item.get("classificationAnnotation") else []
    annotations = single + (item.get("classificationAnnotations") or [])
    labels = [str(annotation["displayName"] or "").strip() for annotation in annotations]
    use = (item.get("dataItemResourceLabels") or {}).get("aiplatform.googleapis.com/ml_use")
    split = parse_split(str(use or ""), name, number)
    return LabelRow(number, item["imageGcsUri"].strip(), list(filter(None, labels)) or None, split)


def _label_studio_row(task: Any, number: int, name: str) -> LabelRow:
    """Of several annotations, the last that was not cancelled counts."""
    texts = (value for value in task["data"].values() if isinstance(value, str))
    path = next(filter(filenames.named_as_image, texts), None) or task["data"]["image"]
    done = [answer for answer in task["annotations"] if not answer.get("was_cancelled")]
    results = done[-1]["result"] if done else []
    labels = [str(choice) for result in results for choice in result["value"].get("choices", ())]
    if not labels and (shapes := [r["type"] for r in results if r["type"].endswith("labels")]):
        raise ForAnotherJob(name, f"Label Studio's {shapes[0]}")
    return LabelRow(number, path, labels or None, skipped="" if labels else "not yet labelled")
