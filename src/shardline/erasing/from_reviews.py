"""Erases images from the captures, the reviewers' copies and the log of decisions."""

from collections.abc import Iterator
from typing import NamedTuple

from shardline import storage
from shardline.base import machine
from shardline.datasets.decision_log import SNAPSHOT_FILE, Decisions
from shardline.erasing.marked import Marked
from shardline.records import logs, store
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import CAPTURED, EXPORTED, KEPT
from shardline.registry import captures
from shardline.serving import recent


class Copy(NamedTuple):
    """An image that a server or a reviewer has put into the root."""

    id: str
    name: str
    """The client's name for the image, if it is known."""
    file: str
    pixels: bytes = b""
    """The image itself, if `file` is a record that holds it."""


def copies(root: str) -> Iterator[Copy]:
    """Yields every image in the root's `review` folder."""
    for folder in (CAPTURED, EXPORTED, KEPT):
        own = list(captures.own_files(root, folder))
        images = [(id, f"{folder}/{file.name}") for id, file in own if file.name != f"{id}.json"]

        def with_name(image: tuple[str, str], folder: str = folder) -> Copy:
            record = None if folder == KEPT else captures.find(root, image[0], folder)
            return Copy(image[0], record.name if record else "", image[1])

        yield from machine.in_threads(with_name, images, 8)
    for file, image in recent.read_with_files(root):
        yield Copy(image.image, image.name, file, image.file_bytes)


def erase(root: str, marked: Marked, is_requested: bool) -> None:
    """Rewrites the decisions on marked images, and then deletes the root's copies of them."""
    log = Decisions(root)
    cleaned = {n: _cleaned(entry, marked, is_requested) for n, entry in log.entries.items()}
    if changed := [entry for number, entry in cleaned.items() if entry != log.entries[number]]:
        storage.delete(storage.join(root, SNAPSHOT_FILE))
    for entry in changed:
        file = logs.decisions(root).file(entry.number)
        for copy in (store.backup_of(file), file):  # Only the second is read again after a kill.
            store.write(root, copy, entry)
    for folder in (CAPTURED, EXPORTED, KEPT):
        for id, found in list(captures.own_files(root, folder)):
            if id in marked.ids:
                storage.delete(storage.join(root, folder, found.name))
    for file, image in recent.read_with_files(root):
        if image.image in marked.ids:
            storage.delete(storage.join(root, file))


def _cleaned(entry: DecisionEntry, marked: Marked, is_requested: bool) -> DecisionEntry:
    """Returns a log entry without the marked images.

    If an image has merely left the source, the decision on it stays without the path. It then
    applies again if the image comes back.
    """
    kept = [
        decision.replace(path="") if decision.image in marked.ids else decision
        for decision in entry.decisions
        if not (decision.image in marked.ids and (is_requested or decision.file))
    ]
    voids = [id for id in entry.voids if id not in marked.ids]
    return entry.replace(decisions=kept, voids=voids)
