"""scan: list and identify the source, and say whether there is anything new to train on."""

import contextlib
import dataclasses
import shlex
import tempfile
from functools import partial
from importlib import metadata

from shardline import storage
from shardline.base import progress
from shardline.base.errors import DamagedError, InputError
from shardline.datasets import checks, project, shards, unlabelled
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets import plan as planning
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.datasets.listing import Listing
from shardline.recipes import hardware, normal_class, weights
from shardline.recipes import recipe as recipes
from shardline.records import keys, logs, store
from shardline.records.answers import Overview
from shardline.records.datasets import Manifest, Preprocessing
from shardline.records.logs import BaselineEntry
from shardline.records.models import Hardware, NormalClass
from shardline.records.runs import Fingerprint, QuickScan, ScanResult
from shardline.registry import accepted, champion, journal, models, removals
from shardline.registry.journal import Run
from shardline.settings import Settings
from shardline.sources import reading
from shardline.steps import advice, maintaining, promoting
from shardline.table import images as distinct
from shardline.table.examples import UNREADABLE
from shardline.tasks import recall


@journal.recorded(journal.SCAN)
def scan(run: Run) -> ScanResult:
    """Scans the run's source, and returns whether anything has changed since the baseline run.

    If nothing has, the run ends here, so this step also brings Vertex AI up to date.
    """
    root, settings, source = run.root, run.settings, run.request.source
    if not source:
        raise InputError("No source was given. Pass the folder of images as `source`.")
    is_whole_run = run.request.command == "run"
    trial = partial(_classes_with, source, root, "", is_whole_run)
    with (
        advice.suggesting_command(run.request.command, source, root, settings, trial=trial),
        storage.snapshot(root),
    ):
        previous = datasets.previous(root)
        if is_whole_run:
            champion.model(root, champion.current(root).model)  # Fail early if it is damaged.
        result = quick_scan_if_unchanged(run, source, previous) if is_whole_run else None
        if result is None:
            result = _full_scan(run, source, previous.manifest if previous else None)
    progress.say(f"Found {result.found:,} files. {result.reason}".strip())
    if not result.changed:
        for warning in maintaining.prune_if_due(run):
            progress.say(warning)
        return result.replace(registered=promoting.sync_vertex_if_stale(root, settings))
    if is_whole_run and (name := recipes.named_model(settings.model)):
        for part in settings.model.named(name).parts():
            weights.fetch_without_keras(root, part)
    return result


def _full_scan(run: Run, source: str, previous: Manifest | None) -> ScanResult:
    is_whole_run = run.request.command == "run"
    # Compute the key first, or a review decision made during the scan would be missed.
    quick_scan_key = _quick_scan_key(run)
    log = Decisions(run.root)
    listing = listings.scan(
        source, run.root, run.settings.data, previous, log=log, normal=run.settings.review.normal
    )
    lines = [
        f"{title:<10}{text}" for title, text in listings.overview_lines(listings.overview(listing))
    ]
    for line in lines:
        progress.say(line)
    listing = _checked(listing, run.root, run.settings, is_whole_run)
    log.void(listing.taken_over, "the source")
    log.save_snapshot()
    data, more = run.settings.data, None
    if data.unlabelled and (run.settings.model.size == "small" or not is_whole_run):
        more = unlabelled.scan(listing, run.root, data)
    result = ScanResult(found=len(listing.examples), changed=True)
    if is_whole_run:
        result = _result_for_listing(run, listing, more)
        notes = [f"{'Note':<10}{note}" for note in listing.notes]
        for note in notes:
            progress.say(note)
        _remember_quick_scan(run, quick_scan_key, listing, result, [*lines, *notes])
    removals.record(run.root, [listing, *filter(None, [more])])
    return result.replace(listing=listing.commit(run.root)) if result.changed else result


def preview(source: str, root: str, settings: Settings) -> Overview:
    """Returns what a run's scan would find, or raises what it would raise.

    It writes only to a temporary folder.
    """
    from shardline.datasets import build  # It imports the decoders.

    journal.require_usable_root(root, source)
    with (
        tempfile.TemporaryDirectory(prefix="shardline-") as scratch,
        advice.suggesting_command(
            "run",
            source,
            root,
            settings,
            "--dry-run",
            trial=partial(_classes_with, source, root, scratch, True),
        ),
    ):
        listing = _dry_run(source, root, scratch, True, settings)
        files = build.with_pixel_format(listing, scratch, settings.data).pixel_format
    notes = [*listing.notes, *build.pixel_format_notes(files, settings.data)]
    return listings.overview(listing).replace(notes=notes)


def _dry_run(
    source: str, root: str, scratch: str, is_whole_run: bool, settings: Settings
) -> Listing:
    previous = datasets.previous(root)
    manifest, normal = previous.manifest if previous else None, settings.review.normal
    listing = listings.scan(source, root, settings.data, manifest, scratch, normal=normal)
    return _checked(listing, root, settings, is_whole_run)


