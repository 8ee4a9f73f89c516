"""Whether a run has anything new to train on, against the last run that finished."""

import contextlib

from shardline import keys
from shardline.datasets import checks, images, index
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets.listing import Listing
from shardline.errors import DamagedError
from shardline.records import logs
from shardline.records.datasets import Preprocessing
from shardline.records.history import BaselineEntry
from shardline.records.models import Hardware
from shardline.records.runs import Fingerprint, ScanResult
from shardline.registry import baseline
from shardline.registry.journal import Run
from shardline.training import choosing, hardware, recipe


def of_listing(run: Run, listing: Listing) -> ScanResult:
    """A scan's result, but for where the listing is stored."""
    fingerprint = Fingerprint(images=images.key(listing.examples, listing.images.usable_rows()))
    data, last = run.settings.data, logs.baselines(run.root).last()
    is_counted = data.min_changed > 1 and not run.request.force
    count = None
    if last and is_counted and fingerprint != last.fingerprint:
        count = _count_changed(run, listing, last)
    result = of(run, last, len(listing.examples), fingerprint, listing.preprocessing(data), count)
    if last and not result.changed:
        _require_few_unreadable(listing, last, run)
    return result


def of(
    run: Run,
    last: BaselineEntry | None,
    found: int,
    fingerprint: Fingerprint,
    preprocessing: Preprocessing,
    changed_images: int | None = None,
) -> ScanResult:
    """`of_listing`, from the little of a listing that matters."""
    expected = hardware.expected(run.settings.train)
    changed, reason = True, "No run has finished here yet."
    if last:
        changed, reason = _since(last, run, fingerprint, preprocessing, expected, changed_images)
    return ScanResult(
        found=found,
        changed=changed,
        reason=reason,
        fingerprint=fingerprint,
        baseline=last and last.run,
        hardware=expected,
    )


def _since(
    last: BaselineEntry,
    run: Run,
    fingerprint: Fingerprint,
    preprocessing: Preprocessing,
    expected: Hardware,
    count: int | None,
) -> tuple[bool, str]:
    """Whether to go on, and why."""
    settings, since = run.settings, f"since run {last.run}"
    if last.basis is None:
        return True, f"What run {last.run} was given can no longer be read."
    # The train step may run elsewhere, and see other devices than a scan does. So while a scan
    # expects what it expected last time, training has what it had last time.
    trains_on = last.basis.trained_on if last.basis.expected_hardware == expected else expected
    kept = choosing.kept(run.root, settings.data.image_size, trains_on)
    choice = choosing.if_it_applies(kept, settings.model)
    planned = recipe.resolve(
        settings, trains_on, last.basis.train_images, choice, last.basis.is_uneven
    )
    has_other_images = fingerprint != last.fingerprint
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
    if gone := baseline.what_is_gone(run.root, last):
        return True, f"Missing or damaged {since}, and to be made again: {gone}."
    return False, reason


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
