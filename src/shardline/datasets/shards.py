"""Shard files. Each is named for its content and committed by a receipt that lists its records.

Receipts are how later jobs know what exists: a killed job's finished shards are found like any
other's, and an image that could not be decoded is not tried again.
"""

import contextlib
import hashlib
import io
import itertools
import posixpath
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import google_crc32c
import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine
from shardline.base.errors import ShardlineError, repair_advice
from shardline.records import keys, store
from shardline.records.datasets import Preprocessing, Shard
from shardline.storage import local, tfrecord

SUFFIX = ".tfrecord"
INDEX_SUFFIX = ".parquet"
_FLUSH_BYTES = 4 << 20


class ShardIndexRow(NamedTuple):
    """One image that was put through the decoder or copied."""

    id: str
    path: str
    label: str
    number: int
    """`number_of` the record's classes."""
    split: str
    width: int = 0
    height: int = 0
    phash: int = 0
    pixels: int = 0
    """In a cache of decoded images. `width` and `height` are the original's."""
    offset: int = 0
    size: int = 0
    """Of the record, framing included. 0 for an image that is not in the shard."""
    crc32c: int = 0
    """Of the file up to the end of this record."""
    problem: str = ""
    needed_bytes: int = 0
    """If the problem was the memory budget: with this much, the image is worth another try."""
    bits: int = 0
    """In use, if it was decoded now and is a 16-bit file."""


def number_of(class_numbers: Sequence[int]) -> int:
    """One number that changes whenever a record's do. For one class, it is that class's."""
    if len(class_numbers) == 1:
        return class_numbers[0]
    return -2 - zlib.crc32(repr(list(class_numbers)).encode())


def folder(preprocessing: Preprocessing) -> str:
    """Where the shards of all datasets with this preprocessing are, relative to the root."""
    return f"shards/{keys.of_pixels(preprocessing)}"


def name_of(shard: Shard) -> str:
    """Its file's name without the suffix."""
    return posixpath.basename(shard.path).removesuffix(SUFFIX)


def index_of(path: str) -> str:
    """The path of a shard's receipt."""
    return path.removesuffix(SUFFIX) + INDEX_SUFFIX


def read_index(root: str, path: str) -> pa.Table:
    """A column for each field of `ShardIndexRow`."""
    return store.read_table(root, index_of(path), ShardIndexRow._fields)


def held(shard_index: pa.Table) -> pa.Table:
    """The rows of the images that are in the shard."""
    return shard_index.filter(pc.greater(shard_index["size"], 0))


def describe(path: str, rows: pa.Table) -> Shard:
    """From the `held` rows of its receipt, of which there must be some."""
    last = ShardIndexRow(**rows.slice(len(rows) - 1).to_pylist()[0])
    values = {"split": last.split, "bytes": last.offset + last.size, "crc32c": last.crc32c}
    return Shard.model_validate({"path": path, "records": len(rows), **values})


def write(
    root: str,
    preprocessing: Preprocessing,
    contents: Iterable[tuple[ShardIndexRow, bytes | None]],
    only_as: str = "",
) -> str:
    """Writes each row's serialized record, if it has one, and then the receipt.

    Returns the shard's path. If that is another than `only_as`, nothing has been written.
    """
    rows, name, offset, checksum = [], hashlib.sha256(), 0, 0
    with storage.staging(storage.join(root, folder(preprocessing))) as scratch:
        with open(scratch / "shard", "wb") as file:
            for row, payload in contents:
                if payload is not None:
                    framed = tfrecord.frame(payload)
                    file.write(framed)
                    if offset // _FLUSH_BYTES != (offset + len(framed)) // _FLUSH_BYTES:
                        local.start_flushing(file, _FLUSH_BYTES)
                    checksum = google_crc32c.extend(checksum, framed)
                    row = row._replace(offset=offset, size=len(framed), crc32c=checksum)
                    offset += len(framed)
                    name.update(row.id.encode() + framed[-4:])
                rows.append(row)
        # A job that stores nothing is named for the images it judged.
        name.update(b"" if offset else "".join(row.id for row in rows).encode())
        split = next((row.split for row in rows if row.size), "none")
        path = f"{folder(preprocessing)}/{split}-{name.hexdigest()[:20]}{SUFFIX}"
        if only_as and path != only_as:
            return path
        if offset:
            storage.publish(scratch / "shard", storage.join(root, path))
    store.write_table(root, index_of(path), store.table_of_rows(ShardIndexRow, rows))
    return path


def read(root: str, shard: Shard) -> Iterator[tfrecord.ImageRecord]:
    """Each record, in order."""
    with storage.local_copy(storage.join(root, shard.path)) as path, open(path, "rb") as file:
        yield from map(tfrecord.parse, tfrecord.payloads(file))


def first_records(root: str, shard: Shard, count: int) -> list[tfrecord.ImageRecord]:
    """About so many, which are a random draw. A bucket does not have to send the rest."""
    start = storage.read(
        storage.join(root, shard.path), 0, 3 * count * shard.bytes // shard.records
    )
    records: list[tfrecord.ImageRecord] = []
    with contextlib.suppress(tfrecord.DamagedRecord):  # The last is cut short.
        for payload in itertools.islice(tfrecord.payloads(io.BytesIO(start)), count):
            records.append(tfrecord.parse(payload))
    return records or list(itertools.islice(read(root, shard), count))


def damage(root: str, shard: Shard, *, by_size_only: bool = False) -> str:
    """What is wrong with a shard's file, or the empty string. A bucket knows without a download."""
    path = storage.join(root, shard.path)
    file = storage.stat(path)
    if file is None:
        return "is missing"
    if file.size != shard.bytes:
        return f"has {file.size:,} bytes instead of {shard.bytes:,}"
    return "" if by_size_only or storage.crc32c(path) == shard.crc32c else "fails its checksum"


def damaged(root: str, shards: list[Shard], *, by_size_only: bool = False) -> dict[Shard, str]:
    """`damage` for each shard that has some."""
    problems = machine.in_threads(
        lambda shard: damage(root, shard, by_size_only=by_size_only), shards, 8
    )
    return {shard: problem for shard, problem in zip(shards, problems, strict=True) if problem}


def require_whole(root: str, shards: list[Shard]) -> None:
    """Names damaged shards before any time is spent on them."""
    if named := [f"{shard.path} {problem}" for shard, problem in damaged(root, shards).items()]:
        listed = "".join(f"\n  {line}" for line in named[:5])
        raise ShardlineError(
            f"{len(named):,} damaged shards in {root}:{listed}\n{repair_advice(root)}"
        )
