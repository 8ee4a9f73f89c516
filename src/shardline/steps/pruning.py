"""prune: free what neither the champion, its predecessors nor a recent or running job needs."""

import posixpath
import time

from shardline import progress, storage
from shardline.datasets import dataset as datasets
from shardline.errors import ShardlineError, repair_advice
from shardline.records import store
from shardline.records.answers import Pruning
from shardline.records.base import Failure
from shardline.registry import damage, models, retention
from shardline.registry.journal import Run
from shardline.roots import layout, marker
from shardline.settings import Retention

_COMMITS = {"models": models.CARD, "datasets": datasets.MANIFEST}


def prune(root: str, settings: Retention, dry_run: bool = False) -> Pruning:
    """Deletes only files that `layout` knows to be ours, and none while the root is damaged."""
    marker.require(root)
    # Listed before looking at what is needed, so that whatever appears in between is safe.
    runs = storage.children(storage.join(root, "runs"))
    units = {area: layout.units(root, area) for area in layout.PRUNABLE}
    _require_undamaged(root)
    needed, cutoff = retention.needed(root, settings), time.time() - settings.days * 86_400
    removed: dict[str, list[str]] = {area: [] for area in layout.PRUNABLE}
    freed = 0
    for area in layout.PRUNABLE:
        if (latest := storage.children(storage.join(root, "runs"))) != runs:
            runs, needed = latest, retention.needed(root, settings)
        for unit, files in units[area].items():
            names = [file.name for file in files]
            is_young = max(file.modified for file in files) >= cutoff
            if is_young or needed.includes(area, unit) or _may_be_the_users(area, unit, names):
                continue
            if not dry_run:
                _delete(root, area, unit, names)
            removed[area].append(posixpath.basename(unit))
            freed += sum(file.size for file in files)
    return Pruning(dry_run=dry_run, bytes=freed, removed=removed, running=needed.running)


def _require_undamaged(root: str) -> None:
    for find in damage.OF_WHAT_IS_NEEDED:
        for found in find(root):
            raise ShardlineError(
                f"Nothing was pruned, because {root} is damaged: {found.damage.path} "
                f"{found.damage.problem}.\n{repair_advice(root)}"
            )


def _may_be_the_users(area: str, unit: str, names: list[str]) -> bool:
    """Anybody's file can be called model.keras. Only a record of ours beside it proves it ours."""
    proofs = {f"{area}/{unit}/{name}" for name in (_COMMITS.get(area), layout.PRUNED)}
    return area in _COMMITS and not unit.startswith(".staging-") and proofs.isdisjoint(names)


def _delete(root: str, area: str, unit: str, names: list[str]) -> None:
    """What commits a unit goes first, so that a killed prune leaves nothing half-visible."""
    last = [f"{area}/{unit}/{layout.PRUNED}"] if area in _COMMITS else []
    if last and (commit := f"{area}/{unit}/{_COMMITS[area]}") in names:
        storage.move(storage.join(root, commit), storage.join(root, last[0]))
        storage.delete(storage.join(root, store.spare_of(commit)))
        storage.delete_if_empty(storage.join(root, store.spare_of(f"{area}/{unit}")))
    first = [name for name in names if name.endswith((".json", ".parquet")) and name not in last]
    for files in (first, {*names} - {*first, *last}, last):
        layout.delete(root, files)


def prune_if_automatic(run: Run) -> list[str]:
    """Returns warnings. The run's own work is done, and the next one prunes again."""
    if run.settings.retention.auto:
        try:
            if freed := prune(run.root, run.settings.retention).bytes:
                progress.say(f"Pruned {freed:,} bytes.")
        except Exception as error:  # noqa: BLE001 - No failure here may undo a promotion.
            return [f"Could not prune. {Failure.from_error(error).message}"]
    return []
