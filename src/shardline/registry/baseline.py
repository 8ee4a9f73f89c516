"""What the last finished pipeline run rested on, so that a run with nothing new can be skipped."""

from shardline.datasets import dataset as datasets
from shardline.datasets import shards, weighting
from shardline.errors import DamagedError
from shardline.records import logs
from shardline.records.history import BaselineEntry, Basis
from shardline.records.models import Hardware
from shardline.registry import journal, models
from shardline.registry.journal import StoredRun
from shardline.settings import parsing


def set_to(run: StoredRun) -> None:
    """Makes a run the baseline, if it has scanned, sharded and trained. Its verdict is current."""
    scan, shard = run.result(journal.SCAN), run.result(journal.SHARD)
    outcome = run.result(journal.TRAIN) or run.result(journal.EVALUATE)
    if not (scan and scan.fingerprint and scan.listing and scan.hardware and shard):
        return
    # Images that vanished during the run may be back tomorrow, with the same fingerprint.
    if shard.unavailable or not (outcome and outcome.model and run.request.settings):
        return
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
    entry = BaselineEntry(
        run=run.id,
        dataset=shard.id,
        listing=scan.listing,
        fingerprint=scan.fingerprint,
        model=outcome.model,
        basis=basis,
    )
    logs.baselines(run.root).append(entry)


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
