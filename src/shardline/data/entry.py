"""One file found in a source: a row of a scan's listing, and later of a dataset's index."""

import hashlib
import os
from dataclasses import dataclass

from shardline import storage

SPLITS = ("train", "validation", "test")
OUTCOMES = ("written", "duplicate", "rejected", "ignored")

IN_ROOT = b"root:"


@dataclass(slots=True)
class Entry:
    path: str
    """As the user knows it: relative to the source."""
    id: str = ""
    label: str = ""
    group: str = ""
    split: str = ""
    outcome: str = ""
    """One of OUTCOMES. Empty in a listing for images whose fate depends on decoding them."""
    reason: str = ""
    shard: str = ""
    size: int = 0
    location: bytes = b""
    """Where the bytes are, if not at `path` in the source. Bytes, as file names can be."""
    offset: int = -1
    """Where the image starts in a file that holds many."""
    row: int = 0
    """The row of the label file that named it."""
    width: int = 0
    height: int = 0
    phash: int = 0

    def settle(self, outcome: str, reason: str) -> None:
        self.outcome = outcome
        self.reason = f"row {self.row}: {reason}" if self.row else reason


def content_id(data: bytes) -> str:
    """MD5, because Cloud Storage lists it: most objects are identified without being read."""
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def locate(entry: Entry, base: str, root: str) -> str:
    """The file that holds an entry. `base` is the folder that its path is relative to."""
    if entry.location.startswith(IN_ROOT):
        return storage.join(root, entry.location.removeprefix(IN_ROOT).decode())
    return os.fsdecode(entry.location) or storage.join(base, entry.path)


def read_original(entry: Entry, base: str, root: str) -> bytes:
    """The bytes that the scan identified. Raises OSError if they are gone or have changed."""
    file = locate(entry, base, root)
    data = storage.read(file) if entry.offset < 0 else storage.read(file, entry.offset, entry.size)
    if content_id(data) != entry.id:
        raise OSError(0, "it changed after the scan")
    return data
