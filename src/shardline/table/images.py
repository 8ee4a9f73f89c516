"""The distinct images among the examples. Files with the same bytes are copies of one image."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from shardline.records import keys
from shardline.records.datasets import SPLITS
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask, Rows
from shardline.table.examples import Examples


@dataclass(frozen=True)
class Images:
    """The distinct images of a table, numbered in order of id.

    `ids`, `rows` and `is_conflicted` are indexed by that number.
    """

    ids: Digests
    rows: Rows
    """The table row of the copy to keep: the first of those given the strictest split.

    Test is stricter than validation, and validation than train.
    """
    is_conflicted: Mask
    """Whether the image's copies disagree on the label."""
    of_row: Rows
    """For each table row, the number of its image, or -1 if `among` left the row out."""

    @classmethod
    def among(cls, examples: Examples) -> Self:
        """Finds the distinct images among the rows that have no outcome yet, or were written."""
        rows = columnar.narrow(np.flatnonzero(examples.where("outcome", "", "written")))
        rows = rows[np.argsort(-examples.coded("given_split").numbered(SPLITS)[rows], stable=True)]
        rows = rows[columnar.sorting_order(examples.digests("id")[rows])]
        ids, is_first = examples.digests("id")[rows], np.ones(len(rows), bool)
        is_first[1:] = ids[1:] != ids[:-1]
        numbers = np.cumsum(is_first, dtype=np.int32) - 1
        of_row = np.full(len(examples), -1, np.int32)
        of_row[rows] = numbers
        labels, kept = examples.coded("label").codes, rows[is_first]
        is_conflicted = np.zeros(len(kept), bool)
        is_conflicted[numbers[labels[rows] != labels[kept][numbers]]] = True
        return cls(ids if is_first.all() else ids[is_first], kept, is_conflicted, of_row)

    def __len__(self) -> int:
        return len(self.ids)

    def usable_rows(self) -> Rows:
        """Returns the rows of the images that will be written, unless they prove unreadable."""
        return self.rows[~self.is_conflicted]

    def find(self, ids: Digests) -> Rows:
        """Returns the image number for each id, or -1 if it is absent."""
        return columnar.positions(self.ids, ids)

    def rows_of(self, chosen: Mask) -> Rows:
        """Returns the table rows of every copy of the chosen images."""
        return np.flatnonzero(np.append(chosen, False)[self.of_row])


def key(examples: Examples, rows: Rows) -> str:
    """Returns the `keys.of_images` hash of these rows, which must be in order of id."""

    def triples() -> Iterator[tuple[str, str, str]]:
        for part in examples.only("id", "label", "split").batches(rows):
            yield from zip(*map(part.values, ("id", "label", "split")), strict=True)

    return keys.of_images(triples())


def count_changed(now: Examples, before: Examples) -> int:
    """Returns how many images were added, removed, relabelled or moved to another split."""
    new, old = (Images.among(table).usable_rows() for table in (now, before))
    places = columnar.positions(before.digests("id")[old], now.digests("id")[new])
    shared, theirs = new[places >= 0], old[places[places >= 0]]
    differing = differs(now, shared, before, theirs, "label") | differs(
        now, shared, before, theirs, "split"
    )
    return len(new) + len(old) - 2 * len(shared) + int(differing.sum())


def differs_elsewhere(images: Examples, elsewhere: Examples, name: str) -> Mask:
    """Returns a mask of the `images` that are also in `elsewhere`, but differ in column `name`."""
    elsewhere = elsewhere.only("id", name).by_id()
    places = columnar.positions(elsewhere.digests("id"), images.digests("id"))
    is_other = places >= 0
    is_other[is_other] = differs(
        images, np.flatnonzero(is_other), elsewhere, places[is_other], name
    )
    return is_other


def differs(ours: Examples, our_rows: Rows, theirs: Examples, their_rows: Rows, name: str) -> Mask:
    """Returns, for pairs of rows from two tables, whether they differ in the text column `name`."""
    own = ours.coded(name)
    return np.asarray(own.codes[our_rows] != theirs.coded(name).numbered(own.values)[their_rows])


def fold_hashes(images: Examples) -> Rows:
    """Returns a stable hash for each image, for assigning folds. A group shares one hash."""
    pairs = zip(images.values("group"), images.values("id"), strict=True)
    return np.array([zlib.crc32((group or id).encode()) for group, id in pairs], np.int64)
