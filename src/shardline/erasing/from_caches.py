"""Erases images from the feature stores, the caches, and the files of unfinished work."""

import contextlib
import re
from functools import partial

import pyarrow as pa

from shardline import storage
from shardline.base.errors import DamagedError
from shardline.erasing.marked import Marked
from shardline.evaluation import neighbours
from shardline.heads import warm_start
from shardline.records import layout, store
from shardline.records.erasures import REMOVED_FILE
from shardline.records.reviews import CLAIMS
from shardline.registry import features
from shardline.table import columnar

_QUARANTINED = re.compile(rf"[0-9]{{8}}-[0-9]{{6}}-[0-9a-f]{{4}}/({'|'.join(layout.AREAS)})/.+")
_UNSEARCHABLE = re.compile(r"\.parquet|\.pack|/spread\.npz|/head\.tflite|/review/recent/")


def erase(root: str, marked: Marked, is_requested: bool) -> None:
    """Deletes the marked images' features, and each cache that may hold something of them."""
    features.drop(root, marked.has_ids)
    neighbours.delete_index_if_it_has(root, marked.digests)
    for name in storage.children(storage.join(root, "cache")):
        if re.fullmatch(rf"ids-{layout.KEY}\.parquet", name):
            _erase_from_id_cache(root, f"cache/{name}", marked)
        elif re.fullmatch(rf"scan-{layout.KEY}\.json", name):
            _delete_if_named_in(root, f"cache/{name}", marked)
    for name in storage.children(storage.join(root, CLAIMS)):
        _delete_if_named_in(root, f"{CLAIMS}/{name}", marked)
    _erase_from_quarantine(root, marked)
    if is_requested:  # Otherwise these are older than the retention time, and so are pruned.
        for file in (warm_start.FILE, layout.GIVEN_TABLE):
            storage.delete(storage.join(root, file))
        _erase_from_removals(root, marked)
        _delete_unfinished_work(root)


def _erase_from_id_cache(root: str, file: str, marked: Marked) -> None:
    try:
        table = store.read_table(root, file, ["stamp", "id"])
    except DamagedError:  # It cannot be searched, and no scan uses it.
        storage.delete(storage.join(root, file))
        return
    if (is_marked := marked.has_ids(columnar.digests(table["id"].combine_chunks()))).any():
        store.write_table(root, file, table.filter(pa.array(~is_marked)))


def _erase_from_removals(root: str, marked: Marked) -> None:
    with contextlib.suppress(DamagedError):  # The next scan replaces it.
        table = store.read_table(root, REMOVED_FILE, ["id", "path"])
        rows = zip(table["id"].to_pylist(), table["path"].to_pylist(), strict=True)
        is_kept = [id not in marked.ids and path not in marked.paths for id, path in rows]
        if not all(is_kept):
            store.write_table(root, REMOVED_FILE, table.filter(is_kept))


def _delete_if_named_in(root: str, file: str, marked: Marked) -> None:
    with contextlib.suppress(DamagedError):
        if marked.is_in(str(store.read_json(root, file))):
            storage.delete(storage.join(root, file))


def _erase_from_quarantine(root: str, marked: Marked) -> None:
    """Deletes the damaged files that name a marked image, and those that cannot be searched."""
    ids = [id.encode() for id in marked.ids]
    for file in list(storage.walk_without_links(storage.join(root, "damaged"))):
        if not _QUARANTINED.fullmatch(file.name):
            continue
        if not (_UNSEARCHABLE.search(file.name) or marked.is_in(file.name)):
            data = storage.read(storage.join(root, "damaged", file.name))
            if not (marked.is_in(data.decode(errors="replace")) or any(id in data for id in ids)):
                continue
        layout.delete(root, [f"damaged/{file.name}"])


def _delete_unfinished_work(root: str) -> None:
    """Deletes checkpoints, the files of jobs, and what killed writes have left."""
    listed = storage.overlapped(root, partial(layout.own_files, root), layout.PRUNABLE)
    for area, own in zip(layout.PRUNABLE, listed, strict=True):
        names = [file.name for file in own]
        if area not in ("checkpoints", "work"):
            names = [name for name in names if "/.staging-" in name]
        for files in ([name for name in names if name.endswith(".json")], names):
            layout.delete(root, files)
    for area in ("runs", "log", "cache", "registry", "review"):
        found = storage.walk_without_links(storage.join(root, area))
        layout.delete(root, [f"{area}/{f.name}" for f in found if layout.is_staged(f.name)])
