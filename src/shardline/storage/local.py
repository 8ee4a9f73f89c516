"""The local file system as a storage back end."""

import contextlib
import errno
import functools
import os
import resource
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from stat import S_IMODE, S_IRGRP, S_IROTH, S_IRWXG, S_IRWXO, S_ISDIR, S_ISREG
from typing import IO, TypeVar

import google_crc32c

from shardline.base import machine
from shardline.storage.backend import FileInfo

ROOT_MARKER = "shardline-root.json"
"""The file that marks a root. Files written beside or below it are no more readable than it is."""

Item = TypeVar("Item")

_FILES_AHEAD = 256
_BYTES_PER_FILE = 256 << 10
"""How much of each file to prefetch. Past this, the kernel reads ahead by itself."""


class LocalBackend:
    """The `Backend` for local paths."""

    def read(self, path: str, offset: int, size: int | None) -> bytes:
        with open(path, "rb", buffering=0 if size is None else -1) as file:
            if offset:
                file.seek(offset)
            return file.read(-1 if size is None else size)

    def stat(self, path: str) -> FileInfo | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if S_ISDIR(status.st_mode) else _describe(os.path.basename(path), status)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def walk(self, folder: str) -> Iterator[FileInfo]:
        if os.path.isdir(folder):
            status = os.stat(folder)
            yield from _walk(folder, "", {(status.st_dev, status.st_ino)})

    def walk_without_links(self, folder: str) -> Iterator[FileInfo]:
        for parent, _, names in () if os.path.islink(folder) else os.walk(folder):
            for path in sorted(os.path.join(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # Another process has deleted it.
                    if S_ISREG((status := os.lstat(path)).st_mode):
                        yield _describe(os.path.relpath(path, folder), status)

    def files(self, folder: str) -> Iterator[FileInfo]:
        if os.path.isdir(folder):
            yield from _walk(folder, "", None)

    def children(self, folder: str) -> list[str]:
        return os.listdir(folder) if os.path.isdir(folder) else []

    def crc32c(self, path: str) -> int:
        """Returns a file's checksum, which is cached for up to a minute if the file is unchanged.

        The cache matters because a run checks its models at every step.
        """
        file = _describe(path, os.stat(path))
        if not is_settled(file.version):
            return _crc32c(path)
        return _recent_crc32c(file, time.monotonic() // 60)

    def write(self, path: str, data: bytes, *, replace: bool) -> None:
        target = Path(path)
        denied = make_folder(target.parent)
        staged = target.with_name(f".staging-{secrets.token_hex(8)}")
        try:
            staged.touch(0o666 & ~denied)
            staged.write_bytes(data)
            _flush(staged)
            # A hard link fails when the name is taken, where a rename would replace the file.
            (os.replace if replace else os.link)(staged, target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            staged.unlink(missing_ok=True)

    def publish(self, staged: Path, path: str) -> None:
        # A file with further links is a published backbone, which other roots may need to read.
        if (denied := make_folder(Path(path).parent)) and staged.stat().st_nlink == 1:
            staged.chmod(S_IMODE(staged.stat().st_mode) & ~denied)
        _flush(staged)
        os.replace(staged, path)

    def delete(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    def move(self, path: str, target: str) -> None:
        make_folder(Path(target).parent)
        shutil.move(path, target)

    def delete_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def is_settled(version: str) -> bool:
    """Returns whether a `FileInfo.version` is old enough to be trusted to detect changes.

    A file written a moment ago could change again within one tick of the file system's clock, and
    so keep its version. The version of an object in a bucket is always trusted.
    """
    _, colon, changed_ns = version.rpartition(":")
    return not colon or time.time_ns() - int(changed_ns) > 2e9


def _crc32c(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = google_crc32c.extend(checksum, block)
    return checksum


@functools.lru_cache(1024)
def _recent_crc32c(file: FileInfo, _minute: float) -> int:
    return _crc32c(file.name)


def make_folder(folder: Path) -> int:
    """Creates a folder and its parents. Returns the permission bits to deny new files in it."""
    denied = _denied_permissions(folder)
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(0o777 & ~denied, exist_ok=True)
    return denied


def _denied_permissions(folder: Path) -> int:
    for above in (folder, *folder.parents):
        with contextlib.suppress(OSError):
            mode = os.stat(above / ROOT_MARKER).st_mode
            return (0 if mode & S_IRGRP else S_IRWXG) | (0 if mode & S_IROTH else S_IRWXO)
    return 0


def _flush(path: Path) -> None:
    """Syncs a file to disk, so that a power cut cannot keep a commit and lose the data it names."""
    with open(path, "rb") as file, naming_if_full(lambda: path):
        os.fsync(file.fileno())


def start_flushing(file: IO[bytes], last_bytes: int) -> None:
    """Starts writing a file's last `last_bytes` to disk, so that `publish` need not wait later.

    It uses `POSIX_FADV_DONTNEED`, which starts the write-back and drops no dirty page.
    """
    start = max(0, file.tell() - last_bytes)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has posix_fadvise.
        os.posix_fadvise(file.fileno(), start, last_bytes, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def naming_if_full(file: Callable[[], object]) -> Iterator[None]:
    """Adds the file name `file()` to an out-of-space error in the block that does not have one."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and not error.filename:
            error.filename = str(file())
        raise


def _describe(name: str, status: os.stat_result) -> FileInfo:
    # The change time catches a file replaced by one of the same size and modification time.
    version = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    problem = "" if S_ISREG(status.st_mode) else "not a regular file"
    return FileInfo(name, status.st_size, status.st_mtime, version, problem=problem)


def _walk(folder: str, prefix: str, above: set[tuple[int, int]] | None) -> Iterator[FileInfo]:
    """Yields the files below a folder, with `prefix` before their names.

    It follows symbolic links, except those that lead back to a folder whose (device, inode) is in
    `above`. If `above` is None, it does not enter subfolders.
    """
    opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # Saves a path lookup in each stat.
    try:
        for entry in sorted(os.listdir(opened)):
            name = prefix + entry
            try:
                status = os.stat(entry, dir_fd=opened)
                if not S_ISDIR(status.st_mode):
                    yield _describe(name, status)
                elif above is None:
                    continue
                elif (inode := (status.st_dev, status.st_ino)) in above:
                    yield FileInfo(name, problem="a link back to a folder above it")
                else:
                    yield from _walk(os.path.join(folder, entry), f"{name}/", above | {inode})
            except OSError as error:
                is_link = os.path.islink(os.path.join(folder, entry))
                broken = is_link and isinstance(error, FileNotFoundError)
                yield FileInfo(name, problem="a broken link" if broken else str(error.strerror))
    finally:
        os.close(opened)


def reading_ahead(items: Iterable[Item], file_of: Callable[[Item], str | None]) -> Iterator[Item]:
    """Yields the items unchanged, and has the kernel prefetch their files a batch at a time.

    `file_of` returns an item's file, if it has one. Prefetching is skipped while this process is
    reading nothing from the disk.
    """
    blocks = _blocks_read()
    for batch in machine.batched(items, _FILES_AHEAD):
        before, blocks = blocks, _blocks_read()
        # Prefetching a file that is in the page cache costs half as much as reading it.
        if blocks > before and hasattr(os, "posix_fadvise"):
            for file in filter(None, map(file_of, batch)):
                _prefetch(file)
        yield from batch


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _prefetch(file: str) -> None:
    with contextlib.suppress(OSError):  # Its reader will meet the same error, and report it.
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.posix_fadvise(descriptor, 0, _BYTES_PER_FILE, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)
