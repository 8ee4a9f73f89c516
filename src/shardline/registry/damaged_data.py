"""Finds and repairs damage to models, datasets, shards and caches that a run can rebuild."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import DamagedError, MissingError
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.records import layout, logs, store
from shardline.records.answers import Damage
from shardline.records.base import Stored
from shardline.records.datasets import Manifest, Shard
from shardline.records.logs import DEPLOYMENT_FILE, Deployment
from shardline.records.models import CheckpointHeader, ModelCard, WeightsHeader
from shardline.records.runs import QuickScan, RunCounter
from shardline.registry import features, journal, models
from shardline.registry.quarantine import FROM_BACKUP, Finding, Quarantine, check, setting_aside
from shardline.sources import archives
from shardline.storage import tfrecord
from shardline.table.examples import content_id

_REBUILT = "the next run that needs it makes it again"


def find_in_models(root: str) -> Iterator[Finding]:
    """Yields the damage to each model's card, and to the files that the card lists."""

    def logged() -> Iterator[str | None]:
        with contextlib.suppress(DamagedError):  # A damaged log is reported separately.
            yield from (entry.model for entry in logs.champions(root).newest_first())
        with contextlib.suppress(DamagedError):
            yield from (entry.model for entry in logs.models(root).newest_first())

    def read(id: str) -> None:
        models.read(root, id).require_whole()

    yield from _find_in_units(root, "model", models.CARD, ModelCard, logged, read)


def find_in_datasets(root: str) -> Iterator[Finding]:
    """Yields the damage to each dataset's manifest and index."""

    def logged() -> Iterator[str | None]:
        with contextlib.suppress(DamagedError):
            yield from (entry.dataset for entry in logs.datasets(root).newest_first())

    def read(id: str) -> None:
        is_replaced = len(datasets.replacements(root, id)) > 1  # That one is checked by itself.
        if not is_replaced:
            datasets.read(root, id).read_index()

    yield from _find_in_units(root, "dataset", datasets.MANIFEST, Manifest, logged, read)


def _find_in_units(
    root: str,
    kind: Literal["dataset", "model"],
    name: str,
    record: type[Stored],
    logged: Callable[[], Iterator[str | None]],
    read: Callable[[str], None],
) -> Iterator[Finding]:
    """Yields the damage that `read` finds in each committed model or dataset.

    `name` is the file that commits one. A folder that never had that file is work in progress.
    """

    def repair(id: str, quarantine: Quarantine) -> str:
        if quarantine.restore_from_backup(f"{kind}s/{id}/{name}", record):
            with contextlib.suppress(DamagedError):
                read(id)
                return FROM_BACKUP
        quarantine.take_unit(f"{kind}s/{id}")
        return f"Set aside with the rest of {kind} {id}; a run that needs it makes it again."

    for id in layout.stored_ids(root, kind):
        folder = f"{kind}s/{id}"
        names = {
            f.name.rpartition("/")[2] for f in layout.own_files(root, folder, through_links=True)
        }
        backup = storage.join(root, store.backup_of(f"{folder}/{name}"))
        is_in_use = names and layout.PRUNED not in names
        if name in names or (is_in_use and (storage.exists(backup) or id in logged())):
            yield from check(partial(read, id), partial(repair, id), [id])


def shard_users(root: str) -> dict[Shard, list[Dataset]]:
    """Returns each shard that a readable manifest lists, with the datasets that use it."""
    users = collections.defaultdict(list)
    for dataset in datasets.stored(root):
        for shard in dataset.shards():
            users[shard].append(dataset)
    return users


def find_truncated_shards(root: str) -> Iterator[Finding]:
    """Yields the shards that are missing or have the wrong size: a quick `find_in_shards`."""
    users = shard_users(root)
    for shard, problem in shards.damaged(root, list(users), by_size_only=True).items():
        yield _shard_finding(shard, problem, users[shard])