def _classes_with(
    source: str, root: str, scratch: str, is_whole_run: bool, settings: Settings
) -> str:
    """Returns the classes and counts that a dry run with these settings finds."""
    listing = _dry_run(source, root, scratch, is_whole_run, settings)
    return "Classes " + dict(listings.overview_lines(listings.overview(listing)))["Classes"]


def _checked(listing: Listing, root: str, settings: Settings, is_whole_run: bool) -> Listing:
    """Returns the listing with a note on any normal class, or raises if the run must stop."""
    checks.require_few_rejected(listing.examples, settings.data)
    if change := accepted.change_to(root, listing.examples, listing.task, settings.data):
        change.require_safe_or_accepted()
    rows, labels = listing.images.usable_rows(), listing.examples.coded("label")
    classes, trained = (
        list(listing.task.class_counts(labels.counts(some)))
        for some in (rows, rows[~listing.examples.where("split", "test")[rows]])
    )
    normal = normal_class.find(settings.review, listing.task, classes, trained, root)
    counts = listings.given_class_counts(listing)
    checks.require_shared_classes(counts, settings.data, normal.name if normal else None)
    if settings.data.slices:
        checks.slice_columns(listing.examples, settings.data)
    if is_whole_run:
        _require_testable(listing, root, settings, classes, normal)
    notes = [normal_class.note(normal, settings.review)] if normal else []
    return dataclasses.replace(listing, notes=[*listing.notes, *notes])


def _require_testable(
    listing: Listing, root: str, settings: Settings, classes: list[str], normal: NormalClass | None
) -> None:
    """Raises, before any dataset is written, if the run could not end with a tested model."""
    rows = listing.images.usable_rows()
    counts = listing.examples.coded("split").counts(rows)
    recipes.resolve_and_check(
        settings, hardware.requested(settings.train), counts["train"], normal=normal
    )
    answered = normal_class.model_classes(classes, normal)
    recall.targets(settings.review, answered, listing.task, normal)
    project.require_known_descriptions(root, settings.data, classes)
    if listing.layout == project.LAYOUT and counts["test"] < settings.gate.min_images:
        more = project.ONE_IN * (settings.gate.min_images - counts["test"])
        review = shlex.join(["shardline", "review", listing.source, "--root", root])
        raise InputError(
            f"Only {counts['test']:,} of the {len(rows):,} labels are from the random sample, and "
            f"a model is judged on at least gate.min_images={settings.gate.min_images}.\n"
            f"Label up to {more:,} more, in the order in which `{review}` asks."
        )
    if "test" not in counts:
        raise InputError(
            f"None of the {len(rows):,} images is in the test split, so a model could not be "
            f"judged.\nAdd images, or raise data.test from {settings.data.test}."
        )


def _result_for_listing(run: Run, listing: Listing, more: Listing | None) -> ScanResult:
    """Returns the scan result for a listing, and for `more` of `data.unlabelled`.

    The caller fills in where the listing is stored.
    """
    fingerprint = Fingerprint(images=distinct.key(listing.examples, listing.images.usable_rows()))
    data, last = run.settings.data, logs.baselines(run.root).last()
    if more:
        fingerprint = fingerprint.replace(unlabelled=distinct.key(more.examples, more.images.rows))
    is_counted = data.min_changed > 1 and not run.request.force
    count = None
    if last and is_counted and fingerprint != last.fingerprint:
        count = _count_changed(run, listing, last)
    result = _result(
        run, last, len(listing.examples), fingerprint, listing.preprocessing(data), count
    )
    if last and not result.changed:
        _require_few_unreadable(listing, last, run)
    return result


def _result(
    run: Run,
    last: BaselineEntry | None,
    found: int,
    fingerprint: Fingerprint,
    preprocessing: Preprocessing,
    changed_images: int | None = None,
) -> ScanResult:
    """Returns the scan result from a listing's file count, fingerprint and preprocessing alone."""
    expected = hardware.expected(run.settings.train)
    changed, reason = True, "No run has finished here yet."
    if last:
        changed, reason = _compare_with_baseline(
            last, run, fingerprint, preprocessing, expected, changed_images
        )
    return ScanResult(
        found=found,
        changed=changed,
        reason=reason,
        fingerprint=fingerprint,
        baseline=last and last.run,
        hardware=expected,
    )


