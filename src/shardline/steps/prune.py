"""prune: free what neither the champion, its predecessors nor a recent or running job needs."""

import collections
import posixpath
import time

from shardline import machine, progress, storage
from shardline.config import Retention
from shardline.errors import InputError
from shardline.registry import retention
from shardline.registry.runs import Run
from shardline.storage.documents import Document

# In the order of deletion: what names a thing goes before the thing.
_AREAS = (
    "models",
    "datasets",
    "scans",
    "tensorboard",
    "checkpoints",
    "work",
    "features",
    "unpacked",
    "shards",
)
_COMMITS = ("model.json", "manifest.json", "scan.json", ".parquet")


def prune(root: str, settings: Retention, dry_run: bool = False) -> Document:
    if not storage.is_folder(storage.join(root, "runs")):
        raise InputError(f"{root} is not a Shardline root.")
    # Listed before looking at what is needed, so that whatever appears in between is safe.
    units = {area: _units(root, area) for area in _AREAS}
    needed = retention.needed(root, settings)
    cutoff = time.time() - settings.days * 86_400
    doomed = {
        unit: files
        for area in _AREAS
        for unit, files in units[area].items()
        if not needed.includes(area, unit) and max(file.modified for file in files) < cutoff
    }
    for unit, files in () if dry_run else doomed.items():
        area = unit.partition("/")[0]
        for committing in (True, False):
            paths = [
                storage.join(root, area, f.name)
                for f in files
                if f.name.endswith(_COMMITS) == committing
            ]
            list(machine.in_threads(storage.delete, paths, 8))
        storage.delete_folder(storage.join(root, unit))
    return {
        "dry_run": dry_run,
        "bytes": sum(file.size for files in doomed.values() for file in files),
        "removed": {
            area: [posixpath.basename(unit) for unit in doomed if unit.startswith(f"{area}/")]
            for area in _AREAS
        },
        "running": needed.running,
    }


def _units(root: str, area: str) -> dict[str, list[storage.FileInfo]]:
    """An area's files, grouped by the thing that they make up, such as `models/ID`."""
    depth = 2 if area in ("features", "shards") else 1
    units = collections.defaultdict(list)
    for file in storage.walk(storage.join(root, area)):
        *folders, name = file.name.split("/")[:depth]
        units["/".join((area, *folders, retention.stem(name)))].append(file)
    return units


def if_automatic(run: Run) -> None:
    if run.settings.retention.auto:
        try:
            progress.say(f"Pruned {prune(run.root, run.settings.retention)['bytes']:,} bytes.")
        except OSError as error:  # The run's own work is done, and the next one prunes again.
            progress.say(f"Could not prune: {error}")
