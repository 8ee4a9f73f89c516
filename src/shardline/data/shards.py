"""Shard files. Each is named for its content and committed by a receipt that lists its records.

Receipts are how later jobs know what exists: a killed job's finished shards are found like any
other's, and an image that could not be decoded is not tried again.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import google_crc32c

from shardline import machine, storage
from shardline.data import records
from shardline.data.preprocessing import Preprocessing
from shardline.errors import ShardlineError
from shardline.storage import tables

SUFFIX = ".tfrecord"
RECEIPT_SUFFIX = ".parquet"


@dataclass(frozen=True)
class Shard:
    path: str
    """Relative to the root."""
    split: str
    records: int
    bytes: int
    crc32c: int


@dataclass(slots=True)
class Line:
    """A line of a receipt: one image that was put through the decoder or copied."""

    id: str
    path: str
    label: str
    number: int
    """The label's position among the classes."""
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


def folder(preprocessing: Preprocessing) -> str:
    return f"shards/{preprocessing.key}"


def receipt_of(path: str) -> str:
    return path.removesuffix(SUFFIX) + RECEIPT_SUFFIX


def read_receipt(root: str, path: str) -> list[Line]:
    return list(tables.read(storage.join(root, receipt_of(path)), Line))


def describe(path: str, lines: list[Line]) -> Shard:
    """From the lines of the images that it holds, of which there must be some."""
    last = lines[-1]
    return Shard(path, last.split, len(lines), last.offset + last.size, last.crc32c)


def write(
    root: str, preprocessing: Preprocessing, contents: Iterable[tuple[Line, bytes | None]]
) -> tuple[str, list[Line]]:
    """Writes each line's serialized record, if it has one, and then the receipt."""
    lines, name, offset, checksum = [], hashlib.sha256(), 0, 0
    with storage.staging(storage.join(root, folder(preprocessing))) as scratch:
        with open(scratch / "shard", "wb") as file:
            for line, payload in contents:
                lines.append(line)
                if payload is not None:
                    framed = records.frame(payload)
                    file.write(framed)
                    checksum = google_crc32c.extend(checksum, framed)
                    line.offset, line.size, line.crc32c = offset, len(framed), checksum
                    offset += len(framed)
                    name.update(line.id.encode() + framed[-4:])
        # A job that stores nothing is named for the images it judged.
        name.update(b"" if offset else "".join(line.id for line in lines).encode())
        split = next((line.split for line in lines if line.size), "none")
        path = f"{folder(preprocessing)}/{split}-{name.hexdigest()[:20]}{SUFFIX}"
        if offset:
            storage.publish(scratch / "shard", storage.join(root, path))
    tables.write(storage.join(root, receipt_of(path)), Line, lines)
    return path, lines


def read(root: str, shard: Shard) -> Iterator[records.Record]:
    with storage.local_copy(storage.join(root, shard.path)) as path, open(path, "rb") as file:
        yield from map(records.parse, records.payloads(file))


def damage(root: str, shard: Shard) -> str:
    """What is wrong with a shard's file, or the empty string. A bucket knows without a download."""
    path = storage.join(root, shard.path)
    file = storage.stat(path)
    if file is None:
        return "is missing"
    if file.size != shard.bytes:
        return f"has {file.size:,} bytes instead of {shard.bytes:,}"
    return "" if storage.crc32c(path) == shard.crc32c else "fails its checksum"


def require_whole(root: str, shards: list[Shard]) -> None:
    problems = machine.in_threads(lambda shard: damage(root, shard), shards, 8)
    named = [f"{s.path} {problem}" for s, problem in zip(shards, problems, strict=True) if problem]
    if named:
        raise ShardlineError(
            f"{len(named):,} damaged shards in {root}:\n  "
            + "\n  ".join(named[:5])
            + "\nRun `shardline shard` on the source again to repair them."
        )
