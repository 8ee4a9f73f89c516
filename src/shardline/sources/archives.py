"""Reads zip and tar archives, and copies the images of any container into a pack.

A container is a file that holds many images. A pack is one file in the root, from which any worker
can read any image by its offset. Member names are never used as paths, so they cannot lead outside
the root.
"""

import contextlib
import functools
import itertools
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from shardline import storage
from shardline.base import limits, progress
from shardline.base.errors import DamagedError, InputError, first_line
from shardline.records import keys, store
from shardline.sources import folders
from shardline.sources.found import Found, Source, screen
from shardline.table import filenames
from shardline.table.examples import IN_ROOT, Example, Examples, content_id
from shardline.table.forgotten import Forgotten

Wanted = Callable[[str], bool]

_TAR = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar", re.DOTALL)
_OUTSIDE = "its name leads outside the archive"
_NO_IMAGE = "no image"
"""The `label` of a member that is not an image, but is kept because it may be a label file."""
_ERASING, _ERASED = "being erased", "erased"
"""The `problem` of a member while its bytes are overwritten, and afterwards."""
_LINE_PER_IMAGE = re.compile(r"\.(csv|tsv|tab|txt|lst|jsonl|ndjson)$", re.IGNORECASE)
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)


class Member(NamedTuple):
    """One file or record of a container."""

    name: str
    label: str = ""
    problem: str = ""
    link: str = ""
    """The name of the target member, if this member is a link."""
    id: str = ""
    """The content id of its bytes, or empty if they were not copied into the pack."""
    offset: int = 0
    size: int = 0
    cells: str = ""
    """The other fields that the container holds for this member, as a JSON object."""


Contents = Iterator[tuple[Member, bytes | None]]


def check_expansion(file: storage.FileInfo, size: int, members: int) -> None:
    """Raises InputError if `size` unpacked bytes or `members` members exceed the archive limits."""
    most = max(limits.FILE_BYTES, limits.ARCHIVE_RATIO * file.size)
    if size > most or members > limits.ARCHIVE_MEMBERS:
        raise InputError(
            f"{file.name} expands past the limit of {most:,} bytes or {limits.ARCHIVE_MEMBERS:,} "
            "files. If you trust it, extract it and give the result as the source."
        )


def unpack(
    path: str,
    file: storage.FileInfo,
    root: str,
    contents: Callable[[], Contents],
    is_lacking: Callable[[Member], bool] = lambda _: False,
) -> Iterator[tuple[Member, Example]]:
    """Yields each member of a container with its row, copying the contents into a pack if needed.

    `contents` is called only if this version of the container has not been unpacked before.
    `is_lacking` recognises a member that was stored without data that the reader now needs. Packs
    are immutable, so a pack with such a member is left as it is, and a second one is written.
    """
    pack = f"unpacked/{keys.digest(path, file.version)}.pack"
    members = _stored_members(root, pack)
    if members and any(is_lacking(member) for member in members if member.problem != _ERASED):
        pack = f"unpacked/{keys.digest(pack)}.pack"
        members = _stored_members(root, pack)
    if members is None:
        progress.say(f"Reading {file.name}.")
        members = _write_pack(storage.join(root, pack), file, contents())
        _write_members(root, pack, members)
    if forgotten := Forgotten.read(root):
        members = erase_members(root, pack, forgotten.__contains__)
    members = [member for member in members if member.problem != _ERASED]
    location = IN_ROOT + pack.encode()
    targets = {member.link for member in members if member.link}
    by_name = {member.name: member for member in members if member.name in targets}
    for member in members:
        held = by_name.get(member.link, member)
        if member.link and not held.id:
            member = member._replace(
                problem="a link to something that is not an image in the archive"
            )
        yield (
            member,
            Example(member.name, held.id, size=held.size, location=location, offset=held.offset),
        )


def _write_members(root: str, pack: str, members: list[Member]) -> None:
    store.write_table(root, f"{pack}.parquet", store.table_of_rows(Member, members))