def find_in_shards(root: str) -> Iterator[Finding]:
    """Yields the damage found by reading every record of every shard, and every shard index."""
    users = shard_users(root)
    with progress.Bar("Verify", sum(shard.records for shard in users)) as bar:
        problems = {}
        checked = machine.in_threads(partial(_shard_problem, root), users, machine.cores())
        for shard, problem in zip(users, checked, strict=True):
            bar.advance(shard.records)
            problems[shard] = problem
    for shard, problem in problems.items():
        if problem:
            yield _shard_finding(shard, problem, users[shard])
        else:
            repair = partial(_repair_shard_index, shard, users[shard])
            read = partial(_read_shard_index, root, shard.path, shard)
            yield from check(read, repair, [dataset.id for dataset in users[shard]])

    # Also check the shards that a killed job finished, since the next job will reuse them.
    listed = {shards.index_of(shard.path) for shard in users}
    for file in layout.own_files(root, "shards", through_links=True):
        if file.name.endswith(shards.INDEX_SUFFIX) and file.name not in listed:
            path = file.name.removesuffix(shards.INDEX_SUFFIX) + shards.SUFFIX
            set_aside = setting_aside("no dataset uses it", file.name, path)
            yield from check(partial(_read_shard_index, root, path, None), set_aside)


def _shard_problem(root: str, shard: Shard) -> str:
    if damage := shards.damage(root, shard):
        return damage
    try:
        count = sum(1 for _ in shards.read(root, shard))
    except tfrecord.DamagedRecord as error:
        return str(error)
    return "" if count == shard.records else f"has {count:,} records instead of {shard.records:,}"


def _read_shard_index(root: str, path: str, listed: Shard | None) -> None:
    held = shards.stored_rows(shards.read_index(root, path))
    described = shards.describe(path, held) if len(held) else None
    if listed and described != listed:
        raise DamagedError(root, shards.index_of(path), "does not match its shard")
    if not listed and described and (problem := shards.damage(root, described)):
        raise DamagedError(root, path, problem)


def _shard_finding(shard: Shard, problem: str, users: list[Dataset]) -> Finding:
    damage = Damage(path=shard.path, problem=problem, used_by=[dataset.id for dataset in users])
    return Finding(damage, partial(_repair_shard, shard, users))


def _repair_shard(shard: Shard, users: list[Dataset], quarantine: Quarantine) -> str:
    from shardline.datasets import worker  # It imports the codecs.

    quarantine.take(shard.path, shards.index_of(shard.path))
    for dataset in users:
        with contextlib.suppress(DamagedError):  # An earlier repair may have set it aside.
            if worker.restore_shard(dataset, shard):
                return "Written again from the source."
    for dataset in users:
        quarantine.take_unit(f"datasets/{dataset.id}")
    named = ", ".join(dataset.id for dataset in users)
    return f"Set aside with dataset {named}, since the source no longer has all of its images."


def _repair_shard_index(shard: Shard, users: list[Dataset], quarantine: Quarantine) -> str:
    from shardline.datasets import worker

    quarantine.take(shards.index_of(shard.path))
    for dataset in users:
        with contextlib.suppress(DamagedError):
            worker.restore_shard_index(dataset, shard)
            return "Written again from its shard."
    return "Set aside; no dataset uses it any more."


