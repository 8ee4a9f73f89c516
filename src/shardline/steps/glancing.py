"""Ends a night with nothing new from the files' names and versions, without a row for each."""

import contextlib
from importlib import metadata

from shardline import keys, progress
from shardline.datasets.dataset import Dataset
from shardline.datasets.listing import Listing
from shardline.errors import DamagedError
from shardline.records import logs, store
from shardline.records.datasets import Preprocessing
from shardline.records.runs import Glance, ScanResult
from shardline.registry.journal import Run
from shardline.sources import reading
from shardline.steps import novelty


def remember(run: Run, listing: Listing, result: ScanResult, printed: list[str]) -> None:
    """For a scan that passed its checks."""
    examples = listing.examples
    reasons = examples.take(examples.where("outcome", "rejected")).values("reason")
    could_mend_unseen = any(reason.startswith("unreadable") for reason in reasons)
    if listing.state and result.fingerprint and not could_mend_unseen:
        glance = Glance(
            settings=_key(run),
            state=listing.state,
            fingerprint=result.fingerprint,
            found=result.found,
            printed=printed,
        )
        store.write(run.root, _file(listing.source), glance)


def if_unchanged(run: Run, source: str, newest: Dataset | None) -> ScanResult | None:
    """What a whole scan would say and return, or None if it takes one to tell."""
    glance, last = None, logs.baselines(run.root).last()
    with contextlib.suppress(DamagedError):  # Only a cache.
        glance = store.read(run.root, _file(source), Glance)
    if not (glance and last and newest and newest.manifest.source == source):
        return None
    if (glance.settings, glance.fingerprint, newest.id) != (
        _key(run),
        last.fingerprint,
        last.dataset,
    ):
        return None
    preprocessing = Preprocessing.from_settings(run.settings.data, newest.manifest.pixel_format)
    result = novelty.of(run, last, glance.found, glance.fingerprint, preprocessing)
    if result.changed or reading.state(source, run.root, run.settings.data) != glance.state:
        return None
    for line in glance.printed:
        progress.say(line)
    return result


def _file(source: str) -> str:
    return f"cache/scan-{keys.digest(source)}.json"


def _key(run: Run) -> str:
    return keys.digest(run.settings.model_dump(mode="json"), metadata.version("shardline"))
