"""A scan's listing: every file of a source, identified and placed in a split."""

import collections
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardline import storage
from shardline.config import Data
from shardline.data import identity, limits, sources, splits
from shardline.data.entry import Entry
from shardline.errors import InputError, some
from shardline.storage import documents, tables


@dataclass
class Listing:
    source: str
    base: str
    entries: list[Entry]
    """Of the copies of an image, the one to keep comes first."""
    notes: list[str]

    def distinct(self) -> tuple[dict[str, Entry], set[str]]:
        """The first copy of each image by id, and the ids whose copies disagree on the label."""
        first: dict[str, Entry] = {}
        conflicts = set()
        for entry in self.entries:
            if not entry.outcome and first.setdefault(entry.id, entry).label != entry.label:
                conflicts.add(entry.id)
        return first, conflicts

    def usable(self) -> list[Entry]:
        """The images that will be written, unless they turn out to be unreadable."""
        first, conflicts = self.distinct()
        return [entry for entry in first.values() if entry.id not in conflicts]

    def commit(self, root: str) -> str:
        table = tables.encode(Entry, self.entries)
        about = {"source": self.source, "base": self.base, "notes": self.notes}
        id = documents.digest(about, hashlib.sha256(table).hexdigest())
        storage.write(storage.join(root, "scans", id, "listing.parquet"), table)
        documents.write(storage.join(root, "scans", id, "scan.json"), about)
        return id


def load(root: str, id: str) -> Listing:
    about = documents.read(storage.join(root, "scans", id, "scan.json"))
    entries = list(tables.read(storage.join(root, "scans", id, "listing.parquet"), Entry))
    return Listing(about["source"], about["base"], entries, about["notes"])


def scan(source: str, root: str, settings: Data) -> Listing:
    found = sources.read(source, root, settings)
    identity.identify(found, root)
    images = [entry for entry in found.entries if not entry.outcome]
    found.versions.clear()
    notes = found.notes + splits.assign(images, settings)
    listing = Listing(source, found.base, images + [e for e in found.entries if e.outcome], notes)
    check_trainable(listing.usable(), listing)
    return listing


def content_hash(images: Iterable[Entry]) -> str:
    """Equal for two sets of images exactly when their ids, labels and splits are."""
    combined = hashlib.sha256()
    for image in sorted(images, key=lambda image: image.id):
        combined.update(f"{image.id}\0{image.label}\0{image.split}\0".encode())
    return combined.hexdigest()[:32]


def check_trainable(images: list[Entry], listing: Listing) -> None:
    source = listing.source
    if not images:
        reasons = collections.Counter(
            re.sub(r"^row \d+: ", "", e.reason) or "label conflict" for e in listing.entries
        )
        found = ", ".join(f"{count:,} × {reason}" for reason, count in reasons.most_common(3))
        raise InputError(
            f"No usable images in {source} ({found or 'it is empty'}).\n"
            "Expected one folder of images per class, such as SOURCE/cat/1.jpg, "
            "or a label file with a path and a label in each row."
        )
    classes = {image.label for image in images}
    if len(classes) == 1:
        inner = sorted({parts[1] for e in images if len(parts := e.path.split("/")) > 2} - classes)
        raise InputError(
            f"{source} has only one class, {some(classes)}; a classifier needs at least two."
            + (
                f"\nIt holds the folders {some(inner)}: is the source one level too high?"
                * bool(inner)
            )
        )
    if len(classes) > limits.CLASSES:
        raise InputError(
            f"{source} has {len(classes):,} classes, over the limit of {limits.CLASSES:,}. "
            f"Are these really labels: {some(sorted(classes), 3)}?"
        )
    if not any(image.split == "train" for image in images):
        raise InputError(
            f"{source} has no training images: all {len(images):,} are for validation or test."
        )
