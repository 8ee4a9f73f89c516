"""What reading a source yields."""

import os
from dataclasses import dataclass, field

from shardline import storage
from shardline.data import filenames
from shardline.data.entry import Entry


@dataclass
class Found:
    base: str
    """The folder that the entries' paths are relative to."""
    entries: list[Entry] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    """Of each entry's file: while it stays the same, so does the id."""
    notes: list[str] = field(default_factory=list)

    def add(self, file: storage.FileInfo) -> Entry:
        entry = Entry(filenames.printable(file.name), id=file.md5, size=file.size)
        if entry.path != file.name:
            entry.location = os.fsencode(storage.join(self.base, file.name))
        self.append(entry, file.version)
        return entry

    def append(self, entry: Entry, version: str = "") -> None:
        self.entries.append(entry)
        self.versions.append(version)
