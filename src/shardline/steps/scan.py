"""scan: list and identify the source, and say whether there is anything new to train on."""

from dataclasses import asdict

from shardline import progress
from shardline.data import dataset as datasets
from shardline.data import listing as listings
from shardline.data.entry import Entry
from shardline.data.preprocessing import Preprocessing
from shardline.data.shrinkage import check_not_shrunk
from shardline.errors import InputError
from shardline.registry import baseline, champion, runs, weights
from shardline.registry.runs import Run
from shardline.storage import documents
from shardline.storage.documents import Document
from shardline.training import hardware, recipe


@runs.step
def scan(run: Run) -> Document:
    if not run.source:
        raise InputError("No source was given. Pass the folder of images as `source`.")
    listing = listings.scan(run.source, run.root, run.settings.data)
    images = listing.usable()
    if previous := datasets.newest(run.root):
        check_not_shrunk(images, previous, run.settings.data)
    result: Document = {"found": len(listing.entries), "changed": True}
    if run.command == "run":
        result |= _compare(run, images)
    if result["changed"]:
        result["listing"] = listing.commit(run.root)
    progress.say(f"Found {len(listing.entries):,} files. {result.get('reason', '')}".strip())
    return result


def _count_changes(now: list[Entry], before: list[Entry]) -> int:
    """Images added, removed, relabelled or moved to another split."""
    new, old = ({(e.id, e.label, e.split) for e in images} for images in (now, before))
    return len({id for id, _, _ in new ^ old})


def _compare(run: Run, images: list[Entry]) -> Document:
    """Also refuses, before any dataset is touched, a run that could not end with a tested model."""
    settings = run.settings
    count = sum(image.split == "train" for image in images)
    planned = recipe.resolve(settings, hardware.requested(settings.train), count)
    if not any(image.split == "test" for image in images):
        raise InputError(
            f"None of the {len(images):,} images is in the test split, so a model could not be "
            f"judged.\nAdd images, or raise data.test from {settings.data.test}."
        )
    fingerprint = {
        "images": listings.content_hash(images),
        "settings": documents.digest(
            planned.key, asdict(Preprocessing.of(settings.data)), settings.changed().get("gate")
        ),
    }
    champion.model(run.root, champion.entry(run.root)["model"])  # A damaged one fails the run now.
    last = baseline.last(run.root)
    if last is None:
        changed, reason = True, "No run has finished here yet."
    elif parts := [part for part in fingerprint if fingerprint[part] != last["fingerprint"][part]]:
        changed, reason = True, f"The {' and '.join(parts)} changed since run {last['run']}."
        least = settings.data.min_changed
        if parts == ["images"] and least > 1 and not run.force:
            count = _count_changes(images, listings.load(run.root, last["listing"]).usable())
            if count < least:
                changed = False
                reason = (
                    f"{count:,} images changed since run {last['run']}, fewer than "
                    f"data.min_changed={least}."
                )
    elif run.force:
        changed, reason = True, "Nothing changed, but training is forced."
    else:
        changed, reason = False, f"Nothing changed since run {last['run']}."
    if changed:
        weights.fetch_without_keras(run.root, settings.model)
    return {
        "changed": changed,
        "reason": reason,
        "fingerprint": fingerprint,
        "baseline": last and last["run"],
    }
