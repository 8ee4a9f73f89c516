"""Erases images from datasets, shards, scans and unpacked archives.

A dataset never changes. It is replaced by one without the images, to which its id then leads.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets import plan, shards
from shardline.datasets.dataset import Dataset
from shardline.datasets.shards import ShardIndexRow
from shardline.erasing.marked import Marked
from shardline.records import layout, logs, store
from shardline.records.datasets import OUTCOMES, SPLITS, Counts, Shard
from shardline.records.logs import Gap
from shardline.sources import archives
from shardline.storage import tfrecord
from shardline.table import columnar
from shardline.table import images as distinct
from shardline.table.columnar import Coded
from shardline.table.examples import Examples


class _Rewritten(NamedTuple):
    shard: Shard | None
    """The shard without the images; None if it held no others."""
    lost_pixels: int


def holding(root: str, marked: Marked) -> list[str]:
    """Returns the ids of the datasets that have a marked image."""
    return [one.id for one in datasets.stored(root) if marked.among(one.index()).any()]


def erase(root: str, marked: Marked, is_requested: bool) -> None:
    """Replaces each dataset that has a marked image, and rewrites the files behind it."""
    held = _shards_holding(root, marked)
    rewritten: dict[str, _Rewritten] = {}
    for dataset in datasets.stored(root):
        if marked.among(index := dataset.index()).any():
            for shard in dataset.shards():
                if shard.path in held and shard.path not in rewritten:
                    rewritten[shard.path] = _rewrite_shard(dataset, shard, marked)
            dataset.replace_by(_without(dataset, index, marked, rewritten, is_requested))
    datasets.shorten_replacements(root)
    _delete_leftover_indexes(root, marked)
    in_use = {shard.path for dataset in datasets.stored(root) for shard in dataset.shards()}
    for path in held - in_use:
        _delete_shard(root, path)
    _delete_scans(root, marked)
    for file in layout.own_files(root, "unpacked", through_links=True):
        if file.name.endswith(".pack"):
            archives.erase_members(root, file.name, lambda id: id in marked.ids)


def _shards_holding(root: str, marked: Marked) -> set[str]:
    """Returns the paths of the shards that list a marked image, or that have no readable index."""

    def holds(path: str) -> bool:
        with contextlib.suppress(DamagedError):
            return bool(marked.has_ids(columnar.ids_of(shards.read_index(root, path)["id"])).any())
        return storage.exists(file := storage.join(root, path)) and any(
            record.id in marked.ids for record in _records_in(file)
        )

    units = layout.units(root, "shards", through_links=True)
    paths = [f"shards/{unit}{shards.SUFFIX}" for unit in units if "/.staging-" not in unit]
    found = zip(paths, machine.in_threads(holds, paths, 8), strict=True)
    return {path for path, is_holding in found if is_holding}


def _records_in(file: str) -> Iterator[tfrecord.ImageRecord]:
    with storage.local_copy(file) as path, open(path, "rb") as stream:
        yield from map(tfrecord.parse, tfrecord.payloads(stream))


def _rewrite_shard(dataset: Dataset, shard: Shard, marked: Marked) -> _Rewritten:
    root = dataset.root
    rows = list(store.read_rows(root, shards.index_of(shard.path), ShardIndexRow))
    lost_pixels = sum(row.pixels for row in rows if row.size and row.id in marked.ids)
    if not any(row.size for row in rows if row.id not in marked.ids):
        return _Rewritten(None, lost_pixels)
    with storage.local_copy(storage.join(root, shard.path)) as local, open(local, "rb") as file:
        payloads = tfrecord.payloads(file)
        contents = ((row, next(payloads) if row.size else None) for row in rows)
        kept = (pair for pair in contents if pair[0].id not in marked.ids)
        path = shards.write(root, dataset.preprocessing, kept)
    new = shards.describe(path, shards.stored_rows(shards.read_index(root, path)))
    return _Rewritten(new, lost_pixels)


def _without(
    dataset: Dataset,
    index: Examples,
    marked: Marked,
    rewritten: dict[str, _Rewritten],
    is_requested: bool,
) -> Dataset:
    """Stages a dataset like this one, but without the marked images."""
    manifest, is_marked = dataset.manifest, marked.among(index)
    lost = collections.Counter(manifest.lost_images or {})
    if not is_requested:
        is_lost = is_marked & index.where("outcome", "written") & index.where("before_review", "")
        lost.update(dataset.task.class_counts(index.coded("label").counts(is_lost)))

    kept, pixels, new_paths = [], dict(manifest.pixels), {}
    for shard in manifest.shards:
        new, lost_pixels = rewritten.get(shard.path, (shard, 0))
        pixels[shard.split] -= lost_pixels
        if new:
            kept.append(new)
            new_paths[shard.path] = new.path

    index = index.take(~is_marked)
    codes, paths = index.coded("shard")
    index = index.with_column("shard", Coded(codes, [new_paths.get(path, "") for path in paths]))
    codes, reasons = index.coded("reason")
    index = index.with_column("reason", Coded(codes, list(map(marked.redacted, reasons))))
    written = np.flatnonzero(index.where("outcome", "written"))
    written = written[columnar.sorting_order(index.digests("id")[written])]
    outcomes = index.coded("outcome").counts()
    changed = manifest.replace(
        content=distinct.key(index, written),
        counts=Counts(found=len(index), **{str(n): outcomes.get(n, 0) for n in OUTCOMES}),
        class_counts=plan.class_counts(index, written, dataset.task, dataset.classes),
        pixels=pixels,
        shards=sorted(kept, key=lambda shard: (SPLITS.index(shard.split), shard.path)),
        lost_images=dict(lost) or None,
    )
    return datasets.stage(dataset.root, changed, index.encode())


def _delete_leftover_indexes(root: str, marked: Marked) -> None:
    """Deletes the indexes with a marked image that a refused, killed or replaced dataset left."""
    committed = {dataset.id for dataset in datasets.stored(root)}
    for id in set(layout.stored_ids(root, "dataset")) - committed:
        file = f"datasets/{id}/{datasets.INDEX}"
        with contextlib.suppress(DamagedError):
            if marked.among(Examples.read(root, file)).any():
                layout.delete(root, [file])


def _delete_shard(root: str, path: str) -> None:
    """Deletes a shard that no dataset uses. Its index goes first, since that commits it."""
    for file in (shards.index_of(path), path):
        layout.delete(root, [file])


def _delete_scans(root: str, marked: Marked) -> None:
    """Deletes the scans that list a marked image. The next run then scans and judges afresh."""
    for id in layout.units(root, "scans", through_links=True):
        try:
            if not marked.among(Examples.read(root, f"scans/{id}/listing.parquet")).any():
                continue
        except DamagedError:  # It cannot be searched, or was being deleted.
            pass
        if (last := logs.baselines(root).last()) and last.listing == id:
            logs.baselines(root).append(Gap(gap="voids_earlier"))
        listings.delete(root, id)
