"""Copies the captured images that an exported table lists to where no server evicts them."""

import time
from collections.abc import Container

from shardline import storage
from shardline.datasets import decisions
from shardline.records import store
from shardline.records.reviews import CAPTURED, EXPORTED, KEPT, Captured
from shardline.registry import captures

DAYS = 90
"""The number of days that a copy is kept after the last export that listed it."""


def keep(root: str, image: str) -> str | None:
    """Copies a captured image, and returns the copy's path; None if it has just been evicted."""
    record = captures.find(root, image)
    if not (record and (data := decisions.read_copy(root, record.file, image))):
        return None
    file = EXPORTED + record.file.removeprefix(CAPTURED)
    storage.write(storage.join(root, file), data)
    store.write(root, f"{EXPORTED}/{image}.json", record.replace(file=file))
    return storage.join(root, file)


def clear(root: str, decided: Container[str]) -> None:
    """Deletes the copies that have expired, and those of the `decided` image ids."""
    oldest = time.time() - DAYS * 86_400
    for image, file in list(captures.own_files(root, EXPORTED)):
        if image in decided or file.modified < oldest:
            storage.delete(storage.join(root, EXPORTED, file.name))


def record_of(root: str, image: str) -> Captured | None:
    """Returns the server's record of a captured image, even if the image has since been evicted."""
    return captures.find(root, image) or captures.find(root, image, EXPORTED)


def whole_copy(root: str, image: str, name: str) -> str | None:
    """Returns the path of an undamaged copy of an image with this file name, or None."""
    files = (f"{folder}/{name}" for folder in (KEPT, EXPORTED, CAPTURED))
    whole = (file for file in files if decisions.read_copy(root, file, image))
    return next((storage.join(root, file) for file in whole), None)
