"""What the last finished pipeline run rested on, so that a run with nothing new can be skipped."""

import contextlib

from shardline.datasets import dataset as datasets
from shardline.datasets import shards, weighting
from shardline.errors import DamagedError
from shardline.records import logs
from shardline.records.history import BaselineEntry, Basis
from shardline.records.models import Hardware
from shardline.registry import journal, models
from shardline.registry.journal import StoredRun
from shardline.settings import parsing


def last(root: str) -> BaselineEntry | None:
    """It lacks a `basis` only if the first release wrote it, and its run is damaged."""
    entry = logs.baselines(root).last()
    if entry and entry.basis is None and (run := journal.find(root, entry.run)):
        with contextlib.suppress(DamagedError):
            return _entry(run) or entry
    return entry


def set_to(run: StoredRun) -> None:
    """For a run that has scanned, sharded and trained, and whose verdict is current."""
    if entry := _entry(run):
        logs.baselines(run.root).append(entry)


def _entry(run: StoredRun) -> BaselineEntry | None:
    scan, shard = run.result(journal.SCAN), run.result(journal.SHARD)
    outcome = run.result(journal.TRAIN) or run.result(journal.EVALUATE)
    # Images that vanished during the run may be back tomorrow, with the same fingerprint.
    if not (scan and scan.fingerprint and scan.listing and shard) or shard.unavailable:
        return None
    if not (outcome and outcome.model and run.request.settings):
        return None
    card = models.read(run.root, outcome.model).card
    basis = Basis(
        settings=dict(parsing.flatten(run.request.settings)),
        preprocessing=card.preprocessing,
        recipe=card.recipe,
        train_images=shard.splits["train"],
        is_uneven=weighting.is_uneven(datasets.read(run.root, shard.id)),
        trained_on=Hardware(kind=card.training.accelerator, replicas=card.training.replicas),
        expected_hardware=scan.hardware,
    )
    return BaselineEntry(
        run=run.id,
        dataset=shard.id,
        listing=scan.listing,
        fingerprint=scan.fingerprint,
        model=outcome.model,
        basis=basis,
    )


def what_is_gone(root: str, entry: BaselineEntry) -> str | None:
    """Names its dataset or model, if that is no longer whole. Shards are judged by size alone."""
    try:
        dataset = datasets.read(root, entry.dataset)
        dataset.read_index()
        if shards.damaged(root, dataset.shards(), by_size_only=True):
            return f"shards of dataset {entry.dataset}"
    except DamagedError:
        return f"dataset {entry.dataset}"
    return None if entry.model and models.is_whole(root, entry.model) else f"model {entry.model}"