def erase_members(root: str, pack: str, is_erased: Callable[[str], bool]) -> list[Member]:
    """Overwrites the images whose ids pass `is_erased`, and their lines in the pack's label files.

    All other members keep their offsets. Returns the members as they are afterwards.
    """
    if (members := _stored_members(root, pack)) is None:  # A killed job left it unfinished.
        storage.delete(storage.join(root, pack))
        return []
    gone = {m.name for m in members if m.problem == _ERASING or (m.id and is_erased(m.id))}
    if not gone:
        return members

    def while_changing(member: Member) -> Member:
        if member.name in gone or member.link in gone:
            return member._replace(problem=_ERASING, id="")
        return member._replace(id="") if _LINE_PER_IMAGE.search(member.name) else member

    # A member without an id is not verified, so the pack counts as intact before and after.
    _write_members(root, pack, members := list(map(while_changing, members)))
    lines, path = _lines_naming(gone, members), storage.join(root, pack)
    with storage.staging(posixpath.dirname(path)) as scratch:
        with storage.local_copy(path) as old, open(old, "rb") as source:
            members = _copy_erasing(source, scratch / "pack", members, lines)
        storage.publish(scratch / "pack", path)
    _write_members(root, pack, members)
    return members


def _lines_naming(names: set[str], members: list[Member]) -> re.Pattern[bytes]:
    """Returns a pattern for the lines of a label file that can only be about these members."""

    def endings(name: str) -> set[str]:
        return {name, *(name[slash.end() :] for slash in re.finditer("/", name))}

    others = (endings(member.name) for member in members if member.name not in names)
    own = set[str]().union(*map(endings, names)) - set[str]().union(*others)
    choices = b"|".join(re.escape(name.encode()) for name in own) or b"(?!)"
    return re.compile(rb"(?m)^.*(?<![\w.-])(?:%b)(?![\w./-]).*$" % choices)


def _copy_erasing(
    source: IO[bytes], target: Path, members: list[Member], lines: re.Pattern[bytes]
) -> list[Member]:
    copied = []
    with open(target, "wb") as file:
        for member in members:
            data = source.read(member.size)
            if member.problem == _ERASING:
                data = bytes(member.size)
                member = Member("", problem=_ERASED, offset=member.offset, size=member.size)
            elif data and _LINE_PER_IMAGE.search(member.name):
                data = lines.sub(lambda line: b"\n" * len(line[0]), data)
                member = member._replace(id=content_id(data))
            file.write(data)
            copied.append(member)
    return copied


def _stored_members(root: str, pack: str) -> list[Member] | None:
    with contextlib.suppress(DamagedError):
        return read_members(root, pack)
    return None


def read_members(root: str, pack: str) -> list[Member]:
    """Returns the members that a pack's table lists.

    Raises DamagedError if the pack is missing, or if its size differs from the table's total.
    """
    members = list(store.read_rows(root, f"{pack}.parquet", Member))
    stored = storage.stat(storage.join(root, pack))
    if stored is None or stored.size != sum(member.size for member in members):
        raise DamagedError(root, pack, "is missing or cut short")
    return members


def _write_pack(path: str, container: storage.FileInfo, contents: Contents) -> list[Member]:
    members: list[Member] = []
    with storage.staging(path.rpartition("/")[0]) as scratch:
        with open(scratch / "pack", "wb") as file:
            for member, data in contents:
                check_expansion(container, file.tell() + len(data or b""), len(members) + 1)
                if data is not None:
                    member = member._replace(
                        id=content_id(data), offset=file.tell(), size=len(data)
                    )
                    file.write(data)
                members.append(member)
        storage.publish(scratch / "pack", path)
    return members


def read(source: Source) -> Found | None:
    """Reads a single file whose first bytes are those of a zip or tar archive, or returns None."""
    file = source.single_file
    if file is None or filenames.named_as_image(file.name):
        return None
    start = storage.read(source.path, 0, 512)
    if not start.startswith(b"PK") and not _TAR.match(start):
        return None
    members = unpack(
        source.path,
        file,
        source.root,
        lambda: contents(source.path, file, filenames.may_name_images),
        lambda member: _is_table(member.name) and not (member.id or member.problem or member.link),
    )
    examples = Examples.collect(itertools.starmap(_screen_member, members))
    outside = examples.take(examples.where("reason", _OUTSIDE)).values("path")
    notes = [f"The archive has names that lead outside it, such as {n!r}." for n in outside[-1:]]
    found = Found(source.path, examples, notes=notes)
    return folders.label_rows(found, source)


