"""Stores a table from Python as a label file, which the commands can then read."""

import io
import os
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import storage
from shardline.base.errors import InputError, first_line
from shardline.records import layout, roots


def as_file(table: Any, root: str) -> str:
    """Writes a pandas, Arrow or Polars table into the root, and returns the file's path.

    An unchanged table leaves the file as it is, so that a run finds nothing new.
    """
    try:
        if hasattr(table, "assign"):  # pandas, whose columns may hold any object.
            columns = [name for name, kind in table.dtypes.items() if kind.name == "object"]
            table = table.assign(**{name: table[name].map(_as_cell) for name in columns})
        pq.write_table(pa.table(table), encoded := io.BytesIO())
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"The source is neither a path nor a table that Arrow can hold: {first_line(error)}"
        ) from error
    roots.mark(root)
    path = storage.join(root, layout.GIVEN_TABLE)
    if not storage.exists(path) or storage.read(path) != encoded.getvalue():
        storage.write(path, encoded.getvalue())
    return path


def _as_cell(value: object) -> object:
    """Returns a path as text, and a Pillow image or an array of pixels as the bytes of a file."""
    if hasattr(value, "getbands") or getattr(value, "ndim", 0) > 1:
        from shardline.serving.inputs import bytes_or_problem

        if isinstance(data := bytes_or_problem(value), str):  # type: ignore[arg-type]
            raise InputError(f"An image of the table is unreadable: {data}")
        return data
    return os.fspath(value) if isinstance(value, os.PathLike) else value
