"""One file of a source: a row of the examples table."""

import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shardline import storage
from shardline.records.datasets import Outcome, Split
from shardline.sources import filenames

IN_ROOT = b"root:"
"""Starts the location of an image that was unpacked into the root."""
NO_STAMP = bytes(16)
NO_LABEL = "no label"
_LISTED = "\0"


class Example(NamedTuple):
    """Sources yield these, and tables show their rows as these. Nothing holds one per file."""

    path: str
    """As the user knows it: relative to the source."""
    id: str = ""
    label: str = ""
    group: str = ""
    split: Split | Literal[""] = ""
    outcome: Outcome | Literal[""] = ""
    """Empty in a listing for images whose fate depends on decoding them."""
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
    given_split: Split | Literal[""] = ""
    """The split that the source named, if any."""
    listed_as: str = ""
    """How the label file names it, if not by `path`."""
    placed_by: str = ""
    """What its split is drawn from, if not its id or a group that the source gave."""
    copy_group: str = ""
    """The same for images that show one picture."""
    stamp: bytes = NO_STAMP
    """For a file that must be read to be identified: while this stays the same, so does its id."""
    user_values: tuple[str, ...] = ()
    """Of the label file's other columns."""

    @classmethod
    def from_file(cls, file: storage.FileInfo, base: str, row: int = 0) -> "Example":
        """For a file whose name is relative to `base`, or else is a whole path."""
        path, location = filenames.printable(file.name), b""
        if file.name.startswith(("/", *storage.SCHEMES)):
            location = os.fsencode(file.name)
        elif path != file.name:
            location = os.fsencode(storage.join(base, file.name))
        is_known = file.md5 and (row or filenames.named_as_image(path))
        stamp = NO_STAMP if is_known else _stamp(path, file.version)
        return cls(path, file.md5, size=file.size, location=location, row=row, stamp=stamp)

    def settled(self, outcome: Outcome, reason: str) -> "Example":
        """The same row, with its fate decided."""
        return self._replace(outcome=outcome, reason=with_row(reason, self.row))

    def must_be_image(self) -> bool:
        """Whether it is named as an image, or a label file lists it as one."""
        return bool(self.row or filenames.named_as_image(self.path))

    def file(self, base: str, root: str) -> str:
        """The file that holds it. `base` is the folder that its path is relative to."""
        if self.location.startswith(IN_ROOT):
            return storage.join(root, self.location.removeprefix(IN_ROOT).decode())
        return os.fsdecode(self.location) or storage.join(base, self.path)

    def read(self, base: str, root: str) -> bytes:
        """The bytes that it has now."""
        place = () if self.offset < 0 else (self.offset, self.size)
        return storage.read(self.file(base, root), *place)

    def read_original(self, base: str, root: str) -> bytes:
        """The bytes that the scan identified. Raises OSError if they are gone or have changed."""
        data = self.read(base, root)
        if content_id(data) != self.id:
            raise OSError(0, "it changed after the scan")
        return data


def written_label(names: Sequence[str] | None) -> str:
    """A source's word on one image, before the task is known.

    None is for an image that nobody has labelled; an empty list for one that no label applies to.
    """
    if names is None:
        return ""
    distinct = list(dict.fromkeys(map(filenames.class_name, names)))
    return distinct[0] if len(distinct) == 1 else _LISTED + _LISTED.join(distinct)


def written_names(label: str) -> list[str] | None:
    """The inverse of `written_label`."""
    if label.startswith(_LISTED):
        return list(filter(None, label.split(_LISTED)))
    return [label] if label else None


def with_row(reason: str, row: int) -> str:
    """A reason, led by the row of the label file where there is one."""
    return f"row {row}: {reason}" if row else reason


def content_id(data: bytes) -> str:
    """MD5, because Cloud Storage lists it: most objects are identified without being read."""
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def _stamp(path: str, version: str) -> bytes:
    # A file written a moment ago could change again within one tick of the file system's clock.
    _, colon, changed_ns = version.rpartition(":")
    if colon and time.time_ns() - int(changed_ns) <= 2e9:
        return secrets.token_bytes(16)
    return hashlib.blake2b(f"{path}\0{version}".encode(), digest_size=16).digest()