def contents(path: str, file: storage.FileInfo, is_wanted: Wanted) -> Contents:
    """Yields every member of an archive with its bytes, or with None if they are not needed.

    Bytes are read for images, and for members whose name passes `is_wanted`.
    """
    with storage.local_copy(path) as local:
        is_zip = storage.read(str(local), 0, 2) == b"PK"
        try:
            yield from (_zip_contents if is_zip else _tar_contents)(local, file, is_wanted)
        except (*DAMAGE, OSError) as error:
            raise InputError(
                f"{path} is cut short, damaged or no archive: {first_line(error)}"
            ) from error


def _is_table(name: str) -> bool:
    return filenames.named_as_table(name) and not filenames.is_hidden(name)


def _screen_member(member: Member, example: Example) -> Example:
    if member.name.startswith("/") or ".." in member.name.split("/"):
        return example.with_outcome("ignored", _OUTSIDE)
    example = screen(example, member.problem)
    is_image = example.id and member.label != _NO_IMAGE and not _is_table(member.name)
    return (
        example if example.outcome or is_image else example.with_outcome("ignored", "not an image")
    )


def _normalised_name(name: str) -> str:
    return posixpath.normpath(filenames.printable(name.replace("\\", "/")))


def _read_member(
    name: str, size: int, open_member: Callable[[], IO[bytes] | None], is_wanted: Wanted
) -> tuple[Member, bytes | None]:
    member, named = Member(name), filenames.named_as_image(name)
    needed = named or is_wanted(name)
    if filenames.is_hidden(name) or (named is False and not needed):
        return member, None
    stream = open_member()
    start = stream.read(filenames.SIGNATURE_BYTES) if stream else b""
    is_image = named or filenames.starts_as_image(start)
    if filenames.is_dicom(start):  # The root would get a copy, with the patient's tags.
        raise InputError(f"The archive holds DICOM files, such as {name}. Extract it first.")
    if stream is None or not (needed or is_image):
        return member, None
    if not is_image:
        if size > limits.FILE_BYTES:
            return member, None
        member = member._replace(label=_NO_IMAGE)
    if size > limits.FILE_BYTES:
        return member._replace(problem=limits.too_big(size)), None
    return member, start + stream.read(max(0, size - len(start)) + 1)


def _zip_contents(path: Path, file: storage.FileInfo, is_wanted: Wanted) -> Contents:
    with zipfile.ZipFile(path) as archive:
        listed = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
        check_expansion(file, sum(info.file_size for info in listed), len(listed))
        for info in listed:
            name = info.filename
            if not info.flag_bits & 0x800:  # Many tools write UTF-8 without saying so.
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if info.flag_bits & 1:
                raise InputError(f"{file.name} needs a password. Extract it and give the folder.")
            try:
                yield _read_member(
                    _normalised_name(name),
                    info.file_size,
                    functools.partial(archive.open, info),
                    is_wanted,
                )
            except (*DAMAGE, NotImplementedError) as error:  # The other members are unharmed.
                yield Member(_normalised_name(name), problem=str(error)), None


def _tar_contents(path: Path, file: storage.FileInfo, is_wanted: Wanted) -> Contents:
    with tarfile.open(path, encoding="utf-8") as archive:
        sparse_bytes = None
        for count, info in enumerate(archive, 1):
            # A sparse member takes no room in the archive, so the offsets do not tell its size.
            if sparse_bytes is None and info.issparse():
                sparse_bytes = sum(
                    member.size for member in archive.getmembers() if member.issparse()
                )
            end = info.offset_data + (0 if info.issparse() else info.size)
            check_expansion(file, end + (sparse_bytes or 0), count)
            name = _normalised_name(info.name)
            if info.issym() or info.islnk():
                start = posixpath.dirname(name) if info.issym() else ""
                yield (
                    Member(name, link=_normalised_name(posixpath.join(start, info.linkname))),
                    None,
                )
            elif info.isfile():
                yield _read_member(
                    name, info.size, functools.partial(archive.extractfile, info), is_wanted
                )
        # tarfile mistakes truncation between two members for the end of the archive, and does not
        # read gzip's checksum.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(1 << 20)[: tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it has no end marker")
