"""Roboflow's export: a one-hot `_classes.csv` beside the images of each split."""

import posixpath

import numpy as np
import pyarrow.compute as pc

from shardline import storage
from shardline.settings import Data
from shardline.sources import filenames, table, text
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.sources.found import Found

_NAME = "_classes.csv"


def is_table(path: str) -> bool:
    """Whether this is one of the export's label files."""
    return posixpath.basename(path) == _NAME and not filenames.is_hidden(path)


def labelled(found: Found, root: str) -> Found | None:
    """Labels the files from their tables. None if there is no table."""
    named = np.asarray(pc.ends_with(found.examples.columns["path"], _NAME))
    tables = [file for file in found.examples.take(named) if is_table(file.path)]
    if not tables:
        return None
    rows, notes = list(found.examples), list(found.notes)
    unlabelled = {row.path: at for at, row in enumerate(rows) if row.outcome != "ignored"}
    for file in tables:
        data = storage.read(file.file(found.base, root), max(0, file.offset), file.size or None)
        content, guesses = text.decode(data, file.path)
        notes += guesses
        folder = posixpath.dirname(file.path)
        split = filenames.split_named(posixpath.basename(folder))
        for row in table.read(content, file.path, Data()).rows:
            path = posixpath.join(folder, row.path)
            if (at := unlabelled.pop(path, None)) is None:
                at, absent = len(rows), Example(path, row=row.number)
                rows.append(absent.settled("rejected", "no such file, or listed twice"))
            rows[at] = row._replace(split=split).applied_to(rows[at])
    for at in unlabelled.values():
        rows[at] = rows[at].settled("ignored", f"not in a {_NAME}")
    return Found(found.base, Examples.collect(rows), notes)
