"""Keeps track of the images that have left the source, and erases them after the retention time.

Only a scan that has passed its checks records a removal, so an unmounted or half-synced source
records none. An image that comes back in time is taken off the list.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError, InputError
from shardline.datasets import dataset as datasets
from shardline.datasets import decisions
from shardline.datasets import listing as listings
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.datasets.listing import Listing
from shardline.erasing import eraser, from_datasets
from shardline.erasing.marked import Marked
from shardline.records import store
from shardline.records.base import now, seconds_of
from shardline.records.erasures import REMOVED_FILE, UnfinishedErasure
from shardline.records.reviews import CAPTURED, EXPORTED, KEPT
from shardline.registry import features, pins
from shardline.serving import capture
from shardline.settings import Data
from shardline.sources import reading
from shardline.table import columnar
from shardline.table.columnar import Digests
from shardline.table.examples import IN_ROOT


class _Removal(NamedTuple):
    id: str
    path: str
    file: bytes
    """The full path that the image had."""
    source: str
    holder: bytes
    """The file or archive that held it. If that exists, another source has only taken over."""
    since: str
    successor: str = ""
    """The id of the image that now has the same path, or `_UNREAD` if it has no id."""


_UNREAD = "unread"


def record(root: str, scanned: Sequence[Listing]) -> None:
    """Brings the list of removed images up to date with a scan's listings."""
    known, earlier = _read(root), datasets.stored(root)
    if known is not None:  # The older datasets have been compared already.
        newest = datasets.previous(root)
        ids_of_newest = (newest.id, newest.manifest.unlabelled) if newest else ()
        earlier = [dataset for dataset in earlier if dataset.id in ids_of_newest]
    listed_ids = np.concatenate([listing.examples.digests("id") for listing in scanned])
    ids = listed_ids[columnar.sorting_order(listed_ids)]
    columns = [listing.examples.columns["path"].cast(pa.large_string()) for listing in scanned]
    paths = pa.chunked_array(columns)
    found = {row[:2]: row for one in earlier for row in _missing(one, ids, paths)}
    removals = list((found | {row[:2]: row for row in known or ()}).values())

    places = pc.index_in(pa.array([row.path for row in removals], pa.large_string()), paths)
    is_listed = columnar.positions(ids, columnar.parse_ids([row.id for row in removals])) >= 0
    rows = []
    for row, place, is_back in zip(removals, places.to_pylist(), is_listed, strict=True):
        if is_back if row.id else place is not None:
            continue
        successor = "" if place is None else listed_ids[place : place + 1].tobytes().hex()
        successor = _UNREAD if successor == "0" * 32 else successor
        since = now() if _UNREAD in (row.successor, successor) else row.since
        rows.append(row._replace(successor=successor, since=since))
    if rows != known:
        _write(root, rows)


def _missing(dataset: Dataset, ids: Digests, paths: pa.ChunkedArray) -> Iterator[_Removal]:
    """Yields the files that the source gave to a dataset, and that are no longer listed."""
    with contextlib.suppress(DamagedError):  # A damaged dataset must not block a new scan.
        index, manifest = dataset.index(), dataset.manifest
        is_missing = columnar.positions(ids, index.digests("id")) < 0
        if (has_no_id := index.digests("id") == b"").any():
            theirs = index.only().take(has_no_id).columns["path"].cast(pa.large_string())
            is_missing[has_no_id] = ~np.asarray(pc.is_in(theirs, paths), bool)
        for image in index.take(is_missing & ~decisions.is_added(index)):
            file = image.file(manifest.base, dataset.root)
            holder = manifest.source if image.location.startswith(IN_ROOT) else file
            yield _Removal(
                image.id, image.path, os.fsencode(file), manifest.source, os.fsencode(holder), now()
            )


def _read(root: str) -> list[_Removal] | None:
    with contextlib.suppress(DamagedError):
        return list(store.read_rows(root, REMOVED_FILE, _Removal))
    return None


def _write(root: str, rows: list[_Removal]) -> None:
    store.write_table(root, REMOVED_FILE, store.table_of_rows(_Removal, rows))


