"""Parquet files with a column of encoded images, as the Hugging Face hub serves them."""

import contextlib
import json
import posixpath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import storage
from shardline.errors import InputError, first_few, first_line
from shardline.sources import filenames
from shardline.sources.containers import described
from shardline.sources.containers.packs import Contents, Member
from shardline.sources.found import Found, Source
from shardline.sources.label_files import roles
from shardline.sources.label_files.own_tables import PARQUET_ENDINGS
from shardline.sources.label_files.rows import ForAnotherJob

_BATCH_ROWS = 64


def read(source: Source) -> Found | None:
    """Takes files that are named as Parquet, unless they are mostly image files."""
    if not described.outnumbering_images(source, PARQUET_ENDINGS):
        return None
    return described.read(source, PARQUET_ENDINGS, _contents, "Parquet files")


def _contents(path: str, _file: storage.FileInfo) -> Contents:
    try:
        with storage.local_copy(path) as local, pq.ParquetFile(local) as table:
            schema, number = table.schema_arrow, 0
            holders = [field.name for field in schema if _holds_bytes(field.type)]
            if not holders:
                raise InputError(
                    f"{path} has no column of encoded images; it has {first_few(schema.names, 10)}."
                    "\nIf it lists image files and their labels, save it as CSV."
                )
            column, names = "image" if "image" in holders else holders[0], _class_names(schema)
            if (
                len(holders) > 1
                and not names
                and not any(map(roles.is_label_title, set(schema.names) - set(holders)))
            ):
                raise ForAnotherJob(path, f"pairs of images, in {first_few(holders)}")
            for batch in table.iter_batches(_BATCH_ROWS):
                for row in batch.to_pylist():
                    number += 1
                    cells = {k: _named(v, names.get(k)) for k, v in row.items() if k not in holders}
                    yield _member(row[column], number, json.dumps(cells, default=str))
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, ConnectionError):
            raise
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from error


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """By column, from the `ClassLabel` features that the hub's library describes."""
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            column: kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            for column, kind in features.items()
        }
        return {column: kind["names"] for column, kind in inner.items() if "names" in kind}
    return {}


def _named(value: Any, names: list[str] | None) -> Any:
    """The hub writes -1 for an image that has no label."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if isinstance(value, int) and names and 0 <= value < len(names):
        return names[value]
    return None if isinstance(value, int) and value == -1 else value


def _member(image: Any, number: int, cells: str) -> tuple[Member, bytes | None]:
    data, path = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
    name = f"{number}/{filenames.printable(posixpath.basename(path))}" if path else str(number)
    return Member(name, problem="" if data else "its image is not in the file", cells=cells), data
