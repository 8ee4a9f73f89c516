"""A scan's listing: every file of a source, identified and placed in a split."""

import hashlib
from dataclasses import dataclass

import numpy as np

from shardline import keys, storage, tasks
from shardline.datasets import checks, identity, labelling, relatives, splits
from shardline.datasets.images import Images
from shardline.errors import DamagedError
from shardline.records import store
from shardline.records.datasets import ListingHeader, Manifest, PixelFormat, Preprocessing
from shardline.settings import Data
from shardline.sources import reading
from shardline.sources.columnar import Coded
from shardline.sources.examples import Examples
from shardline.sources.found import Found
from shardline.tasks.task import Task


@dataclass(frozen=True)
class Listing:
    """What the scan step hands to the shard step."""

    source: str
    base: str
    notes: list[str]
    examples: Examples
    images: Images
    layout: str
    task: Task
    pixel_format: PixelFormat | None
    """As an earlier dataset found it. A scan does not look, so that it need read no image."""
    is_for_training: bool = True
    state: str = ""
    """`Found.state`. It is not stored."""

    def preprocessing(self, settings: Data) -> Preprocessing:
        """How its images are to be stored."""
        return Preprocessing.from_settings(settings, self.pixel_format)

    def commit(self, root: str) -> str:
        """Stores it, and returns its id."""
        table = self.examples.encode()
        header = ListingHeader(
            source=self.source,
            base=self.base,
            notes=self.notes,
            layout=self.layout,
            task=self.task.name,
            pixel_format=self.pixel_format,
        )
        id = _id(header, table)
        storage.write(storage.join(root, "scans", id, "listing.parquet"), table)
        store.write(root, f"scans/{id}/scan.json", header)
        return id


def scan(
    source: str, root: str, settings: Data, previous: Manifest | None = None, scratch: str = ""
) -> Listing:
    """Refuses a source that no classifier could be trained on.

    What the root's `previous` dataset found out about the same source stands. With `scratch`,
    whatever has to be written goes there, and not into the root.
    """
    earlier = previous if previous and previous.source == source else None
    return of_found(
        source, reading.read(source, root, settings, scratch), scratch or root, settings, earlier
    )


def for_testing(source: str, root: str, settings: Data, scratch: str) -> Listing:
    """`scan`, with every image in the test split, of however few classes."""
    found = reading.read(source, root, settings, scratch)
    all_test = Coded(np.zeros(len(found.examples), np.int8), ["test"])
    found = found.having(found.examples.with_column("split", all_test))
    kept_as_given = settings.model_copy(update={"ignore_splits": False})
    return of_found(source, found, scratch, kept_as_given, is_for_training=False)


def of_found(
    source: str,
    found: Found,
    root: str,
    settings: Data,
    earlier: Manifest | None = None,
    is_for_training: bool = True,
) -> Listing:
    """The part of `scan` that is the same for every kind of source."""
    was_multi_label = earlier is not None and earlier.task == "multi_label"
    found, task = labelling.settled(found, settings, was_multi_label)
    base, layout, notes, examples = found.base, found.layout, found.notes, found.examples
    state = found.state
    del found  # Its columns are about to be replaced, and are large.
    examples = identity.identified(examples, base, root)
    if settings.ignore_splits:
        examples = examples.with_column("split", Coded(np.zeros(len(examples), np.int8), [""]))
    examples = examples.with_column("given_split", examples.coded("split"))
    images = Images.among(examples)
    if task.name == "multi_label" and images.is_conflicted.any():
        examples = labelling.with_copies_merged(examples, images, task)
        images = Images.among(examples)
    examples, on_groups = relatives.grouped(examples, settings)
    examples, on_splits = splits.assigned(examples, images, settings)
    checks.require_some(examples, images.usable_rows(), source)
    if not is_for_training:
        return Listing(source, base, notes, examples, images, layout, task, None, False)
    checks.require_trainable(examples, images.usable_rows(), task, source)
    files = earlier.pixel_format if earlier else None
    counts = task.class_counts(examples.coded("label").counts(images.usable_rows()))
    notes = [*notes, *on_groups, *on_splits, *labelling.notes(counts, images)]
    return Listing(source, base, notes, examples, images, layout, task, files, state=state)


def read_stored(root: str, id: str) -> tuple[ListingHeader, bytes]:
    """A listing's header and the bytes of its table, checked against the id that they gave."""
    header = store.read(root, f"scans/{id}/scan.json", ListingHeader)
    table = store.read_bytes(root, file := f"scans/{id}/listing.parquet")
    if _id(header, table) != id:
        raise DamagedError(root, file, "does not match its header")
    return header, table


def load(root: str, id: str) -> Listing:
    """The inverse of `Listing.commit`."""
    header, table = read_stored(root, id)
    examples = Examples.read(root, f"scans/{id}/listing.parquet", table)
    del table
    return Listing(
        header.source,
        header.base,
        header.notes,
        examples,
        Images.among(examples),
        header.layout,
        tasks.named(header.task),
        header.pixel_format,
    )


def _id(header: ListingHeader, table: bytes) -> str:
    # Without defaults, so that a new field changes no id.
    values = header.model_dump(exclude={"format"}, exclude_defaults=True)
    return keys.digest(values, hashlib.sha256(table).hexdigest())
