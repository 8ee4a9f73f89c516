"""Writes to paths that the user names. It replaces only a command's own file, if that is unedited.

A hidden note beside each file says which command wrote it, and what it held.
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
    """`.NAME.shardline`. It is written first, so it covers the file that is to be replaced too."""

    command: str
    contents: list[str]
    """The size and CRC32C of each."""


def require_free(path: str, command: Writer) -> None:
    """Refuses, before any work, a path that `publish` would refuse."""
    _replaceable(path, command)


def write(path: str, data: bytes, command: Writer) -> None:
    """`publish`, for bytes."""
    with storage.staging(posixpath.dirname(path)) as scratch:
        (scratch / "output").write_bytes(data)
        publish(scratch / "output", path, command)


def publish(staged: Path, path: str, command: Writer) -> None:
    """Moves a file from `storage.staging` to its place, unless somebody's work lies there."""
    contents = [_content(str(staged), staged.stat().st_size), *_replaceable(path, command)]
    store.write(*_note_of(path), OutputNote(command=command, contents=contents))
    if os.path.isfile(path):  # Somebody may have made it private.
        staged.chmod(staged.stat().st_mode & os.stat(path).st_mode)
    storage.publish(staged, path)


def _replaceable(path: str, command: Writer) -> list[str]:
    """The content that lies there, if there is any. Raises InputError if it has to stay."""
    if storage.is_folder(path):
        raise InputError(f"{path} is a folder. Name a file to write.")
    file = storage.stat(path)
    if file and file.problem:
        raise InputError(f"{path} is {file.problem}. Name a file to write.")
    if not (file and file.size):
        return []
    note = None
    with contextlib.suppress(DamagedError):
        note = store.read(*_note_of(path), OutputNote)
    if note is None:
        problem = f"is not known to be from `shardline {command}`"
    elif note.command != command:
        problem = f"is what `shardline {note.command}` wrote"
    elif (content := _content(path, file.size)) not in note.contents:
        problem = f"has been edited since `shardline {command}` wrote it"
    else:
        return [content]
    raise InputError(
        f"{path} {problem}, so it is not replaced. Name another file, or move this one away."
    )


def _content(path: str, size: int) -> str:
    return f"{size}:{storage.crc32c(path):08x}"


def _note_of(path: str) -> tuple[str, str]:
    folder, name = posixpath.split(path)
    return folder, f".{name}.shardline"
