"""Finalizes each image's group and split, once its pixels and the root's last dataset are known.

Near-duplicates of one picture are kept together. A group that Shardline infers never moves an image
that already has a split in this root: the group's new members join the old ones.
"""

import collections
import contextlib
from collections.abc import Iterator

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.datasets import splits, stored_images
from shardline.datasets.dataset import Dataset
from shardline.datasets.listing import Listing
from shardline.datasets.plan import Inventory
from shardline.imaging import likeness
from shardline.records.datasets import SPLITS
from shardline.settings import Data
from shardline.table import columnar
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import Examples

_HASH_DISTANCE = 8
"""The largest perceptual hash distance of a candidate pair. It is generous, since pixels decide."""
_PAIRS_AT_ONCE = 8192
_FEW_COPIES, _MOST_OF_A_CLASS = 4, 1 / 3
"""A cluster with more images than this number and this share of a class is not treated as
near-duplicates. Its images merely look alike, and as one unit the class could not be split.
"""

_PLACED_IN_REVIEW = (splits.NEVER_TESTED, splits.ALWAYS_TESTED)

Link = tuple[int, int]
"""The numbers of two images that are near-duplicates."""


def _connected_components(links: Rows, count: int) -> Rows:
    """Labels each of `count` images with the lowest image number in its connected component."""
    lowest = np.arange(count)
    while (lowest[links[:, 0]] != lowest[links[:, 1]]).any():
        np.minimum.at(lowest, lowest[links], lowest[links].min(1, keepdims=True))
        while (lowest != (lowest := lowest[lowest])).any():
            pass
    return lowest


