"""scan: list and identify the source, and say whether there is anything new to train on."""

import contextlib
import tempfile

from shardline import keys, progress
from shardline.datasets import checks, images, index, overview, slices
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets.listing import Listing
from shardline.errors import DamagedError, InputError
from shardline.models import weights
from shardline.records.answers import Overview
from shardline.records.datasets import Manifest
from shardline.records.history import BaselineEntry, Basis
from shardline.records.models import Hardware
from shardline.records.runs import Fingerprint, ScanResult
from shardline.registry import baseline, champion, journal
from shardline.registry.journal import Run
from shardline.roots import marker
from shardline.settings import Settings, differences
from shardline.steps import advice, deploying
from shardline.training import choosing, hardware, recipe


@journal.recorded(journal.SCAN)
def scan(run: Run) -> ScanResult:
    """With nothing new, this ends the run; it then also brings Vertex AI up to date."""
    root, settings = run.root, run.settings
    if not run.request.source:
        raise InputError("No source was given. Pass the folder of images as `source`.")
    is_whole_run = run.request.command == "run"
    with advice.as_command(run.request.command, run.request.source, root, settings):
        previous = datasets.previous(root)
        manifest = previous.manifest if previous else None
        listing = listings.scan(run.request.source, root, settings.data, manifest)
        for title, text in overview.lines(overview.of(listing)):
            progress.say(f"{title:<10}{text}")
        _check(listing, manifest, settings, is_whole_run)
        result = ScanResult(found=len(listing.examples), changed=True)
        if is_whole_run:
            champion.model(root, champion.current(root).model)  # A damaged one fails the run now.
            result = _compared(run, listing, result)
    for note in listing.notes if is_whole_run else ():
        progress.say(f"{'Note':<10}{note}")
    progress.say(f"Found {result.found:,} files. {result.reason}".strip())
    if not result.changed:
        return result.replace(registered=deploying.catch_up(root, settings))
    if is_whole_run and (name := choosing.named_by(settings.model)):
        weights.fetch_without_keras(root, settings.model.named(name))
    return result.replace(listing=listing.commit(root))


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
        _check(listing, manifest, settings, is_whole_run=True)
        files = pixel_format.with_it_known(listing, scratch, settings.data).pixel_format
    notes = [*listing.notes, *pixel_format.notes(files, settings.data)]
    return overview.of(listing).replace(notes=notes)


def _check(
    listing: Listing, previous: Manifest | None, settings: Settings, is_whole_run: bool
) -> None:
    if previous:
        rows = listing.images.usable_rows()
        checks.require_not_shrunk(listing.examples, rows, listing.task, previous, settings.data)
    checks.require_few_rejected(listing.examples, settings.data)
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


def _compared(run: Run, listing: Listing, result: ScanResult) -> ScanResult:
    fingerprint = Fingerprint(images=images.key(listing.examples, listing.images.usable_rows()))
    expected, last = hardware.expected(run.settings.train), baseline.last(run.root)
    changed, reason = True, "No run has finished here yet."
    if last:
        changed, reason = _since(last, run, listing, fingerprint, expected)
        if not changed:
            _require_few_unreadable(listing, last, run)
    return result.replace(
        changed=changed,
        reason=reason,
        fingerprint=fingerprint,
        baseline=last and last.run,
        hardware=expected,
    )


def _since(
    last: BaselineEntry, run: Run, listing: Listing, fingerprint: Fingerprint, expected: Hardware
) -> tuple[bool, str]:
    """Whether to go on, and why."""
    settings, since = run.settings, f"since run {last.run}"
    if last.basis is None:
        return True, f"What run {last.run} was given can no longer be read."
    trains_on = _hardware_that_will_train(last.basis, settings, expected)
    is_named = choosing.named_by(settings.model)
    choice = None if is_named else choosing.kept(run.root, settings.data.image_size, trains_on)
    planned = recipe.resolve(settings, trains_on, last.basis.train_images, choice)
    has_other_images = fingerprint != last.fingerprint
    if named := keys.changes(last.basis, settings, planned, listing.preprocessing(settings.data)):
        what = "images and settings" if has_other_images else "settings"
        return True, f"The {what} changed {since}: {'; '.join(named)}."

    reason, least = f"Nothing changed {since}.", settings.data.min_changed
    if has_other_images:
        count = _count_changed(run, listing, last) if least > 1 and not run.request.force else None
        if count is None or count >= least:
            return True, f"The images changed {since}."
        reason = f"{count:,} images changed {since}, fewer than data.min_changed={least}."
    if run.request.force:
        return True, "Nothing changed, but training is forced."
    if gone := baseline.what_is_gone(run.root, last):
        return True, f"Missing or damaged {since}, and to be made again: {gone}."
    return False, reason


def _hardware_that_will_train(basis: Basis, settings: Settings, expected: Hardware) -> Hardware:
    """The train step may run elsewhere, and see other devices than a scan does.

    So while a scan expects what it expected last time, training has what it had last time.
    """
    if basis.expected_hardware:
        return basis.trained_on if basis.expected_hardware == expected else expected
    choices = differences.OF_HARDWARE
    is_same = all(basis.settings.get(key) == settings.by_key()[key] for key in choices)
    return basis.trained_on if is_same else expected


def _count_changed(run: Run, listing: Listing, last: BaselineEntry) -> int | None:
    with contextlib.suppress(DamagedError):
        return images.count_changed(
            listing.examples, listings.load(run.root, last.listing).examples
        )
    return None


def _require_few_unreadable(listing: Listing, last: BaselineEntry, run: Run) -> None:
    """The shard step will not run, so its check is made here, on what it found last time."""
    dataset = datasets.read(run.root, last.dataset)
    if dataset.manifest.counts.rejected:
        before = dataset.index()
        rejected = before.take(before.where("outcome", "rejected"))
        numbers = listing.images.find(rejected.digests("id")).tolist()
        causes = (reason.partition("unreadable: ")[2] for reason in rejected.values("reason"))
        problems = {n: cause for n, cause in zip(numbers, causes, strict=True) if n >= 0 and cause}
        examples = index.with_unreadable_rejected(listing.examples, listing.images, problems)
        checks.require_few_rejected(examples, run.settings.data)