def erase_due(root: str, cutoff: float, dry_run: bool) -> tuple[int, list[str]]:
    """Erases the images that were removed, left out or withdrawn before the time `cutoff`.

    Returns their number, and the pinned models whose datasets had any of them.
    """
    removals = _read(root) or []
    due = [row for row in removals if seconds_of(row.since) <= cutoff and row.successor != _UNREAD]
    unwanted = _unwanted_copies(root, cutoff)
    if not ((due or unwanted) and (newest := datasets.previous(root))):
        return 0, []
    index = newest.index()
    unwanted -= set(index.with_ids(unwanted).values("id"))
    # A file that has become unreadable may be a failed copy, so its earlier content stays.
    readable = index.with_ids(row.successor for row in due if row.successor)
    usable = set(readable.take(~readable.where("outcome", "rejected")).values("id"))
    due = [row for row in due if not row.successor or row.successor in usable]
    more = datasets.find(root, other) if (other := newest.manifest.unlabelled) else None
    sources = [one.manifest.source for one in (newest, more) if one]
    is_gone = machine.in_threads(partial(_is_gone, sources), due, machine.REMOTE_THREADS)
    gone = [row for row, is_one in zip(due, is_gone, strict=True) if is_one]

    ids, pinned = {row.id for row in gone if row.id} | unwanted, []
    if gone or unwanted:
        marks = eraser.marks_for(root, ids, {row.path for row in gone if not row.successor})
        if pins.pinned(root):
            pinned = pins.with_datasets(root, from_datasets.holding(root, Marked(marks)))
        if not dry_run:
            eraser.erase(root, UnfinishedErasure(marks=marks))
    if not dry_run and (done := set(due)):
        _write(root, [row for row in removals if row not in done])
    return len(ids), pinned


def waiting(root: str) -> list[tuple[str, str, str]]:
    """Returns the id, path and former file of each image that is still to be erased."""
    return [(row.id, row.path, os.fsdecode(row.file)) for row in _read(root) or ()]


def _is_gone(sources: list[str], row: _Removal) -> bool:
    """Returns whether an image has left the root's `sources`, or else has been deleted."""
    if row.id and row.source in sources:
        return True
    return not (storage.exists(holder := os.fsdecode(row.holder)) or storage.is_folder(holder))


def _unwanted_copies(root: str, cutoff: float) -> set[str]:
    """Returns the ids of the root's own images that were left out or withdrawn before `cutoff`."""
    kept = {id: file.modified for id, file in capture.own_files(root, KEPT)}
    captured = {id for at in (CAPTURED, EXPORTED) for id, _ in capture.own_files(root, at)}
    if not (kept or captured):
        return set()
    log = Decisions(root)
    changed = dict(kept)
    for id in (captured | kept.keys()) & log.standing.keys():
        changed.pop(id, None)
        if log.standing[id].labels is None and log.standing[id].source is None:
            changed[id] = seconds_of(log.entry_of[id].time)
    for number, time in log.taken_back.items():
        for id in changed.keys() & {decision.image for decision in log.entries[number].decisions}:
            changed[id] = max(changed[id], seconds_of(time))
    # An image that the source has taken over is erased when it leaves the source.
    return {id for id, time in changed.items() if time <= cutoff and id not in log.voided}


def drop_unused_features(root: str, cutoff: float) -> None:
    """Deletes the features, older than `cutoff`, of images that the root has no other use for.

    Those are evicted captures, and images that were only searched or shown for review.
    """
    log = Decisions(root)
    own = [id for at in (CAPTURED, EXPORTED, KEPT) for id, _ in capture.own_files(root, at)]
    used = [columnar.parse_ids(own), *(d.index().digests("id") for d in datasets.stored(root))]
    for folder in log.project.folders if log.project else ():
        try:
            found = reading.without_labels(folder, root, Data())
        except InputError:  # It may be unmounted.
            return
        used.append(listings.assign_ids(found.examples, found.base, root).digests("id"))
    ids = np.concatenate(used)
    ids = ids[columnar.sorting_order(ids)]
    features.drop(root, lambda stored: columnar.positions(ids, stored) < 0, cutoff)
