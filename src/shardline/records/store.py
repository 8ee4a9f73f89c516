"""Reads and writes a root's JSON records and Parquet tables, by paths relative to the root.

Each file embeds a checksum of its own bytes, so that any changed byte is detected.
"""

import contextlib
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError, InputError, MissingError, first_line
from shardline.records import migrations
from shardline.records.base import FORMAT, Stored

_BLANK_CHECKSUM = "crc32:00000000"
"""The placeholder near a file's end that `_fill_in_checksum` replaces."""

_CHECKSUM = re.compile(rb"crc32:([0-9a-f]{8})")
_TAIL = 1 << 20

Kind = TypeVar("Kind", bound=Stored)

BACKUPS = "cache/spares"
"""The folder with a backup copy of each small record that could not otherwise be rebuilt."""

Row = TypeVar("Row", bound=NamedTuple)

BATCH_ROWS = 65_536
"""The number of rows that are converted to Python objects at a time."""

_TYPES = {str: pa.string(), int: pa.int64(), bytes: pa.binary()}


def _fill_in_checksum(data: memoryview) -> None:
    """Replaces the last `_BLANK_CHECKSUM` with the checksum of all the other bytes."""
    start, end = _last_checksum_span(data)
    data[start:end] = _checksum(data, start, end)


def _is_intact(data: bytes) -> bool:
    """Returns whether the bytes contain a checksum, and match it."""
    view = memoryview(data)
    start, end = _last_checksum_span(view)
    return start < end and view[start:end] == _checksum(view, start, end)


def _last_checksum_span(data: memoryview) -> tuple[int, int]:
    spans = [match.span(1) for match in _CHECKSUM.finditer(data, max(0, len(data) - _TAIL))]
    return spans[-1] if spans else (0, 0)


def _checksum(data: memoryview, start: int, end: int) -> bytes:
    return b"%08x" % zlib.crc32(data[end:], zlib.crc32(data[:start]))


def check_format(version: object, root: str, file: str) -> None:
    """Raises InputError if a later release wrote the file, or DamagedError if it has no format."""
    if not isinstance(version, int) or version < 1:
        raise DamagedError(root, file, "has no format number")
    if version > FORMAT:
        raise InputError(
            f"{storage.join(root, file)} has format {version}, and this Shardline reads up to "
            f"{FORMAT}. Upgrade Shardline to open it."
        )


def read_bytes(root: str, file: str) -> bytes:
    """Returns a file's bytes. Raises MissingError if it does not exist."""
    with _reporting_missing(root, file):
        return storage.read(storage.join(root, file))


