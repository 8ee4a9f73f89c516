"""Zip and tar archives of image folders."""

import contextlib
import functools
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from shardline import storage
from shardline.data import filenames, limits
from shardline.data.sources import folders, packs, roboflow
from shardline.data.sources.found import Found
from shardline.data.sources.packs import Contents, Member
from shardline.errors import InputError

_TAR = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar", re.DOTALL)
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)


def read(source: str, file: storage.FileInfo, root: str) -> Found | None:
    """None if the file is no archive."""
    start = storage.read(source, 0, 512)
    if not start.startswith(b"PK") and not _TAR.match(start):
        return None

    def contents() -> Contents:
        with storage.local_copy(source) as local:
            try:
                yield from (_zip if start.startswith(b"PK") else _tar)(local, file)
            except (*_DAMAGE, OSError) as error:
                cause = str(error).splitlines()[0]
                raise InputError(
                    f"{source} is cut short, damaged or no archive: {cause}"
                ) from error

    found = Found(source)
    for member, entry in packs.unpack(source, file, root, contents):
        if _leads_outside(member.name):
            entry.settle("ignored", "its name leads outside the archive")
            found.notes[:] = [
                f"The archive has names that lead outside it, such as {member.name!r}."
            ]
        else:
            folders.screen(entry, member.problem)
        if not entry.outcome and not entry.id:
            entry.settle("ignored", "not an image")
        found.append(entry)
    return found


def wrappers(found: Found) -> int:
    """How many folders enclose everything, as `flower_photos/` does in flower_photos.tgz."""
    shared = posixpath.commonpath(
        [posixpath.dirname(e.path) for e in found.entries if not e.outcome] or [""]
    )
    parts = shared.split("/") if shared else []
    return len(parts) - bool(parts and filenames.split_named(parts[-1]))


def _leads_outside(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


def _clean(name: str) -> str:
    return posixpath.normpath(filenames.printable(name.replace("\\", "/")))


def _check_expansion(file: storage.FileInfo, size: int, members: int) -> None:
    most = max(limits.FILE_BYTES, limits.ARCHIVE_RATIO * file.size)
    if size > most or members > limits.ARCHIVE_MEMBERS:
        raise InputError(
            f"{file.name} expands past the limit of {most:,} bytes or {limits.ARCHIVE_MEMBERS:,} "
            "files. If you trust it, extract it and give the folder as the source."
        )


def _take(
    name: str, size: int, open_member: Callable[[], IO[bytes] | None]
) -> tuple[Member, bytes | None]:
    member, named = Member(name), filenames.named_as_image(name)
    needed = named or roboflow.is_table(name)
    if filenames.is_hidden(name) or (named is False and not needed):
        return member, None
    stream = open_member()
    start = stream.read(filenames.SIGNATURE_BYTES) if stream else b""
    if stream is None or not (needed or filenames.starts_as_image(start)):
        return member, None
    if size > limits.FILE_BYTES:
        member.problem = limits.too_big(size)
        return member, None
    return member, start + stream.read(max(0, size - len(start)) + 1)


def _zip(path: Path, file: storage.FileInfo) -> Contents:
    with zipfile.ZipFile(path) as archive:
        listed = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
        _check_expansion(file, sum(info.file_size for info in listed), len(listed))
        for info in listed:
            name = info.filename
            if not info.flag_bits & 0x800:  # Many tools write UTF-8 without saying so.
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if info.flag_bits & 1:
                raise InputError(f"{file.name} needs a password. Extract it and give the folder.")
            try:
                yield _take(_clean(name), info.file_size, functools.partial(archive.open, info))
            except (*_DAMAGE, NotImplementedError) as error:  # The other members are unharmed.
                yield Member(_clean(name), problem=str(error)), None


def _tar(path: Path, file: storage.FileInfo) -> Contents:
    with tarfile.open(path, encoding="utf-8") as archive:
        for count, info in enumerate(archive, 1):
            _check_expansion(file, info.offset_data + info.size, count)
            name = _clean(info.name)
            if info.issym() or info.islnk():
                start = posixpath.dirname(name) if info.issym() else ""
                yield Member(name, link=_clean(posixpath.join(start, info.linkname))), None
            elif info.isfile():
                yield _take(name, info.size, functools.partial(archive.extractfile, info))
        # tarfile takes a cut between two members for the end, and leaves gzip's checksum unread.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(1 << 20)[: tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it has no end marker")
