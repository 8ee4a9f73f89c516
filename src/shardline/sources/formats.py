"""Parses the bytes of a label file: delimited text, a workbook, Parquet, JSON or XML."""

import codecs
import contextlib
import csv
import functools
import io
import zipfile
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import storage
from shardline.base import limits, spreadsheet
from shardline.base.errors import InputError, first_few, first_line
from shardline.settings import Data
from shardline.sources import columns, exports, grids
from shardline.sources.roles import Cells, LabelTable, NoLabels
from shardline.table import filenames

PARQUET_EXTENSIONS = (".parquet", ".pq")
ANY_COLUMN = "any"
"""The `data.label_column` that takes labels from a folder's tables, detecting each one's column."""

_DELIMITERS = ",;\t|"
_WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FOOTER_END_BYTES = 8


def parse(data: bytes, name: str, settings: Data) -> LabelTable:
    """Parses a label file in any supported format. Raises NoLabels if it has no rows."""
    if settings.label_column == ANY_COLUMN:
        settings = settings.model_copy(update={"label_column": ""})
    if name.lower().endswith(_WORKBOOK_EXTENSIONS):
        table = _read_workbook(data, name, settings)
    elif name.lower().endswith(PARQUET_EXTENSIONS):
        table = _read_parquet(data, name, settings)
    elif name.lower().endswith(".xml"):
        table = exports.read_xml(data, name)
    else:
        content, encoding = as_text(data, name, settings)
        table = _read_text(content, name, settings)
        names = [text for row in table.rows for text in row.labels or ()]
        paths = [row.path for row in table.rows]
        table = table._replace(notes=[*on_encoding(name, encoding, names + paths), *table.notes])
    if not table.rows:
        raise NoLabels(f"{name} lists no images.")
    return table


def as_text(data: bytes, name: str, settings: Data) -> tuple[str, str]:
    """Returns the decoded text and its encoding.

    The encoding is that of the byte-order mark, or else the first that fits: `data.encoding` if it
    is set, and otherwise UTF-8 and then Windows-1252.
    """
    from bs4.dammit import UnicodeDammit

    tried = [settings.encoding] if settings.encoding else ["utf-8", "windows-1252"]
    decoded = UnicodeDammit(data, user_encodings=tried)
    content, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    allowed = (*tried, decoded.detector.sniffed_encoding or "utf-8")
    # UnicodeDammit falls back to guessing, which is often wrong for a short file.
    if codecs.lookup(encoding) not in map(codecs.lookup, allowed) or "\0" in content[:4]:
        raise InputError(
            f"{name} is not text in {' or '.join(tried)}. Save it as UTF-8, or set data.encoding "
            "to what it is, such as shift_jis or utf-16-le."
        )
    return content, encoding


def on_encoding(name: str, encoding: str, texts: list[str]) -> list[str]:
    """Returns a note that shows the non-ASCII `texts`, if the file was read in a legacy encoding.

    Nearly any bytes are valid in such an encoding, so only the user can tell if it is the right
    one.
    """
    shown = [] if encoding.startswith("utf") else [text for text in texts if not text.isascii()]
    if not shown:
        return []
    return [
        f"{name} was read as {encoding}, which gives {first_few(dict.fromkeys(shown))}. If that is "
        "garbled, save it as UTF-8 or set data.encoding: cp1251 for Cyrillic, cp1253 for Greek, "
        "cp1250 for Central European."
    ]


def cells(content: str, delimiter: str, name: str) -> Iterator[Cells]:
    """Yields the non-empty rows of delimited text, each with its row number."""
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True
    )
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            if any(texts := [spreadsheet.as_written(filenames.trim(cell)) for cell in row]):
                yield number, texts
    except csv.Error as error:
        raise InputError(f"{name}, row {number + 1}: {error}. Is a quote left open?") from None


def _read_text(content: str, name: str, settings: Data) -> LabelTable:
    if not content.strip():
        raise NoLabels(f"{name} is empty.")
    if content.lstrip().startswith(("{", "[{")) or name.lower().endswith(("json", "jsonl")):
        return exports.read_json(content, name, settings)
    if rows := grids.space_separated_rows(content):
        return grids.read([rows.__iter__], name, settings)
    ways = [functools.partial(cells, content, delimiter, name) for delimiter in _DELIMITERS]
    return grids.read(ways, name, settings)


def _read_parquet(data: bytes, name: str, settings: Data) -> LabelTable:
    try:
        records = pq.read_table(pa.BufferReader(data)).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a whole Parquet file: {first_line(error)}") from None
    return columns.from_records(enumerate(records, 1), name, settings)


def _read_workbook(data: bytes, name: str, settings: Data) -> LabelTable:
    """Parses the first sheet with labels, or all such sheets if they are named after splits."""
    sheets, failures = {}, []
    for title, rows in _sheets(data, name).items():
        try:
            sheets[title] = grids.read([rows.__iter__], f"{name}, sheet {title!r},", settings)
        except NoLabels as error:
            failures.append((len(rows), error))
    if not sheets:
        raise max(failures, key=lambda failure: failure[0])[1]
    tables = {title: table for title, table in sheets.items() if not table.lacks} or sheets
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
            (number, texts)
            for number, row in enumerate(rows, 1)
            if any(texts := [spreadsheet.as_written(columns.as_cell(value)) for value in row])
        ]
        for title, rows in sheets.items()
    }


def lists_files(path: str, size: int) -> bool:
    """Returns whether a file is Parquet with no column of images. Reads only the footer."""
    if not path.lower().endswith(PARQUET_EXTENSIONS) or size < _FOOTER_END_BYTES:
        return False
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        end = storage.read(path, size - _FOOTER_END_BYTES, _FOOTER_END_BYTES)
        length = int.from_bytes(end[:4], "little") + _FOOTER_END_BYTES
        if end.endswith(b"PAR1") and length <= size:
            footer = storage.read(path, size - length, length)
            with contextlib.suppress(pa.ArrowException, OSError):
                return not any(map(holds_bytes, pq.read_schema(pa.BufferReader(footer)).types))
    return False


def holds_bytes(kind: pa.DataType) -> bool:
    """Returns whether a Parquet column of this type could hold encoded images."""
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
