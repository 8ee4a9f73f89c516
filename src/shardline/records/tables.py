"""Reads and writes a root's Parquet tables, which are sealed like its JSON records."""

import io
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import machine, storage
from shardline.errors import DamagedError, first_line
from shardline.records import migrations, store
from shardline.records.base import FORMAT
from shardline.storage import seals

Row = TypeVar("Row", bound=NamedTuple)

BATCH_ROWS = 65_536
"""Rows become Python objects only this many at a time."""

_TYPES = {str: pa.string(), int: pa.int64(), bytes: pa.binary()}


def encode(schema: pa.Schema, batches: Iterable[pa.Table]) -> bytes:
    """The bytes of a table's file."""
    sink = io.BytesIO()
    marked = schema.with_metadata({"format": str(FORMAT)})
    with pq.ParquetWriter(sink, marked, compression="zstd") as writer:
        for batch in batches:
            writer.write_table(batch)
        writer.add_key_value_metadata({"checksum": seals.BLANK})
    with sink.getbuffer() as data:
        seals.seal(data)
    return sink.getvalue()


def batches(
    root: str, file: str, required: Iterable[str], data: bytes | None = None
) -> Iterator[pa.RecordBatch]:
    """Raises DamagedError unless the table is whole and has the required columns."""
    data = store.read_bytes(root, file) if data is None else data
    try:
        table = pq.ParquetFile(pa.BufferReader(data))
        marks, names = table.metadata.metadata or {}, table.schema_arrow.names
        is_sealed = marks.keys() - {b"format", b"ARROW:schema"}
        if not seals.is_intact(data) and (
            is_sealed or not migrations.table_predates_seals(file, names)
        ):
            raise DamagedError(root, file, "fails its checksum")
        store.check_format(int(marks.get(b"format", 0)), root, file)
        lacking = [name for name in required if name not in names]
        if lost := set(lacking) - migrations.ADDED_COLUMNS.keys():
            raise DamagedError(root, file, f"has no column {min(lost)!r}")
        stored = [pa.RecordBatch.from_pylist([], table.schema_arrow)]
        if table.metadata.num_rows:
            stored = table.iter_batches(BATCH_ROWS, use_threads=False)
        for batch in stored:
            for name in lacking:
                default = migrations.ADDED_COLUMNS[name]
                batch = batch.append_column(name, pa.repeat(default, len(batch)))
            yield batch
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DamagedError(root, file, f"is not a whole table ({first_line(error)})") from None


def read(root: str, file: str, required: Iterable[str]) -> pa.Table:
    """A table that is small enough to hold as it is stored."""
    return pa.Table.from_batches(list(batches(root, file, required)))


def write(root: str, file: str, table: pa.Table) -> None:
    """Writes or replaces a table."""
    storage.write(storage.join(root, file), encode(table.schema, [table]))


def from_rows(kind: Any, rows: Iterable[NamedTuple]) -> pa.Table:
    """A table with a column for each field of the named tuple `kind`."""
    schema = pa.schema([(name, _TYPES[type]) for name, type in kind.__annotations__.items()])
    parts = [
        pa.table([*map(list, zip(*part, strict=True))], schema)
        for part in machine.batched(rows, BATCH_ROWS)
    ]
    return pa.concat_tables(parts) if parts else schema.empty_table()


def read_rows(root: str, file: str, kind: type[Row]) -> Iterator[Row]:
    """The inverse of `from_rows` and `write`."""
    for batch in batches(root, file, kind._fields):
        columns = [batch[name].to_pylist() for name in kind._fields]
        yield from map(kind._make, zip(*columns, strict=True))
