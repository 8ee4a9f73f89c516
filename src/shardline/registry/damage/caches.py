"""Damage to what a run can make again: listings, checkpoints, packs, weights and features."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial

from shardline import storage
from shardline.datasets import listing as listings
from shardline.errors import DamagedError, MissingError
from shardline.records import store, tables
from shardline.records.history import DEPLOYMENT_FILE, Deployment
from shardline.records.models import CheckpointHeader, WeightsHeader
from shardline.records.runs import Glance
from shardline.registry import features, journal
from shardline.registry.damage.finding import FROM_SPARE, Finding, Quarantine, check, setting_aside
from shardline.roots import layout
from shardline.sources.containers import packs
from shardline.sources.example import content_id

_AGAIN = "the next run that needs it makes it again"


def find(root: str) -> Iterator[Finding]:
    """What is wholly absent here may have been pruned, and is no damage."""
    scanned = {scan.listing for run in journal.every(root) if (scan := run.result(journal.SCAN))}
    for id, files in layout.units(root, "scans", through_links=True).items():
        names = [file.name for file in files]
        if id in scanned or f"scans/{id}/scan.json" in names:
            yield from check(partial(listings.read_stored, root, id), setting_aside(_AGAIN, *names))
    for name in _names(root, "checkpoints", ".json"):
        arrays = name.removesuffix(".json") + ".npz"
        aside = setting_aside("training resumes from the one before, if any", name, arrays)
        yield from check(partial(_read_checkpoint, root, name, arrays), aside)
    for name in _names(root, "unpacked", ".parquet"):
        pack = name.removesuffix(".parquet")
        yield from check(partial(_read_pack, root, pack), setting_aside(_AGAIN, name, pack))
    for name in _names(root, "features", ".parquet"):
        yield from check(partial(features.read_part, root, name), setting_aside(_AGAIN, name))
    for name in _matching(root, "cache", rf"ids-{layout.KEY}\.parquet"):
        yield from check(partial(tables.read, root, name, ()), setting_aside(_AGAIN, name))
    for name in _matching(root, "cache", rf"scan-{layout.KEY}\.json"):
        yield from check(partial(store.read, root, name, Glance), setting_aside(_AGAIN, name))
    for name in _matching(root, "weights", rf"{layout.KEY}\.json"):
        yield from check(partial(_read_weights, root, name), partial(_drop_weights, name))
    for name in _matching(root, "registry", rf"{layout.KEY}\.json"):
        yield from check(partial(store.read_json, root, name), setting_aside(_AGAIN, name))
    if any(
        storage.exists(storage.join(root, f))
        for f in (DEPLOYMENT_FILE, store.spare_of(DEPLOYMENT_FILE))
    ):
        yield from check(partial(store.read, root, DEPLOYMENT_FILE, Deployment), _repair_deployment)


def _names(root: str, area: str, suffix: str) -> list[str]:
    files = layout.own_files(root, area, through_links=True)
    return [file.name for file in files if file.name.endswith(suffix)]


def _matching(root: str, area: str, pattern: str) -> list[str]:
    names = storage.children(storage.join(root, area))
    return [f"{area}/{name}" for name in names if re.fullmatch(pattern, name)]


def _read_checkpoint(root: str, header: str, arrays: str) -> None:
    try:
        store.require_checksums(root, {arrays: store.read(root, header, CheckpointHeader).crc32c})
    except (MissingError, FileNotFoundError):
        if storage.exists(storage.join(root, header)):  # Or training has just replaced it.
            raise


def _read_pack(root: str, pack: str) -> None:
    members = packs.read_members(root, pack)
    with storage.local_copy(storage.join(root, pack)) as path, open(path, "rb") as file:
        if any(content_id(file.read(member.size)) != member.id for member in members if member.id):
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
    if quarantine.restore_from_spare(DEPLOYMENT_FILE, Deployment):
        return FROM_SPARE
    quarantine.take(DEPLOYMENT_FILE, store.spare_of(DEPLOYMENT_FILE))
    return "Set aside; the next run with Vertex AI enabled writes it again."
