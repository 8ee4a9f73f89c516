"""The images of a container, copied end to end into one file in the root.

Any worker can then read any image by its offset. No name from the container becomes a path, so
none can lead outside the root.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardline import keys, limits, progress, storage
from shardline.errors import DamagedError, InputError
from shardline.records import tables
from shardline.sources.example import IN_ROOT, Example, content_id


class Member(NamedTuple):
    """One file or record of a container."""

    name: str
    label: str = ""
    problem: str = ""
    link: str = ""
    """The member that this one is a link to."""
    id: str = ""
    """Empty if its bytes were not kept."""
    offset: int = 0
    size: int = 0
    cells: str = ""
    """What its container says about it besides, as a JSON object."""


Contents = Iterator[tuple[Member, bytes | None]]


def check_expansion(file: storage.FileInfo, size: int, members: int) -> None:
    """Refuses a container that holds so many bytes or members."""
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
    """Reads the container only if this version of it has not been read before.

    A pack never changes, so one in which a member `is_lacking` what is read today is left as it
    is, and a second is made.
    """
    pack = f"unpacked/{keys.digest(path, file.version)}.pack"
    members = _stored_members(root, pack)
    if members and any(map(is_lacking, members)):
        pack = f"unpacked/{keys.digest(pack)}.pack"
        members = _stored_members(root, pack)
    if members is None:
        progress.say(f"Reading {file.name}.")
        members = _write(storage.join(root, pack), file, contents())
        tables.write(root, f"{pack}.parquet", tables.from_rows(Member, members))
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


def _stored_members(root: str, pack: str) -> list[Member] | None:
    with contextlib.suppress(DamagedError):
        return read_members(root, pack)
    return None


def read_members(root: str, pack: str) -> list[Member]:
    """Raises DamagedError unless a pack is there, with the size that its table says."""
    members = list(tables.read_rows(root, f"{pack}.parquet", Member))
    stored = storage.stat(storage.join(root, pack))
    if stored is None or stored.size != sum(member.size for member in members):
        raise DamagedError(root, pack, "is missing or cut short")
    return members


def _write(path: str, container: storage.FileInfo, contents: Contents) -> list[Member]:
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
