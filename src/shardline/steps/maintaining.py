"""verify and prune: find and repair damage in a root, and delete what it no longer needs.

A repair runs the finders in the order of `_ALL_FINDERS`, so that a file is restored or set aside
before the records that refer to it are checked.
"""

import contextlib
import posixpath
import time
from collections.abc import Callable, Iterator
from functools import partial

from shardline import storage
from shardline.base import progress
from shardline.base.errors import DamagedError, ShardlineError, repair_advice
from shardline.datasets import dataset as datasets
from shardline.records import layout, roots, store
from shardline.records.answers import Damage, Pruning, Repair, Verification
from shardline.records.base import Failure, Stored, Time, now, seconds_of
from shardline.records.erasures import UNFINISHED_FILE
from shardline.registry import (
    damaged_data,
    damaged_history,
    damaged_reviews,
    models,
    pins,
    retention,
)
from shardline.registry.damaged_data import shard_users
from shardline.registry.journal import Run
from shardline.registry.quarantine import Finding, Quarantine
from shardline.settings import Retention

Finder = Callable[[str], Iterator[Finding]]

_FINDERS_FOR_PRUNING: tuple[Finder, ...] = (
    partial(damaged_history.find_in_logs, only_recent=True),
    damaged_data.find_in_models,
    damaged_data.find_in_datasets,
    damaged_data.find_truncated_shards,
    damaged_history.find_in_references,
)
"""Damage that any of these finds blocks pruning, since it hides what the root still needs."""

_ALL_FINDERS: tuple[Finder, ...] = (
    damaged_history.find_in_runs,
    damaged_history.find_in_logs,
    damaged_data.find_in_models,
    damaged_data.find_in_datasets,
    damaged_data.find_in_caches,
    damaged_reviews.find_in_reviewed_images,
    damaged_data.find_in_shards,
    damaged_history.find_in_references,
)

_COMMIT_FILES = {"models": models.CARD, "datasets": datasets.MANIFEST}

_LAST_SWEEP_FILE, _SWEEPS = "cache/pruned.json", 24
"""The root is searched for unused features at most this many times within the retention time."""


class _Sweep(Stored):
    time: Time


def verify(root: str) -> Verification:
    """Checks a root for damaged files, without changing anything."""
    roots.require(root)
    found: dict[str, Damage] = {}
    for findings in storage.overlapped(root, lambda find: list(find(root)), _ALL_FINDERS):
        for finding in findings:
            found.setdefault(finding.damage.path, finding.damage)
    shards = shard_users(root)
    records = sum(shard.records for shard in shards)
    return Verification(
        ok=not found, shards=len(shards), records=records, damaged=[*found.values()]
    )


def repair(root: str) -> Verification:
    """Sets damaged files aside and restores what can be derived. It deletes nothing."""
    roots.require(root)
    quarantine, repaired = Quarantine(root), []
    for find in _ALL_FINDERS:
        for finding in find(root):
            path, problem = finding.damage.path, finding.damage.problem
            repaired.append(Repair(path=path, problem=problem, action=finding.repair(quarantine)))
    folder = storage.join(root, quarantine.folder) if quarantine.is_used else None
    return verify(root).replace(repaired=repaired, set_aside=folder)


def prune(root: str, settings: Retention, dry_run: bool = False) -> Pruning:
    """Deletes what the retention settings no longer keep, and erases the images that are due.

    It deletes only files that `layout` knows to be Shardline's, and raises if the root is damaged.
    """
    roots.require(root)
    from shardline.erasing import eraser, expiry  # They import the codecs.

    require_undamaged(root, "pruned")
    cutoff = time.time() - settings.days * 86_400
    if not dry_run:
        eraser.resume(root)
        eraser.repeat_for_overlapping_runs(root)
    result = _delete_unneeded(root, settings, cutoff, dry_run)
    erased, pinned = expiry.erase_due(root, cutoff, dry_run)
    if not dry_run and _is_due(root, settings):
        expiry.drop_unused_features(root, cutoff)
        store.write(root, _LAST_SWEEP_FILE, _Sweep(time=now()))
    return result.replace(erased=erased, pinned=pinned)