@contextlib.contextmanager
def _reporting_missing(root: str, file: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise MissingError(root, file) from None


def read_json(
    root: str, file: str, *, check_checksum: bool = True
) -> dict[str, pydantic.JsonValue]:
    """Returns a record's raw values, without validating them against a schema."""
    data = read_bytes(root, file)
    try:
        values = json.loads(data)
    except ValueError:
        raise DamagedError(root, file, "is cut short, or is not JSON") from None
    if not isinstance(values, dict):
        raise DamagedError(root, file, "is not a record")
    if check_checksum and not _is_intact(data):
        backup = storage.join(root, backup_of(file))
        if not migrations.record_predates_checksums(file, values, backup):
            raise DamagedError(root, file, "fails its checksum")
    values.pop("checksum", None)
    check_format(values.get("format"), root, file)
    return values


def parse(values: migrations.Values, kind: type[Kind], root: str, file: str) -> Kind:
    """Upgrades the values that `read_json` returned, and validates them as a `kind` record."""
    try:
        return kind.model_validate(migrations.upgrade_values(kind.__name__, values, root, file))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where, why = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise DamagedError(root, file, f"has a bad {where or 'record'} ({why})") from None


def read(root: str, file: str, kind: type[Kind], *, check_checksum: bool = True) -> Kind:
    """Reads a record. Raises DamagedError unless the file exists, is intact and is of this kind."""
    return parse(read_json(root, file, check_checksum=check_checksum), kind, root, file)


def read_if_present(root: str, file: str, kind: type[Kind]) -> Kind | None:
    """Reads a record as `read` does, but returns None if the file does not exist."""
    try:
        return read(root, file, kind)
    except MissingError:
        return None


def write(root: str, file: str, record: Stored, *, backup: bool = False, new: bool = False) -> None:
    """Writes a record with its checksum, and with `backup` also a backup copy.

    With `new`, the file must not exist: all but one of several racing writers get FileExistsError.
    """
    write_json(root, file, record.model_dump(), backup=backup, new=new)


def write_json(
    root: str, file: str, values: Mapping[str, object], *, backup: bool = False, new: bool = False
) -> None:
    """Writes a record's raw values, such as those that `read_json` returns, as `write` does."""
    text = json.dumps({**values, "checksum": _BLANK_CHECKSUM}, indent=1, allow_nan=False)
    data = bytearray(text.encode())
    _fill_in_checksum(memoryview(data))
    (storage.create if new else storage.write)(storage.join(root, file), bytes(data))
    if backup:
        with contextlib.suppress(OSError):  # The record itself is committed.
            storage.write(storage.join(root, backup_of(file)), bytes(data))


def backup_of(file: str) -> str:
    """Returns the path of a record's backup copy."""
    return f"{BACKUPS}/{file}"


def require_checksums(root: str, checksums: Mapping[str, int]) -> None:
    """Raises DamagedError for the first of these files that is missing or fails its CRC32C."""

    def actual(file: str) -> int:
        with _reporting_missing(root, file):
            return storage.crc32c(storage.join(root, file))

    for file, found in zip(checksums, storage.overlapped(root, actual, checksums), strict=True):
        if found != checksums[file]:
            raise DamagedError(root, file, "fails its checksum")


def encode_table(schema: pa.Schema, batches: Iterable[pa.Table], compress: bool = True) -> bytes:
    """Returns the bytes of a Parquet file that holds these batches and a checksum."""
    sink = io.BytesIO()
    versioned = schema.with_metadata({"format": str(FORMAT)})
    # Dictionary encoding would make float vectors 50% larger, and slow to read.
    use_dictionary = not any(map(pa.types.is_fixed_size_list, schema.types))
    with pq.ParquetWriter(
        sink, versioned, compression="zstd" if compress else "none", use_dictionary=use_dictionary
    ) as writer:
        for batch in batches:
            writer.write_table(batch)
        writer.add_key_value_metadata({"checksum": _BLANK_CHECKSUM})
    with sink.getbuffer() as data:
        _fill_in_checksum(data)
    return sink.getvalue()


def table_batches(
    root: str,
    file: str,
    required: Iterable[str],
    data: bytes | None = None,
    only: list[str] | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yields a table's batches. Raises DamagedError if it is corrupt or lacks a required column.

    `data` is the file's bytes, if they have been read already. `only` names the columns to decode.
    """
    data = read_bytes(root, file) if data is None else data
    try:
        table = pq.ParquetFile(pa.BufferReader(data))
        file_metadata, names = table.metadata.metadata or {}, table.schema_arrow.names
        has_checksum = file_metadata.keys() - {b"format", b"ARROW:schema"}
        if not _is_intact(data) and (
            has_checksum or not migrations.table_predates_checksums(file, names)
        ):
            raise DamagedError(root, file, "fails its checksum")
        check_format(int(file_metadata.get(b"format", 0)), root, file)
        lacking = [name for name in required if name not in names]
        if lost := set(lacking) - migrations.ADDED_COLUMNS.keys():
            raise DamagedError(root, file, f"has no column {min(lost)!r}")
        stored = [pa.RecordBatch.from_pylist([], table.schema_arrow)]
        if table.metadata.num_rows:
            stored = table.iter_batches(BATCH_ROWS, columns=only, use_threads=False)
        for batch in stored:
            for name in lacking:
                default = migrations.ADDED_COLUMNS[name]
                batch = batch.append_column(name, pa.repeat(default, len(batch)))
            yield batch
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DamagedError(root, file, f"is not a whole table ({first_line(error)})") from None


def read_table(root: str, file: str, required: Iterable[str]) -> pa.Table:
    """Reads a whole table into memory."""
    return pa.Table.from_batches(list(table_batches(root, file, required)))


def read_column(root: str, file: str, name: str, data: bytes | None = None) -> pa.Array:
    """Reads one column without decoding the others. `data` is the file's bytes, if already read."""
    batches = table_batches(root, file, [name], data, only=[name])
    return pa.concat_arrays([batch[name] for batch in batches])


def write_table(root: str, file: str, table: pa.Table, compress: bool = True) -> None:
    """Writes or replaces a table."""
    storage.write(storage.join(root, file), encode_table(table.schema, [table], compress))


def table_of_rows(kind: Any, rows: Iterable[NamedTuple]) -> pa.Table:
    """Returns a table with a column for each field of the named tuple `kind`."""
    schema = pa.schema([(name, _TYPES[type]) for name, type in kind.__annotations__.items()])
    parts = [
        pa.table([*map(list, zip(*part, strict=True))], schema)
        for part in machine.batched(rows, BATCH_ROWS)
    ]
    return pa.concat_tables(parts) if parts else schema.empty_table()


def read_rows(root: str, file: str, kind: type[Row]) -> Iterator[Row]:
    """Yields a stored table's rows as named tuples, undoing `table_of_rows` and `write_table`."""
    for batch in table_batches(root, file, kind._fields):
        columns = [batch[name].to_pylist() for name in kind._fields]
        yield from map(kind._make, zip(*columns, strict=True))