def find_in_caches(root: str) -> Iterator[Finding]:
    """Yields the damage to scans, checkpoints, features, weights and other rebuildable files.

    An item that is entirely absent may have been pruned, and does not count as damage.
    """
    scanned = {scan.listing for run in journal.all_runs(root) if (scan := run.result(journal.SCAN))}
    for id, files in layout.units(root, "scans", through_links=True).items():
        names = [file.name for file in files]
        is_being_deleted = f"scans/{id}/{layout.PRUNED}" in names
        if (id in scanned and not is_being_deleted) or f"scans/{id}/scan.json" in names:
            yield from check(
                partial(listings.read_stored, root, id), setting_aside(_REBUILT, *names)
            )
    for name in _files_with_suffix(root, "checkpoints", ".json"):
        arrays = name.removesuffix(".json") + ".npz"
        repair = setting_aside("training resumes from the one before, if any", name, arrays)
        yield from check(partial(_read_checkpoint, root, name, arrays), repair)
    for name in _files_with_suffix(root, "unpacked", ".parquet"):
        pack = name.removesuffix(".parquet")
        yield from check(partial(_read_pack, root, pack), setting_aside(_REBUILT, name, pack))
    for name in _files_with_suffix(root, "features", ".parquet"):
        yield from check(partial(features.read_vectors, root, name), setting_aside(_REBUILT, name))
    tables = rf"(ids-{layout.KEY}|copies|decisions|neighbours|removed|search)\.parquet"
    for name in _files_matching(root, "cache", tables):
        yield from check(partial(store.read_table, root, name, ()), setting_aside(_REBUILT, name))
    for name in _files_matching(root, "cache", rf"scan-{layout.KEY}\.json"):
        yield from check(partial(store.read, root, name, QuickScan), setting_aside(_REBUILT, name))
    if storage.exists(storage.join(root, name := journal.COUNTER_FILE)):
        yield from check(partial(store.read, root, name, RunCounter), setting_aside(_REBUILT, name))
    for name in _files_matching(root, "weights", rf"{layout.KEY}\.json"):
        yield from check(partial(_read_weights, root, name), partial(_drop_weights, name))
    for name in _files_matching(root, "registry", rf"{layout.KEY}\.json"):
        yield from check(partial(store.read_json, root, name), setting_aside(_REBUILT, name))
    if any(
        storage.exists(storage.join(root, f))
        for f in (DEPLOYMENT_FILE, store.backup_of(DEPLOYMENT_FILE))
    ):
        yield from check(partial(store.read, root, DEPLOYMENT_FILE, Deployment), _repair_deployment)


def _files_with_suffix(root: str, area: str, suffix: str) -> list[str]:
    files = layout.own_files(root, area, through_links=True)
    return [file.name for file in files if file.name.endswith(suffix)]


def _files_matching(root: str, area: str, pattern: str) -> list[str]:
    names = storage.children(storage.join(root, area))
    return [f"{area}/{name}" for name in names if re.fullmatch(pattern, name)]


def _read_checkpoint(root: str, header: str, arrays: str) -> None:
    try:
        store.require_checksums(root, {arrays: store.read(root, header, CheckpointHeader).crc32c})
    except (MissingError, FileNotFoundError):
        if storage.exists(storage.join(root, header)):  # Or training has just replaced it.
            raise


def _read_pack(root: str, pack: str) -> None:
    members = archives.read_members(root, pack)
    with storage.local_copy(storage.join(root, pack)) as path, open(path, "rb") as file:
        stored = ((member.id, file.read(member.size)) for member in members)
        if any(id and content_id(data) != id for id, data in stored):
            raise DamagedError(root, pack, "fails its checksum")


def _read_weights(root: str, header: str) -> None:
    checksums = store.read(root, header, WeightsHeader).crc32c
    folder = header.removesuffix(".json")
    store.require_checksums(root, {f"{folder}/{name}": crc for name, crc in checksums.items()})


def _drop_weights(header: str, quarantine: Quarantine) -> str:
    with contextlib.suppress(DamagedError):
        names = store.read(quarantine.root, header, WeightsHeader).crc32c
        quarantine.take(*(f"{header.removesuffix('.json')}/{name}" for name in names))
    quarantine.take(header)
    return "Set aside; the next run that needs these weights fetches them again."


def _repair_deployment(quarantine: Quarantine) -> str:
    if quarantine.restore_from_backup(DEPLOYMENT_FILE, Deployment):
        return FROM_BACKUP
    quarantine.take(DEPLOYMENT_FILE, store.backup_of(DEPLOYMENT_FILE))
    return "Set aside; the next run with Vertex AI enabled writes it again."
