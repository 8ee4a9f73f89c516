"""All file access: the same calls for local paths, `gs://` and `s3://`.

Paths are literal; nothing here expands a pattern. A write appears whole or not at all.
Failures are `OSError`s on every back end.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from shardline.base import machine
from shardline.base.errors import InputError, require_extra
from shardline.base.machine import Item, Result
from shardline.storage.backend import Backend, FileInfo
from shardline.storage.local import ROOT_MARKER, LocalBackend, make_folder, naming_if_full
from shardline.storage.snapshots import Snapshot

if TYPE_CHECKING:
    from shardline.storage.bucket import Bucket

__all__ = ["ROOT_MARKER", "FileInfo"]

SCHEMES = ("gs://", "s3://")

_LOCAL = LocalBackend()
_snapshot: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


def is_remote(path: str) -> bool:
    """Returns whether a path is a `gs://` or `s3://` URI."""
    return path.startswith(SCHEMES)


def overlapped(
    path: str, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Maps a function that reads files below `path` over the items, and yields results in order.

    In a bucket the calls run in threads, so that they do not wait for each other's requests.
    """
    return machine.in_threads(function, items, machine.REMOTE_THREADS if is_remote(path) else 1)


@contextlib.contextmanager
def snapshot(folder: str) -> Iterator[None]:
    """Within the block, reuses a bucket's answers about the small files and folders in `folder`.

    The block sees its own writes at once, but those of other processes up to five seconds late.
    So do not use it around code that waits for another process, or looks for a race with one.
    On a local disk, where reading again is cheap, it does nothing.
    """
    token = _snapshot.set(_snapshot.get() or (Snapshot(folder) if is_remote(folder) else None))
    try:
        yield
    finally:
        _snapshot.reset(token)


def _remembered(kind: str, path: str, request: Callable[[], Result]) -> Result:
    taken = _snapshot.get()
    return taken.answer(kind, path, request) if taken else request()


@contextlib.contextmanager
def _changing(*paths: str) -> Iterator[None]:
    try:
        yield
    finally:  # A write that fails may show that another process has written the file.
        if taken := _snapshot.get():
            for path in paths:
                taken.drop(path)


def is_on_google(path: str) -> bool:
    """Returns whether a path is on Cloud Storage.

    That is the only object store that TensorFlow and Google's services read.
    """
    return path.startswith("gs://")


def suits_tensorflow(path: str) -> bool:
    """Returns whether TensorFlow can read a path directly, with the credentials that we found."""
    if not is_on_google(path):
        return not is_remote(path)
    from shardline.storage import gcs

    return gcs.backend().suits_tensorflow


def _backend(path: str) -> Backend:
    return _bucket(path) if is_remote(path) else _LOCAL


def _bucket(path: str) -> "Bucket":
    # Each client library takes a while to import.
    if is_on_google(path):
        from shardline.storage import gcs

        return gcs.backend()
    require_extra("s3")
    from shardline.storage import s3

    return s3.backend()


def absolute(path: str | os.PathLike[str]) -> str:
    """Returns a user's path as an absolute path or URI, which means the same in every process."""
    path = os.fspath(path)
    if is_remote(path):
        return path.rstrip("/")
    scheme, separator, _ = path.partition("://")
    if not path or (separator and scheme.isalnum()):
        raise InputError(f"Expected a local path, or a gs:// or s3:// URI, got {path!r}.")
    return os.path.abspath(os.path.expanduser(path))


def join(folder: str, *names: str) -> str:
    """Joins path components with slashes, which all stores use."""
    return "/".join((folder.rstrip("/"), *names))


def read(path: str, offset: int = 0, size: int | None = None) -> bytes:
    """Returns a file's bytes, or at most `size` of them starting at `offset`."""
    return _remembered(
        f"read {offset} {size}", path, lambda: _backend(path).read(path, offset, size)
    )


def stat(path: str) -> FileInfo | None:
    """Returns a file's `FileInfo`, or None if the path is a folder or does not exist."""
    return _remembered("stat", path, lambda: _backend(path).stat(path))


def exists(path: str) -> bool:
    """Returns whether there is a file, and not a folder, at this path."""
    return stat(path) is not None


def is_folder(path: str) -> bool:
    """Returns whether a path is a folder. In a bucket, a folder exists only if it has contents."""
    return _backend(path).is_folder(path)


def walk(folder: str) -> Iterator[FileInfo]:
    """Yields every file below a folder, named relative to it. A missing folder has none."""
    return _backend(folder).walk(folder)


def walk_without_links(folder: str) -> Iterator[FileInfo]:
    """Yields files like `walk`, but skips every symbolic link, even if `folder` itself is one."""
    return _backend(folder).walk_without_links(folder)


def files(folder: str) -> Iterator[FileInfo]:
    """Yields the files directly inside a folder."""
    return _backend(folder).files(folder)


def children(folder: str) -> list[str]:
    """Returns the sorted names of the files and folders directly inside a folder."""
    return sorted(_remembered("children", folder, lambda: _backend(folder).children(folder)))


def crc32c(path: str) -> int:
    """Returns a file's CRC32C checksum. A bucket can usually give it without a download."""
    return _remembered("crc32c", path, lambda: _backend(path).crc32c(path))


def checksums(folder: str) -> dict[str, int]:
    """Returns the `crc32c` of every file below a folder, by relative name."""
    return {file.name: crc32c(join(folder, file.name)) for file in walk(folder)}


def write(path: str, data: bytes) -> None:
    """Writes or replaces a file, and creates its parent folders."""
    with _changing(path):
        _backend(path).write(path, data, replace=True)


def create(path: str, data: bytes) -> None:
    """Writes a file that must not exist yet. If writers race, all but one get FileExistsError."""
    with _changing(path):
        _backend(path).write(path, data, replace=False)


def delete(path: str) -> None:
    """Deletes a file, if it is there."""
    with _changing(path):
        _backend(path).delete(path)


def delete_if_empty(folder: str) -> None:
    """Deletes a folder if it is empty. No function here deletes a folder with its contents."""
    _backend(folder).delete_if_empty(folder)


def move(path: str, target: str) -> None:
    """Renames a file within one store."""
    with _changing(path, target):
        _backend(path).move(path, target)


@contextlib.contextmanager
def staging(folder: str) -> Iterator[Path]:
    """Provides a local scratch folder, whose files `publish` can move cheaply into `folder`."""
    parent = None if is_remote(folder) else folder
    if parent:
        make_folder(Path(parent))
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=parent) as scratch:

        def last_written() -> Path:
            newest = max(Path(scratch).rglob("*"), key=os.path.getmtime, default=Path(scratch))
            return Path(parent or scratch, newest.relative_to(scratch))

        with naming_if_full(last_written):
            yield Path(scratch)


def publish(staged: Path, path: str) -> None:
    """Moves a file, or each file of a folder, from a `staging` folder to its final path."""
    if staged.is_dir():
        for child in sorted(staged.iterdir()):
            publish(child, join(path, child.name))
    else:
        with _changing(path):
            _backend(path).publish(staged, path)


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[Path]:
    """Provides a file or folder on the local disk, for libraries that need a local path.

    A remote path is downloaded for the duration of the block. A local one is not copied, so do not
    modify it.
    """
    if not is_remote(path):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
        yield _bucket(path).download(path, Path(scratch))
