"""Erases images from every file of a root, in steps that can be repeated after a kill.

Each step replaces a file before it deletes what that file referred to, so the root is intact at any
moment.
"""

import posixpath
import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine
from shardline.datasets import dataset as datasets
from shardline.datasets.decision_log import Decisions
from shardline.erasing import from_datasets, from_history
from shardline.erasing.marked import Marked
from shardline.records import logs, store
from shardline.records.erasures import UNFINISHED_FILE, Marks, UnfinishedErasure
from shardline.records.logs import ErasureEntry, Gap
from shardline.registry import retention
from shardline.table import filenames
from shardline.table.forgotten import Forgotten

_DISTINCTIVE = re.compile(r"(?=.*[^\d.,%-]).{3,}|\d{6,}", re.DOTALL)
"""Matches a word that a report's own numbers cannot be mistaken for."""


def marks_for(
    root: str, ids: Collection[str], paths: Collection[str], values: Iterable[str] = ()
) -> Marks:
    """Returns the marks for some images, with every name that the root has for them.

    `paths` are those of files that may have no id. `values` are from the user's columns.
    """
    from shardline.erasing import from_reviews  # It imports the codecs.

    stored = datasets.stored(root)
    indexes = [dataset.index().only("id") for dataset in stored]
    found = {*paths, *(path for index in indexes for path in index.with_ids(ids).values("path"))}
    # The same file may have no id in another dataset, as when it had no label yet.
    given = Marked(Marks(ids=list(ids), source_paths=list(found), words=[]))
    staying = [index.take(~given.among(index)).columns["path"] for index in indexes]
    classes = {name for dataset in stored for name in dataset.classes}
    others = pa.chunked_array(staying, pa.large_string())

    def unless_in(words: set[str], column: pa.ChunkedArray) -> set[str]:
        listed = pa.array(words, pa.large_string())
        return set(listed.filter(~np.asarray(pc.is_in(listed, column), bool)).to_pylist())

    # Another image may have taken the path, or have the same file name in another folder.
    found = unless_in(found, others)
    names = {copy.name for copy in from_reviews.copies(root) if copy.id in given.ids}
    entries = Decisions(root).entries.values()
    names |= {d.path for entry in entries for d in entry.decisions if d.image in given.ids}
    names = found | set(filter(filenames.named_as_image, names))
    file_names = pc.replace_substring_regex(others, "(?s).*/", "")
    words = unless_in(names | set(map(posixpath.basename, names)), file_names) | set(values)
    words = set(filter(_DISTINCTIVE.fullmatch, unless_in(words, others))) - classes
    return Marks(ids=sorted(ids), source_paths=sorted(found), words=sorted(words))


def erase(root: str, erasure: UnfinishedErasure) -> None:
    """Records an erasure, so that `resume` can finish it, and carries it out."""
    store.write(root, UNFINISHED_FILE, erasure)
    resume(root)


def repeat_for_overlapping_runs(root: str) -> None:
    """Erases forgotten images again, if a run that was under way at the time has stored them."""
    last = logs.erasures(root).last()
    if not last or datetime.now(UTC) - datetime.fromisoformat(last.time) > retention.RUNNING_FOR:
        return
    forgotten, indexes = Forgotten.read(root), (one.index() for one in datasets.stored(root))
    if rows := [row for index in indexes for row in index.take(forgotten.among(index))]:
        marks = marks_for(root, {row.id for row in rows} - {""}, {row.path for row in rows})
        erase(root, UnfinishedErasure(marks=marks, requested=last.erased, hashes=last.hashes))


def resume(root: str) -> UnfinishedErasure | None:
    """Finishes the erasure that is under way, and returns it. Returns None if there is none."""
    if not (erasure := store.read_if_present(root, UNFINISHED_FILE, UnfinishedErasure)):
        return None
    from shardline.erasing import from_caches, from_models, from_reviews  # Slow imports.

    marked, requested = Marked(erasure.marks), erasure.requested
    if requested:
        entry = ErasureEntry(who=machine.user(), erased=requested, hashes=erasure.hashes)
        logs.erasures(root).append(entry)
        if requested.datasets and logs.baselines(root).last():
            logs.baselines(root).append(Gap(gap="voids_earlier"))
    for part in (from_reviews, from_datasets, from_models, from_caches):
        part.erase(root, marked, requested is not None)
    from_history.erase(root, marked)
    storage.delete(storage.join(root, UNFINISHED_FILE))
    return erasure
