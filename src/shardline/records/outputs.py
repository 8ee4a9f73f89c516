"""Writes output files to paths that the user names, without overwriting anyone's work.

A command replaces a file only if that command wrote it and nobody has edited it since. A hidden
note beside each file records the command, and the file's size and checksum.
"""

import contextlib
import os
import posixpath
from pathlib import Path
from typing import Literal

from shardline import storage
from shardline.base.errors import DamagedError, InputError
from shardline.records import store
from shardline.records.base import Stored

Writer = Literal[
    "predict",
    "predict --pick",
    "audit",
    "export",
    "compile",
    "compare",
    "explain",
    "review",
    "status",
]


class OutputNote(Stored):
    """The hidden note `.NAME.shardline` beside an output file.

    It is written before the file, so it lists both the new content and the one being replaced.
    """

    command: str
    contents: list[str]
    """The size and CRC32C of each content that the file may have."""


def require_free(path: str, command: Writer) -> None:
    """Raises InputError if `publish` would refuse this path. Call it before doing any work."""
    _require_replaceable(path, command)


def write(path: str, data: bytes, command: Writer) -> None:
    """Writes bytes to a path, under the same rules as `publish`."""
    with storage.staging(posixpath.dirname(path)) as scratch:
        (scratch / "output").write_bytes(data)
        publish(scratch / "output", path, command)


def publish(staged: Path, path: str, command: Writer) -> None:
    """Moves a file from `storage.staging` to `path`. Raises InputError rather than destroy work."""
    contents = [
        _size_and_checksum(str(staged), staged.stat().st_size),
        *_require_replaceable(path, command),
    ]
    store.write(*_note_location(path), OutputNote(command=command, contents=contents))
    if os.path.isfile(path):  # Somebody may have made it private.
        staged.chmod(staged.stat().st_mode & os.stat(path).st_mode)
    storage.publish(staged, path)


def _require_replaceable(path: str, command: Writer) -> list[str]:
    """Returns a list with the existing file's size and checksum; empty if there is no content.

    Raises InputError if the path must not be replaced.
    """
    if storage.is_folder(path):
        raise InputError(f"{path} is a folder. Name a file to write.")
    file = storage.stat(path)
    if file and file.problem:
        raise InputError(f"{path} is {file.problem}. Name a file to write.")
    if not (file and file.size):
        return []
    note = None
    with contextlib.suppress(DamagedError):
        note = store.read(*_note_location(path), OutputNote)
    if note is None:
        problem = f"is not known to be from `shardline {command}`"
    elif note.command != command:
        problem = f"is what `shardline {note.command}` wrote"
    elif (content := _size_and_checksum(path, file.size)) not in note.contents:
        problem = f"has been edited since `shardline {command}` wrote it"
    else:
        return [content]
    raise InputError(
        f"{path} {problem}, so it is not replaced. Name another file, or move this one away."
    )


def _size_and_checksum(path: str, size: int) -> str:
    return f"{size}:{storage.crc32c(path):08x}"


def _note_location(path: str) -> tuple[str, str]:
    folder, name = posixpath.split(path)
    return folder, f".{name}.shardline"
