"""Keeps the list of the images that have left the source, and are to be erased later.

Only a scan that has passed its checks records a removal, so an unmounted or half-synced source
records none. An image that comes back in time is taken off the list.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline.base.errors import DamagedError
from shardline.datasets import dataset as datasets
from shardline.datasets import decisions
from shardline.datasets.dataset import Dataset
from shardline.datasets.listing import Listing
from shardline.records import store
from shardline.records.base import now
from shardline.records.erasures import REMOVED_FILE
from shardline.table import columnar
from shardline.table.columnar import Digests
from shardline.table.examples import IN_ROOT


class Removal(NamedTuple):
    """A file that a dataset had, and that the last scan did not find."""

    id: str
    path: str
    file: bytes
    """The full path that the image had."""
    source: str
    holder: bytes
    """The file or archive that held it. If that exists, another source has only taken over."""
    since: str
    successor: str = ""
    """The id of the image that now has the same path, or `UNREAD` if it has no id."""


UNREAD = "unread"


def record(root: str, scanned: Sequence[Listing]) -> None:
    """Brings the list of removed images up to date with a scan's listings."""
    known, earlier = read(root), datasets.stored(root)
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
        successor = UNREAD if successor == "0" * 32 else successor
        since = now() if UNREAD in (row.successor, successor) else row.since
        rows.append(row._replace(successor=successor, since=since))
    if rows != known:
        write(root, rows)


def _missing(dataset: Dataset, ids: Digests, paths: pa.ChunkedArray) -> Iterator[Removal]:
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
            yield Removal(
                image.id, image.path, os.fsencode(file), manifest.source, os.fsencode(holder), now()
            )


def read(root: str) -> list[Removal] | None:
    """Returns the list, or None if the root has none yet."""
    with contextlib.suppress(DamagedError):
        return list(store.read_rows(root, REMOVED_FILE, Removal))
    return None


def write(root: str, rows: list[Removal]) -> None:
    """Replaces the list."""
    store.write_table(root, REMOVED_FILE, store.table_of_rows(Removal, rows))
