"""A scan's listing: every file of a source, identified and placed in a split."""

import hashlib
from dataclasses import dataclass

from shardline import keys, storage
from shardline.datasets import checks, identity, splits
from shardline.datasets.images import Images
from shardline.errors import DamagedError
from shardline.records import store
from shardline.records.datasets import ListingHeader
from shardline.settings import Data
from shardline.sources import reading
from shardline.sources.examples import Examples
from shardline.sources.found import Found


@dataclass(frozen=True)
class Listing:
    """What the scan step hands to the shard step."""

    source: str
    base: str
    notes: list[str]
    examples: Examples
    images: Images

    def commit(self, root: str) -> str:
        """Stores it, and returns its id."""
        table = self.examples.encode()
        header = ListingHeader(source=self.source, base=self.base, notes=self.notes)
        id = _id(header, table)
        storage.write(storage.join(root, "scans", id, "listing.parquet"), table)
        store.write(root, f"scans/{id}/scan.json", header)
        return id


def scan(source: str, root: str, settings: Data) -> Listing:
    """Refuses a source that no classifier could be trained on."""
    return of_found(source, reading.read(source, root, settings), root, settings)


def of_found(source: str, found: Found, root: str, settings: Data) -> Listing:
    """The part of `scan` that is the same for every kind of source."""
    base, notes, examples = found.base, found.notes, found.examples
    del found  # Its columns are about to be replaced, and are large.
    examples = identity.identified(examples, base, root)
    examples = examples.with_column("given_split", examples.coded("split"))
    images = Images.of(examples)
    examples, on_splits = splits.assigned(examples, images, settings)
    checks.require_trainable(examples, images.usable_rows(), source)
    return Listing(source, base, notes + on_splits, examples, images)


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
    return Listing(header.source, header.base, header.notes, examples, Images.of(examples))


def _id(header: ListingHeader, table: bytes) -> str:
    return keys.digest(header.model_dump(exclude={"format"}), hashlib.sha256(table).hexdigest())
