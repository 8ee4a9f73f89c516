"""The images of an archive or a TFRecord file, copied end to end into one file in the root.

Any worker can then read any image by its offset. No name from the container becomes a path, so
none can lead outside the root.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardline import progress, storage
from shardline.data.entry import IN_ROOT, Entry, content_id
from shardline.storage import documents, tables


@dataclass(slots=True)
class Member:
    name: str
    label: str = ""
    problem: str = ""
    link: str = ""
    """The member that this one is a link to."""
    id: str = ""
    """Empty if its bytes were not kept."""
    offset: int = 0
    size: int = 0


Contents = Iterator[tuple[Member, bytes | None]]


def unpack(
    path: str, file: storage.FileInfo, root: str, contents: Callable[[], Contents]
) -> Iterator[tuple[Member, Entry]]:
    """Reads the container only if this version of it has not been read before."""
    pack = f"unpacked/{documents.digest(path, file.version)}.pack"
    table = storage.join(root, f"{pack}.parquet")
    stored = storage.stat(storage.join(root, pack)) if storage.exists(table) else None
    members = list(tables.read(table, Member)) if stored else []
    if stored is None or stored.size != sum(member.size for member in members):
        progress.say(f"Reading {file.name}.")
        members = _write(storage.join(root, pack), contents())
        tables.write(table, Member, members)
    location = IN_ROOT + pack.encode()
    by_name = {member.name: member for member in members}
    for member in members:
        held = by_name.get(member.link, member) if member.link else member
        if member.link and not held.id:
            member.problem = "a link to something that is not an image in the archive"
        yield (
            member,
            Entry(member.name, held.id, size=held.size, location=location, offset=held.offset),
        )


def _write(path: str, contents: Contents) -> list[Member]:
    members = []
    with storage.staging(path.rpartition("/")[0]) as scratch:
        with open(scratch / "pack", "wb") as file:
            for member, data in contents:
                members.append(member)
                if data is not None:
                    member.id, member.offset, member.size = content_id(data), file.tell(), len(data)
                    file.write(data)
        storage.publish(scratch / "pack", path)
    return members
