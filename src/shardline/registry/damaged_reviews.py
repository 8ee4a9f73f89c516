"""Finds and repairs damage to `review/images`, which may hold an image's only copy."""

import contextlib
import posixpath
from collections.abc import Iterator
from functools import partial

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.datasets import dataset as datasets
from shardline.datasets import decisions
from shardline.datasets.decision_log import Decisions
from shardline.records.answers import Damage
from shardline.records.datasets import Preprocessing
from shardline.records.reviews import CAPTURED, EXPORTED, ImageDecision
from shardline.registry.quarantine import Finding, Quarantine
from shardline.settings import Data


def find_in_reviewed_images(root: str) -> Iterator[Finding]:
    """Yields the damage to the stored copy of each image that a current review decision adds."""
    try:
        log = Decisions(root)
    except DamagedError:  # A damaged log is reported separately.
        return

    def is_whole(decision: ImageDecision) -> bool:
        return decisions.read_copy(root, decision.file, decision.image) is not None

    added = [decision for decision in log.standing.values() if decision.file]
    for decision, whole in zip(added, machine.in_threads(is_whole, added, 8), strict=True):
        if not whole:
            is_there = storage.exists(storage.join(root, decision.file))
            problem = "fails its checksum" if is_there else "is missing"
            damage = Damage(path=decision.file, problem=problem)
            yield Finding(damage, partial(_repair, log, decision))


def _repair(log: Decisions, decision: ImageDecision, quarantine: Quarantine) -> str:
    from shardline.imaging import metadata  # It imports the codecs.

    root, name = quarantine.root, posixpath.basename(decision.file)
    quarantine.take(decision.file)
    places = [(root, f"{folder}/{name}") for folder in (CAPTURED, EXPORTED)]
    # The path in feedback is an arbitrary name from the client, so it is never opened.
    if log.is_by_person(decision.image):
        places.append(posixpath.split(decision.path))
    for folder, file in places:
        with contextlib.suppress(OSError):
            if data := decisions.read_copy(folder, file, decision.image):
                copy = metadata.private_copy(data, decision.image, _preprocessing(root))
                storage.write(storage.join(root, decision.file), copy)
                return f"Restored from {storage.join(folder, file)}."
    log.void([decision.image], "a repair")
    return (
        f"No other copy of {decision.path} was found, so later runs do without it. If you have "
        "the image, `shardline review --apply` adds it again."
    )


def _preprocessing(root: str) -> Preprocessing:
    newest = datasets.previous(root)
    return newest.preprocessing if newest else Preprocessing.from_settings(Data())
