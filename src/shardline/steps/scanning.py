"""scan: list and identify the source, and say whether there is anything new to train on."""

import tempfile

from shardline import progress
from shardline.datasets import checks, overview, slices
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets.listing import Listing
from shardline.errors import InputError
from shardline.models import weights
from shardline.records.answers import Overview
from shardline.records.datasets import Manifest
from shardline.records.runs import ScanResult
from shardline.registry import accepted, champion, journal
from shardline.registry.journal import Run
from shardline.roots import marker
from shardline.settings import Settings
from shardline.steps import advice, deploying, glancing, novelty
from shardline.training import choosing, hardware, recipe


@journal.recorded(journal.SCAN)
def scan(run: Run) -> ScanResult:
    """With nothing new, this ends the run; it then also brings Vertex AI up to date."""
    root, settings, source = run.root, run.settings, run.request.source
    if not source:
        raise InputError("No source was given. Pass the folder of images as `source`.")
    is_whole_run = run.request.command == "run"
    with advice.as_command(run.request.command, source, root, settings):
        previous = datasets.previous(root)
        if is_whole_run:
            champion.model(root, champion.current(root).model)  # A damaged one fails the run now.
        result = glancing.if_unchanged(run, source, previous) if is_whole_run else None
        if result is None:
            result = _scan_whole(run, source, previous.manifest if previous else None)
    progress.say(f"Found {result.found:,} files. {result.reason}".strip())
    if not result.changed:
        return result.replace(registered=deploying.catch_up(root, settings))
    if is_whole_run and (name := choosing.named_by(settings.model)):
        weights.fetch_without_keras(root, settings.model.named(name))
    return result


def _scan_whole(run: Run, source: str, previous: Manifest | None) -> ScanResult:
    is_whole_run = run.request.command == "run"
    listing = listings.scan(source, run.root, run.settings.data, previous)
    lines = [f"{title:<10}{text}" for title, text in overview.lines(overview.of(listing))]
    for line in lines:
        progress.say(line)
    _check(listing, run.root, run.settings, is_whole_run)
    result = ScanResult(found=len(listing.examples), changed=True)
    if is_whole_run:
        result = novelty.of_listing(run, listing)
        notes = [f"{'Note':<10}{note}" for note in listing.notes]
        for note in notes:
            progress.say(note)
        glancing.remember(run, listing, result, [*lines, *notes])
    return result.replace(listing=listing.commit(run.root)) if result.changed else result


def preview(source: str, root: str, settings: Settings) -> Overview:
    """What a run's scan would find or refuse. It writes only to a temporary folder."""
    from shardline.datasets import pixel_format  # It imports the decoders.

    marker.check_usable(root, source)
    with (
        tempfile.TemporaryDirectory(prefix="shardline-") as scratch,
        advice.as_command("run", source, root, settings, "--dry-run"),
    ):
        previous = datasets.previous(root)
        manifest = previous.manifest if previous else None
        listing = listings.scan(source, root, settings.data, manifest, scratch)
        _check(listing, root, settings, is_whole_run=True)
        files = pixel_format.with_it_known(listing, scratch, settings.data).pixel_format
    notes = [*listing.notes, *pixel_format.notes(files, settings.data)]
    return overview.of(listing).replace(notes=notes)


def _check(listing: Listing, root: str, settings: Settings, is_whole_run: bool) -> None:
    checks.require_few_rejected(listing.examples, settings.data)
    if change := accepted.change_to(root, listing.examples, listing.task, settings.data):
        change.require_ordinary()
    if settings.data.slices:
        slices.columns(listing.examples, settings.data)
    if is_whole_run:
        _require_testable(listing, settings)


def _require_testable(listing: Listing, settings: Settings) -> None:
    """Refuses, before any dataset is touched, a run that could not end with a tested model."""
    rows = listing.images.usable_rows()
    counts = listing.examples.coded("split").counts(rows)
    recipe.resolve_and_check(settings, hardware.requested(settings.train), counts["train"])
    if "test" not in counts:
        raise InputError(
            f"None of the {len(rows):,} images is in the test split, so a model could not be "
            f"judged.\nAdd images, or raise data.test from {settings.data.test}."
        )
    checks.require_shared_classes(overview.given_class_counts(listing))