def _delete_unneeded(root: str, settings: Retention, cutoff: float, dry_run: bool) -> Pruning:
    # List the files before working out what is needed, so that any created in between are safe.
    runs = storage.children(storage.join(root, "runs"))
    listed = storage.overlapped(root, partial(layout.units, root), layout.PRUNABLE)
    units = dict(zip(layout.PRUNABLE, listed, strict=True))
    with storage.snapshot(root):
        young = retention.young_units(root, units, cutoff)
        needed = retention.files_to_keep(root, settings, young)
    removed: dict[str, list[str]] = {area: [] for area in layout.PRUNABLE}
    freed = 0
    for area in layout.PRUNABLE:
        if all(needed.includes(area, unit) for unit in units[area]):
            continue
        if (latest := storage.children(storage.join(root, "runs"))) != runs:
            runs, needed = latest, retention.files_to_keep(root, settings, young)
        for unit, files in units[area].items():
            names = [file.name for file in files]
            if needed.includes(area, unit) or _may_be_the_users(area, unit, names):
                continue
            if not dry_run:
                _delete(root, area, unit, names)
            removed[area].append(posixpath.basename(unit))
            freed += sum(file.size for file in files)
    return Pruning(dry_run=dry_run, bytes=freed, removed=removed, running=needed.running)


def _is_due(root: str, settings: Retention) -> bool:
    """Returns whether enough of the retention time has passed to look through the root again."""
    with contextlib.suppress(DamagedError):
        last = seconds_of(store.read(root, _LAST_SWEEP_FILE, _Sweep).time)
        return not 0 <= time.time() - last < settings.days * 86_400 / _SWEEPS
    return True


def require_undamaged(root: str, done: str) -> None:
    """Raises if damage hides what the root needs. `done` says what therefore was not done."""
    firsts = storage.overlapped(root, lambda find: next(find(root), None), _FINDERS_FOR_PRUNING)
    with storage.snapshot(root):
        found = next(filter(None, firsts), None)
    if found:
        raise ShardlineError(
            f"Nothing was {done}, because {root} is damaged: {found.damage.path} "
            f"{found.damage.problem}.\n{repair_advice(root)}"
        )


def _may_be_the_users(area: str, unit: str, names: list[str]) -> bool:
    """Returns whether a model or dataset folder may belong to the user and not to Shardline.

    Anybody's file can be called model.keras. Only a Shardline record beside it proves ownership.
    """
    records = _COMMIT_FILES.get(area), layout.PRUNED, layout.REPLACED
    proofs = {f"{area}/{unit}/{name}" for name in records}
    return area in _COMMIT_FILES and not unit.startswith(".staging-") and proofs.isdisjoint(names)


def _delete(root: str, area: str, unit: str, names: list[str]) -> None:
    """Deletes the files of one unit, such as a model or a dataset.

    Its card or manifest goes first, so that a killed prune leaves nothing half-visible.
    """
    last = [f"{area}/{unit}/{layout.PRUNED}"] if area in _COMMIT_FILES else []
    if last and (commit := f"{area}/{unit}/{_COMMIT_FILES[area]}") in names:
        storage.move(storage.join(root, commit), storage.join(root, last[0]))
        storage.delete(storage.join(root, store.backup_of(commit)))
        storage.delete_if_empty(storage.join(root, store.backup_of(f"{area}/{unit}")))
    first = [name for name in names if name.endswith((".json", ".parquet")) and name not in last]
    for files in (first, {*names} - {*first, *last}, last):
        layout.delete(root, files)


def prune_if_due(run: Run) -> list[str]:
    """Calls `prune_if_automatic` unless that was done lately, for a run that changes nothing."""
    is_erasing = storage.exists(storage.join(run.root, UNFINISHED_FILE))
    is_due = is_erasing or _is_due(run.root, run.settings.retention)
    return prune_if_automatic(run) if is_due else []


def prune_if_automatic(run: Run) -> list[str]:
    """Prunes the root if `retention.auto` is set, and returns any failure as a warning.

    A failure is not raised, because the run's own work is done and the next run prunes again.
    """
    if run.settings.retention.auto:
        try:
            result = prune(run.root, run.settings.retention)
            if result.bytes:
                progress.say(f"Pruned {result.bytes:,} bytes.")
            if result.erased:
                progress.say(f"Erased {result.erased:,} images that were deleted or left out.")
            return [pins.lost_images(id) for id in result.pinned]
        except Exception as error:  # noqa: BLE001 - No failure here may undo a promotion.
            return [f"Could not prune. {Failure.from_error(error).message}"]
    return []
