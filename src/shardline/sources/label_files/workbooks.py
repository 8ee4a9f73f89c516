"""Excel and OpenDocument workbooks."""

import contextlib
import io
import zipfile

from shardline import limits
from shardline.errors import InputError, first_few, first_line
from shardline.settings import Data
from shardline.sources import filenames
from shardline.sources.label_files import cell_lists, grids
from shardline.sources.label_files.rows import Cells, LabelTable, NoLabels

ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read(data: bytes, name: str, settings: Data) -> LabelTable:
    """The first sheet with labels; or all of them, if they are named for splits."""
    tables, failures = {}, []
    for title, rows in _sheets(data, name).items():
        try:
            tables[title] = grids.read([rows.__iter__], f"{name}, sheet {title!r},", settings)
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
            if any(cells := list(map(cell_lists.as_cell, row)))
        ]
        for title, rows in sheets.items()
    }