def _compare_with_baseline(
    last: BaselineEntry,
    run: Run,
    fingerprint: Fingerprint,
    preprocessing: Preprocessing,
    expected: Hardware,
    count: int | None,
) -> tuple[bool, str]:
    """Returns whether the run should go on to train, and why, by comparing it with the baseline."""
    settings, since = run.settings, f"since run {last.run}"
    if last.basis is None:
        return True, f"What run {last.run} was given can no longer be read."
    # The train step may run on another machine, with devices that the scan cannot see. So if the
    # scan expects the same hardware as last time, assume that training also has the same as then.
    trains_on = last.basis.trained_on if last.basis.expected_hardware == expected else expected
    kept = recipes.previous_choice(run.root, preprocessing.image_size, trains_on)
    choice = recipes.choice_if_it_applies(kept, settings.model)
    sized = recipes.with_image_size(settings, preprocessing.image_size)
    has_other_images, normal = fingerprint != last.fingerprint, last.basis.recipe.normal_class
    if normal and normal.is_alone and has_other_images and count is None:  # Defects may have come.
        return True, f"The images changed {since}."
    planned = recipes.resolve(
        sized, trains_on, last.basis.train_images, choice, last.basis.is_uneven, run.root, normal
    )
    if named := keys.changes(last.basis, settings, planned, preprocessing):
        what = "images and settings" if has_other_images else "settings"
        return True, f"The {what} changed {since}: {'; '.join(named)}."

    reason, least = f"Nothing changed {since}.", settings.data.min_changed
    if has_other_images:
        if count is None or count >= least:
            return True, f"The images changed {since}."
        reason = f"{count:,} images changed {since}, fewer than data.min_changed={least}."
    if run.request.force:
        return True, "Nothing changed, but training is forced."
    if gone := _missing_or_damaged(run.root, last):
        return True, f"Missing or damaged {since}, and to be made again: {gone}."
    return False, reason


def _count_changed(run: Run, listing: Listing, last: BaselineEntry) -> int | None:
    with contextlib.suppress(DamagedError):
        return distinct.count_changed(
            listing.examples, listings.load(run.root, last.listing).examples
        )
    return None


def _require_few_unreadable(listing: Listing, last: BaselineEntry, run: Run) -> None:
    """Raises if too many images are unreadable, going by what the last shard step found.

    The shard step makes this check itself, but it is skipped when nothing has changed.
    """
    dataset = datasets.read(run.root, last.dataset)
    if dataset.manifest.counts.rejected:
        before = dataset.index()
        rejected = before.take(before.where("outcome", "rejected"))
        numbers = listing.images.find(rejected.digests("id")).tolist()
        reasons = zip(numbers, (file.reason_parts() for file in rejected), strict=True)
        problems = {n: cause for n, (kind, cause) in reasons if n >= 0 and kind == UNREADABLE}
        examples = planning.with_unreadable_rejected(listing.examples, listing.images, problems)
        checks.require_few_rejected(examples, run.settings.data)


def _remember_quick_scan(
    run: Run, key: str, listing: Listing, result: ScanResult, printed: list[str]
) -> None:
    """Caches a scan that passed its checks, so that `quick_scan_if_unchanged` can repeat it."""
    examples = listing.examples
    rejected = examples.take(examples.where("outcome", "rejected"))
    may_become_readable = any(file.reason_parts()[0] == UNREADABLE for file in rejected)
    is_all_listed = listing.state and not run.settings.data.unlabelled
    if is_all_listed and result.fingerprint and not may_become_readable:
        quick_scan = QuickScan(
            settings=key,
            state=listing.state,
            fingerprint=result.fingerprint,
            found=result.found,
            printed=printed,
        )
        store.write(run.root, _quick_scan_file(listing.source), quick_scan)


def quick_scan_if_unchanged(run: Run, source: str, newest: Dataset | None) -> ScanResult | None:
    """Returns the `unchanged` result from the cache, without a full scan, and repeats its output.

    Returns None if anything may have changed, so that a full scan is needed.
    """
    quick_scan, last = None, logs.baselines(run.root).last()
    with contextlib.suppress(DamagedError):  # Only a cache.
        quick_scan = store.read(run.root, _quick_scan_file(source), QuickScan)
    if not (quick_scan and last and newest and newest.manifest.source == source):
        return None
    if (quick_scan.settings, quick_scan.fingerprint, newest.id) != (
        _quick_scan_key(run),
        last.fingerprint,
        last.dataset,
    ):
        return None
    preprocessing = Preprocessing.from_settings(run.settings.data, newest.manifest.pixel_format)
    result = _result(run, last, quick_scan.found, quick_scan.fingerprint, preprocessing)
    if result.changed or reading.state(source, run.root, run.settings.data) != quick_scan.state:
        return None
    for line in quick_scan.printed:
        progress.say(line)
    return result


def _quick_scan_file(source: str) -> str:
    return f"cache/scan-{keys.digest(source)}.json"


def _quick_scan_key(run: Run) -> str:
    settings, decided = run.settings.model_dump(mode="json"), logs.decisions(run.root).length()
    return keys.digest(settings, metadata.version("shardline"), decided)


def _missing_or_damaged(root: str, entry: BaselineEntry) -> str | None:
    """Names the baseline's dataset or model if it is missing or damaged, or returns None.

    Shards are checked by size only.
    """
    try:
        dataset = datasets.read(root, entry.dataset)
        dataset.read_index()
        if shards.damaged(root, dataset.shards(), by_size_only=True):
            return f"shards of dataset {entry.dataset}"
    except DamagedError:
        return f"dataset {entry.dataset}"
    return None if entry.model and models.is_whole(root, entry.model) else f"model {entry.model}"
