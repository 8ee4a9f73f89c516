"""Stored Parquet tables, whose rows are dataclasses."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import storage
from shardline.errors import ShardlineError
from shardline.storage import documents

Row = TypeVar("Row")

_TYPES: dict[object, Any] = {
    str: pa.string(),
    int: pa.int64(),
    bytes: pa.binary(),
    bool: pa.bool_(),
}
_CHUNK = 50_000


def encode(kind: Any, rows: Iterable[object]) -> bytes:
    columns = [(field.name, _TYPES[field.type]) for field in dataclasses.fields(kind)]
    schema = pa.schema(columns, metadata={"format": str(documents.FORMAT)})
    sink = pa.BufferOutputStream()
    remaining = iter(rows)
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            values = {name: [getattr(row, name) for row in chunk] for name in schema.names}
            writer.write_table(pa.table(values, schema))
    return bytes(sink.getvalue())


def write(path: str, kind: type[Row], rows: Iterable[Row]) -> None:
    storage.write(path, encode(kind, rows))


def read(path: str, kind: type[Row]) -> Iterator[Row]:
    """Yields the rows. A table may lack fields that were added at the end of `kind` since."""
    try:
        table = pq.ParquetFile(pa.BufferReader(storage.read(path)))
        documents.check_format(int((table.schema_arrow.metadata or {})[b"format"]), path)
        for batch in table.iter_batches(_CHUNK, use_threads=False):
            yield from itertools.starmap(kind, zip(*map(_values, batch.columns), strict=True))
    except (pa.ArrowException, KeyError) as error:
        raise ShardlineError(f"{path} is damaged: {error}") from error


def _values(column: Any) -> list[Any]:
    """Repeated strings become one object, which halves the memory of a million rows."""
    if column.type != pa.string():
        return list(column.to_pylist())
    encoded = column.dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    return [distinct[position] for position in encoded.indices.to_pylist()]