class Placing:
    """Finds near-duplicates, and assigns groups and splits consistently with the last dataset.

    Its arrays are indexed by image number.
    """

    def __init__(self, listing: Listing, previous: Dataset | None, settings: Data) -> None:
        self._listing, self._settings = listing, settings
        self._before = Examples.collect([])
        with contextlib.suppress(DamagedError):  # A damaged dataset must not block its replacement.
            self._before = previous.images(*SPLITS) if previous else self._before
        self._before = self._before.only("id", "group", "split", "placed_by", "copy_group").by_id()
        self._earlier = columnar.positions(self._before.digests("id"), listing.images.ids)
        """Each image's row in `_before`, or -1."""
        self._was_searched = (self._earlier >= 0) & bool(
            previous and previous.manifest.knows_copies
        )
        self._links = list(self._known_links())

    def _had_value(self, column: str) -> Mask:
        """Marks the images that had a value in this column in the previous dataset."""
        return np.append(~self._before.where(column, ""), False)[self._earlier]

    def _previous_rows(self, numbers: Rows) -> Examples:
        return self._before.take(self._earlier[numbers])

    def _known_links(self) -> Iterator[Link]:
        numbers, first = np.flatnonzero(self._had_value("copy_group")), dict[str, int]()
        names = self._previous_rows(numbers).values("copy_group")
        for number, name in zip(numbers.tolist(), names, strict=True):
            yield first.setdefault(name, number), number

    def finds_new_copies(self, root: str, inventory: Inventory) -> bool:
        """Searches the stored images for near-duplicates, and returns whether it found new pairs.

        Only pairs with an image that has not been searched before are compared, so a second call
        finds nothing.
        """
        hashes = np.where(inventory.copy_from > 0, inventory.measures["phash"], 0)
        new = np.flatnonzero(~self._was_searched)
        self._was_searched[:] = True
        queries, others = likeness.close_pairs(hashes[new], hashes, _HASH_DISTANCE)
        ends = np.sort(np.stack([new[queries], others], 1))
        codes = np.unique(ends[ends[:, 0] != ends[:, 1]] @ [len(hashes), 1])
        proposed = np.stack(np.divmod(codes, len(hashes)), 1)
        # Pairs that share images come together, so that each image is decoded about once.
        proposed = proposed[
            np.argsort(_connected_components(proposed, len(hashes))[proposed[:, 0]], stable=True)
        ]

        def outline(number: int) -> likeness.Grey:
            shard = inventory.shard_paths[inventory.copy_from[number]]
            place = int(inventory.offsets[number]), int(inventory.sizes[number])
            return likeness.detail_vector(stored_images.record_at(root, shard, *place).encoded)

        threads = machine.REMOTE_THREADS if storage.is_remote(root) else machine.cores()
        known = len(self._links)
        for pairs in machine.batched(proposed.tolist(), _PAIRS_AT_ONCE):
            numbers = np.unique(pairs).tolist()
            drawn = dict(zip(numbers, machine.in_chunks(outline, numbers, threads, 8), strict=True))
            self._links += [(a, b) for a, b in pairs if likeness.is_same(drawn[a], drawn[b])]
        return len(self._links) > known

    def placed(self) -> tuple[Examples, list[str]]:
        """Returns the examples with groups and splits for the near-duplicates known so far.

        Also returns notes for the user.
        """
        listing = self._listing
        examples, notes = self._keep_previous_splits(listing.examples)
        examples, duplicate_notes = self._join_near_duplicates(examples)
        if examples is listing.examples:
            return examples, []
        examples, _ = splits.assign_splits(examples, listing.images, self._settings)
        return examples, notes + duplicate_notes

    def _set_column(self, examples: Examples, column: str, texts: dict[int, str]) -> Examples:
        """Sets a column in the row of every file of some images. `texts` is by image number."""
        if not texts:
            return examples
        images = self._listing.images
        rows = images.rows_of(np.isin(np.arange(len(images)), list(texts)))
        return examples.with_text(column, rows, [texts[n] for n in images.of_row[rows].tolist()])

    def _keep_previous_splits(self, examples: Examples) -> tuple[Examples, list[str]]:
        rows = self._listing.images.rows
        is_found = ~examples.where("placed_by", "", *_PLACED_IN_REVIEW)[rows]
        stays = is_found & (self._earlier >= 0)
        # An image also keeps its split when its group or its near-duplicate has gone.
        if self._settings.group_column != "none":
            stays |= self._had_value("placed_by") & examples.where("group", "")[rows]
        stays &= ~examples.where("placed_by", *_PLACED_IN_REVIEW)[rows]
        if not stays.any():
            return examples, []
        old, new = np.flatnonzero(stays), np.flatnonzero(is_found & ~stays)
        before, groups = self._previous_rows(old), examples.coded("group").codes[rows]
        keys = dict(zip(old.tolist(), splits.keys(before), strict=True))
        homes: dict[int, dict[str, str]] = collections.defaultdict(dict)
        for number, split in zip(old.tolist(), before.values("split"), strict=True):
            if is_found[number]:
                homes[groups[number]].setdefault(split, keys[number])
        for number in new.tolist():
            if home := homes.get(groups[number]):
                keys[number] = home[min(home, key=SPLITS.index)]

        notes = []
        divided = sum(len(home) > 1 for home in homes.values())
        if divided and examples.where("given_split", "")[rows].all():
            notes.append(
                f"{divided:,} of the groups lie in several splits, as this root placed their "
                "images before it knew of them, so scores may be too high. No image was moved for "
                "that; a new --root places whole groups."
            )
        return self._set_column(examples, "placed_by", keys), notes

    def _duplicate_clusters(self, examples: Examples) -> Iterator[list[int]]:
        """Yields each cluster of near-duplicates as a list of image numbers."""
        if not self._links:
            return
        numbers = np.unique(self._links)
        clusters = _connected_components(np.array(self._links), len(self._earlier))[numbers]
        labels = examples.coded("label").codes[self._listing.images.rows]
        most = np.maximum(_FEW_COPIES, _MOST_OF_A_CLASS * np.bincount(labels))
        both = clusters * len(most) + labels[numbers]
        _, kinds, counts = np.unique(both, return_inverse=True, return_counts=True)
        is_kept = ~np.isin(clusters, clusters[counts[kinds] > most[labels[numbers]]])
        members = collections.defaultdict(list)
        for picture, number in np.stack([clusters, numbers], 1)[is_kept].tolist():
            members[picture].append(number)
        yield from (some for some in members.values() if 1 < len(some) < likeness.MOST_COPIES)

    def _join_near_duplicates(self, examples: Examples) -> tuple[Examples, list[str]]:
        """Gives each cluster of near-duplicates the group and split key of one of its members.

        A member that has a group is preferred, and then one that was in the previous dataset.
        """
        if not (clusters := list(self._duplicate_clusters(examples))):
            return examples, []
        numbers = np.concatenate(clusters)
        files = examples.take(self._listing.images.rows[numbers])
        file_of = dict(zip(numbers.tolist(), files, strict=True))
        key_of = dict(zip(numbers.tolist(), splits.keys(files), strict=True))
        known = numbers[self._earlier[numbers] >= 0]
        name_of = dict(
            zip(known.tolist(), self._previous_rows(known).values("copy_group"), strict=True)
        )

        names, groups, keys = {}, {}, {}
        for members in clusters:
            first = min(members, key=lambda n: (not file_of[n].group, n not in name_of, n))
            name = name_of.get(first) or file_of[first].id
            for number in members:
                names[number] = name
                if not file_of[number].group:
                    groups[number] = file_of[first].group or name
                    if key_of[number] != splits.NEVER_TESTED:
                        keys[number] = key_of[first]
        for column, texts in (("copy_group", names), ("group", groups), ("placed_by", keys)):
            examples = self._set_column(examples, column, texts)
        note = (
            f"{len(numbers):,} images have a copy among them. The copies of each picture "
            "count as one, and stay in one split unless the source parts them."
        )
        return examples, [note]
