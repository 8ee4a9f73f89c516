"""Reads, writes and checks shards: TFRecord files that are named for their content.

A shard is committed by its shard index, a Parquet file that lists its records. Shard indexes tell
later jobs what exists: a killed job's finished shards are found like any other's, and an image that
could not be decoded is not tried again.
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
    """A shard index's entry for one image that was decoded or copied, or that failed to decode."""

    id: str
    path: str
    label: str
    number: int
    """The record's class numbers, reduced to one by `number_of`."""
    split: str
    width: int = 0
    height: int = 0
    phash: int = 0
    pixels: int = 0
    """Its pixel count in a cache of decoded images. `width` and `height` are the original's."""
    offset: int = 0
    size: int = 0
    """The record's size in bytes, with header and checksums. 0 if the image is not in the shard."""
    crc32c: int = 0
    """The checksum of the shard file up to the end of this record."""
    problem: str = ""
    needed_bytes: int = 0
    """If decoding exceeded the memory budget, the budget with which it is worth another try."""
    bits: int = 0
    """The number of bits that a 16-bit file uses, if it was decoded for this shard; otherwise 0."""


def number_of(class_numbers: Sequence[int]) -> int:
    """Reduces a record's class numbers to one: the only class's, or else a negative hash."""
    if len(class_numbers) == 1:
        return class_numbers[0]
    return -2 - zlib.crc32(repr(list(class_numbers)).encode())


def folder(preprocessing: Preprocessing) -> str:
    """Returns the folder of all shards with this preprocessing, relative to the root."""
    return f"shards/{keys.of_pixels(preprocessing)}"


def name_of(shard: Shard) -> str:
    """Returns a shard's file name without the suffix."""
    return posixpath.basename(shard.path).removesuffix(SUFFIX)


def index_of(path: str) -> str:
    """Returns the path of the shard index for the shard at `path`."""
    return path.removesuffix(SUFFIX) + INDEX_SUFFIX


def read_index(root: str, path: str) -> pa.Table:
    """Reads the shard index of the shard at `path`, with a column per field of `ShardIndexRow`."""
    return store.read_table(root, index_of(path), ShardIndexRow._fields)


def stored_rows(shard_index: pa.Table) -> pa.Table:
    """Returns the rows of a shard index whose images have a record in the shard."""
    return shard_index.filter(pc.greater(shard_index["size"], 0))


def describe(path: str, rows: pa.Table) -> Shard:
    """Returns a shard's manifest entry from its index's `stored_rows`, which must not be empty."""
    last = ShardIndexRow(**rows.slice(len(rows) - 1).to_pylist()[0])
    values = {"split": last.split, "bytes": last.offset + last.size, "crc32c": last.crc32c}
    return Shard.model_validate({"path": path, "records": len(rows), **values})


def write(
    root: str,
    preprocessing: Preprocessing,
    contents: Iterable[tuple[ShardIndexRow, bytes | None]],
    only_as: str = "",
) -> str:
    """Writes a shard and then its shard index, and returns the shard's path.

    `contents` pairs each index row with its serialized record, or None if it has no record. If
    `only_as` is given and the path turns out to differ from it, nothing is written.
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
        # A shard with no records is named for the images that its index lists.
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
    """Yields each record of a shard, in order."""
    with storage.local_copy(storage.join(root, shard.path)) as path, open(path, "rb") as file:
        yield from map(tfrecord.parse, tfrecord.payloads(file))


def first_records(root: str, shard: Shard, count: int) -> list[tfrecord.ImageRecord]:
    """Returns up to `count` of a shard's first records, reading only its start if possible.

    Shards are shuffled, so these are a random sample.
    """
    start = storage.read(
        storage.join(root, shard.path), 0, 3 * count * shard.bytes // shard.records
    )
    records: list[tfrecord.ImageRecord] = []
    with contextlib.suppress(tfrecord.DamagedRecord):  # The last is cut short.
        for payload in itertools.islice(tfrecord.payloads(io.BytesIO(start)), count):
            records.append(tfrecord.parse(payload))
    return records or list(itertools.islice(read(root, shard), count))


def damage(root: str, shard: Shard, *, by_size_only: bool = False) -> str:
    """Returns what is wrong with a shard's file, or the empty string if it is intact.

    A shard in a bucket is usually checked without a download.
    """
    path = storage.join(root, shard.path)
    file = storage.stat(path)
    if file is None:
        return "is missing"
    if file.size != shard.bytes:
        return f"has {file.size:,} bytes instead of {shard.bytes:,}"
    return "" if by_size_only or storage.crc32c(path) == shard.crc32c else "fails its checksum"


def damaged(root: str, shards: list[Shard], *, by_size_only: bool = False) -> dict[Shard, str]:
    """Returns the `damage` of each of these shards that is damaged."""
    problems = machine.in_threads(
        lambda shard: damage(root, shard, by_size_only=by_size_only), shards, 8
    )
    return {shard: problem for shard, problem in zip(shards, problems, strict=True) if problem}


def require_whole(root: str, shards: list[Shard]) -> None:
    """Raises an error that names the damaged shards, if any, before time is spent on them."""
    if named := [f"{shard.path} {problem}" for shard, problem in damaged(root, shards).items()]:
        listed = "".join(f"\n  {line}" for line in named[:5])
        raise ShardlineError(
            f"{len(named):,} damaged shards in {root}:{listed}\n{repair_advice(root)}"
        )
