"""Roboflow's export: a one-hot `_classes.csv` beside the images of each split."""

import posixpath

from shardline import storage
from shardline.config import Data
from shardline.data import filenames
from shardline.data.entry import Entry, locate
from shardline.data.sources import label_file, table, text
from shardline.data.sources.found import Found


def is_table(path: str) -> bool:
    return posixpath.basename(path) == "_classes.csv" and not filenames.is_hidden(path)


def label(found: Found, root: str) -> bool:
    """Labels the entries from their tables. False if there is none."""
    tables = [
        entry for entry in found.entries if entry.path.endswith(".csv") and is_table(entry.path)
    ]
    unlabelled = (
        {entry.path: entry for entry in found.entries if entry.outcome != "ignored"}
        if tables
        else {}
    )
    for file in tables:
        data = storage.read(locate(file, found.base, root), max(0, file.offset), file.size or None)
        content, notes = text.decode(data, file.path)
        found.notes += notes
        folder = posixpath.dirname(file.path)
        for row in table.read(content, file.path, Data())[0]:
            path = posixpath.join(folder, row.path)
            if (entry := unlabelled.pop(path, None)) is None:
                found.append(entry := Entry(path, row=row.number))
                entry.settle("rejected", "no such file, or listed twice")
            row.split = filenames.split_named(posixpath.basename(folder))
            label_file.apply(row, entry)
    for entry in unlabelled.values():
        entry.settle("ignored", "not in a _classes.csv")
    return bool(tables)
