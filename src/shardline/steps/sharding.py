"""shard: write the scanned images as TFRecords, and commit them as a dataset."""

import dataclasses

from shardline import storage
from shardline.base import machine, progress, spreadsheet
from shardline.base.errors import InputError
from shardline.datasets import build, findings, unlabelled
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets.dataset import Dataset
from shardline.datasets.listing import Listing
from shardline.recipes import recipe as recipes
from shardline.recipes import weights
from shardline.records.datasets import FULL_DEPTH, PixelFormat
from shardline.records.models import Choice, Hardware
from shardline.records.runs import ShardResult, SkippedFile
from shardline.registry import accepted, champion, journal
from shardline.registry.journal import Run
from shardline.steps import advice
from shardline.steps.scanning import scan

_SKIPPED_SHOWN = 20
"""How many skipped files of each kind the result names. findings.csv lists them all."""


@journal.recorded(journal.SHARD)
def shard(run: Run) -> ShardResult:
    """Builds and commits the run's dataset, and writes its reports. Scans first if need be."""
    scanned = run.result(journal.SCAN) or scan(run)
    if scanned.hardware:  # Only a pipeline run sets this. These imports take a third of a second.
        from shardline.steps import choosing_backbone, choosing_size
    if scanned.listing is None:
        raise InputError(f"Run {run.id} found nothing new, so there is nothing to shard.")
    listing, previous = listings.load(run.root, scanned.listing), datasets.previous(run.root)
    with advice.suggesting_command(run.request.command, listing.source, run.root, run.settings):
        dataset, index, work = build.build(listing, run.root, run.settings, previous)
        # Files may have become unreadable since the scan.
        change = accepted.change_to(run.root, index, listing.task, run.settings.data)
        is_accepted = change is not None and change.require_safe_or_accepted()
        if scanned.hardware and (size := choosing_size.best_size(run, dataset, scanned.hardware)):
            files = (dataset.manifest.pixel_format or PixelFormat()).replace(best_size=size)
            listing, decoded = dataclasses.replace(listing, pixel_format=files), work.decoded
            dataset, index, work = build.build(listing, run.root, run.settings, previous)
            work.decoded = max(decoded, work.decoded)
        more = None
        if run.settings.data.unlabelled:
            dataset, more = _with_unlabelled(run, listing, dataset, work)
    found = findings.collect(dataset, index, listing.notes + work.notes, previous)
    rows = [*found.rows(), *(findings.rows_of(findings.left_out(more.index())) if more else ())]
    for note in found.notes[len(listing.notes) :] if run.request.command == "run" else ():
        progress.say(f"{'Note':<10}{note}")
    storage.write(run.path("data.html"), findings.render_report(dataset, index, found))
    storage.write(run.path("findings.csv"), spreadsheet.encode(findings.COLUMNS, rows))
    dataset.commit(champion.current(run.root).number if is_accepted else None)
    # Choosing and fetching the backbone here spares the costly training machine.
    if scanned.hardware:
        choice = choosing_backbone.choose(run, dataset, scanned.hardware)
        fetch_weights(run, choice, scanned.hardware)
    return ShardResult(
        **dict(dataset.summary()),
        layout=listing.layout,
        decoded=work.decoded,
        unavailable=len(work.unavailable),
        changes={kind: len(images) for kind, images in found.changes.items()},
        near_duplicates=len(found.near_duplicates),
        decisions=listing.decisions,
        unlabelled=more.manifest.counts if more else None,
        skipped=[
            SkippedFile(path=file.path, outcome=outcome, reason=reason)
            for outcome, files in found.left_out.items()
            if outcome != "ignored"
            for file, reason in files.first(_SKIPPED_SHOWN)
        ],
        notes=found.notes,
        report=run.file("data.html"),
        findings=run.file("findings.csv"),
        dataflow=work.dataflow,
    )


def _with_unlabelled(
    run: Run, labelled: Listing, dataset: Dataset, work: build.Work
) -> tuple[Dataset, Dataset | None]:
    """Shards the images of `data.unlabelled` as a second dataset.

    Returns the labelled dataset, whose manifest now refers to the second, and the second dataset.
    If no unlabelled images are used, it returns the labelled dataset unchanged, and None.
    """
    if run.request.command == "run" and run.settings.model.size != "small":
        work.notes.append("data.unlabelled is not read: only model.size=small learns from it.")
        return dataset, None
    stored_alike = {
        "validation": 0,
        "test": 0,
        "bit_depth": dataset.preprocessing.bit_depth or FULL_DEPTH,
    }
    data = run.settings.data.model_copy(update=stored_alike)
    listing = unlabelled.scan(labelled, run.root, data)
    if not len(listing.images):
        work.notes.append(f"{listing.source} has no images that the source lacks.")
        return dataset, None
    listing = dataclasses.replace(listing, pixel_format=dataset.manifest.pixel_format)
    previous = datasets.previous(run.root)
    earlier = previous and datasets.find(run.root, previous.manifest.unlabelled or "none")
    more, _, done = build.build(
        listing, run.root, run.settings.model_copy(update={"data": data}), earlier
    )
    more.write_manifest()
    work.decoded += done.decoded
    work.dataflow += done.dataflow
    work.unavailable |= done.unavailable
    naming = dataset.manifest.replace(unlabelled=more.id)
    return datasets.stage(run.root, naming, dataset.read_index()), more


def fetch_weights(run: Run, choice: Choice | None, hardware: Hardware) -> None:
    """Downloads the pretrained weights for training, so that no accelerator waits for a hub."""
    name = choice.model if choice else recipes.named_model(run.settings.model)
    model = run.settings.model.named(name or "")
    for part in [*model.parts(), *([model.student()] if recipes.needs_student(model) else [])]:
        weights.fetch_without_keras(run.root, part)
    is_missing = (weights.origin(p) and not weights.cached_path(run.root, p) for p in model.parts())
    if hardware.kind != "cpu" and any(is_missing):
        machine.prepare_tensorflow()
        from shardline.nn import networks

        networks.fetch_weights(run.root, model)
