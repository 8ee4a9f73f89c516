"""Gives each file its content id, reading only the files that are new or have changed."""

import hashlib
import time
from dataclasses import dataclass

from shardline import machine, progress, storage
from shardline.data import filenames, limits
from shardline.data.entry import Entry, content_id, locate
from shardline.data.sources.found import Found
from shardline.errors import ShardlineError
from shardline.storage import documents, tables

_NOT_AN_IMAGE = "-"


@dataclass(slots=True)
class _Remembered:
    key: bytes
    id: str


def identify(found: Found, root: str) -> None:
    """Sets every candidate's id, or its outcome where the file is no image or cannot be read."""
    memory_path = storage.join(root, "cache", f"ids-{documents.digest(found.base)}.parquet")
    try:
        remembered = {row.key: row.id for row in tables.read(memory_path, _Remembered)}
    except (FileNotFoundError, ShardlineError):  # Only a cache: without it, files are read again.
        remembered = {}

    known, unknown = [], []
    for entry, version in zip(found.entries, found.versions, strict=True):
        if not entry.outcome and entry.size > limits.FILE_BYTES and _must_be_image(entry):
            entry.settle("rejected", f"unreadable: {limits.too_big(entry.size)}")
        if entry.outcome or (entry.id and (entry.offset >= 0 or _must_be_image(entry))):
            continue
        key = hashlib.blake2b(f"{entry.path}\0{version}".encode(), digest_size=16).digest()
        if key in remembered:
            known.append(_Remembered(key, remembered[key]))
            _apply(entry, remembered[key])
        else:
            unknown.append((entry, key, _settled(version)))
    del remembered
    if not unknown:
        return

    remote = storage.is_remote(locate(unknown[0][0], found.base, root))
    threads, chunk = (machine.REMOTE_THREADS, 1) if remote else (machine.cores(), 64)
    ids = machine.in_chunks(
        lambda item: _read_id(item[0], found.base, root), unknown, threads, chunk
    )
    with progress.Bar("Scan", len(unknown), "files") as bar:
        for (entry, key, settled), id in zip(unknown, ids, strict=True):
            _apply(entry, id)
            if id and settled:
                known.append(_Remembered(key, id))
            bar.advance()
    tables.write(memory_path, _Remembered, known)


def _must_be_image(entry: Entry) -> bool:
    """A file that is named as an image, or that a label file lists as one."""
    return bool(entry.row or filenames.named_as_image(entry.path))


def _settled(version: str) -> bool:
    """A file written a moment ago could change again within one tick of the file system's clock."""
    _, colon, changed_ns = version.rpartition(":")
    return not colon or time.time_ns() - int(changed_ns) > 2e9


def _apply(entry: Entry, id: str) -> None:
    entry.id = "" if id == _NOT_AN_IMAGE else id
    if id == _NOT_AN_IMAGE:
        entry.label = entry.split = ""
        entry.settle("ignored", "not an image")


def _read_id(entry: Entry, base: str, root: str) -> str:
    file = locate(entry, base, root)
    try:
        if not _must_be_image(entry):
            start = storage.read(file, 0, filenames.SIGNATURE_BYTES)
            if entry.size < filenames.SIGNATURE_BYTES or not filenames.starts_as_image(start):
                return _NOT_AN_IMAGE
            if entry.size > limits.FILE_BYTES:
                raise OSError(0, limits.too_big(entry.size))
        return entry.id or content_id(storage.read(file))
    except ConnectionError:  # An outage says nothing about the file.
        raise
    except OSError as error:
        entry.settle("rejected", f"unreadable: {error.strerror}")
        return ""
