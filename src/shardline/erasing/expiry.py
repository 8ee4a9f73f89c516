"""Erases what has been unwanted for the retention time: removed images, and unused captures."""

import os
from functools import partial

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets.decision_log import Decisions
from shardline.erasing import eraser, from_datasets
from shardline.erasing.marked import Marked
from shardline.records.base import seconds_of
from shardline.records.erasures import UnfinishedErasure
from shardline.records.reviews import CAPTURED, EXPORTED, KEPT
from shardline.registry import captures, features, pins, removals
from shardline.registry.removals import UNREAD, Removal
from shardline.settings import Data
from shardline.sources import reading
from shardline.table import columnar


def erase_due(root: str, cutoff: float, dry_run: bool) -> tuple[int, list[str]]:
    """Erases the images that were removed, left out or withdrawn before the time `cutoff`.

    Returns their number, and the pinned models whose datasets had any of them.
    """
    listed = removals.read(root) or []
    due = [row for row in listed if seconds_of(row.since) <= cutoff and row.successor != UNREAD]
    log = Decisions(root)
    due = [row for row in due if not (row.id in log.standing and log.standing[row.id].file)]
    unwanted = _unwanted_copies(root, log, cutoff)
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
        removals.write(root, [row for row in listed if row not in done])
    return len(ids), pinned


def _is_gone(sources: list[str], row: Removal) -> bool:
    """Returns whether an image has left the root's `sources`, or else has been deleted."""
    if row.id and row.source in sources:
        return True
    return not (storage.exists(holder := os.fsdecode(row.holder)) or storage.is_folder(holder))


def _unwanted_copies(root: str, log: Decisions, cutoff: float) -> set[str]:
    """Returns the ids of the root's own images that were left out or withdrawn before `cutoff`."""
    kept = {id for id, _ in captures.own_files(root, KEPT)}
    captured = {id for at in (CAPTURED, EXPORTED) for id, _ in captures.own_files(root, at)}
    unwanted_since = {}
    for number, time in log.taken_back.items():
        for id in (decision.image for decision in log.entries[number].decisions):
            # An image that the source has taken over is erased when it leaves the source.
            if id in kept and id not in log.standing and id not in log.voided:
                unwanted_since[id] = time
    for id in (captured | kept) & log.standing.keys():
        if log.standing[id].labels is None and log.standing[id].source is None:
            unwanted_since[id] = log.entry_of[id].time
    return {id for id, time in unwanted_since.items() if seconds_of(time) <= cutoff}


def drop_unused_features(root: str, cutoff: float) -> None:
    """Deletes the features, older than `cutoff`, of images that the root has no other use for.

    Those are evicted captures, and images that were only searched or shown for review.
    """
    log = Decisions(root)
    own = [id for at in (CAPTURED, EXPORTED, KEPT) for id, _ in captures.own_files(root, at)]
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
