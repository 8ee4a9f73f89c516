"""Settles each image's group and split, once its pixels and the root's last dataset are known.

Copies of one picture become one unit. A group that Shardline finds by itself moves no image that
the root has placed already: its new members join the old ones.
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
"""Wider than for hashes alone, since the pixels decide."""
_PAIRS_AT_ONCE = 8192
_FEW_COPIES, _MOST_OF_A_CLASS = 4, 1 / 3
"""More images than both are a kind that all look alike. As one unit they could not be split."""

Link = tuple[int, int]
"""The numbers of two images that show one picture."""


def _families(links: Rows, count: int) -> Rows:
    """For each of so many images, the lowest number that a chain of links leads to."""
    lowest = np.arange(count)
    while (lowest[links[:, 0]] != lowest[links[:, 1]]).any():
        np.minimum.at(lowest, lowest[links], lowest[links].min(1, keepdims=True))
        while (lowest != (lowest := lowest[lowest])).any():
            pass
    return lowest


class Placing:
    """Arrays are by image number."""

    def __init__(self, listing: Listing, previous: Dataset | None, settings: Data) -> None:
        self._listing, self._settings = listing, settings
        self._before = Examples.collect([])
        with contextlib.suppress(DamagedError):  # It must not block the command that replaces it.
            self._before = previous.images(*SPLITS) if previous else self._before
        self._before = self._before.only("id", "group", "split", "placed_by", "copy_group").by_id()
        self._earlier = columnar.positions(self._before.digests("id"), listing.images.ids)
        """Each image's row in `_before`, or -1."""
        self._was_searched = (self._earlier >= 0) & bool(
            previous and previous.manifest.knows_copies
        )
        self._links = list(self._known_links())

    def _were(self, column: str) -> Mask:
        """The images that had something in a column."""
        return np.append(~self._before.where(column, ""), False)[self._earlier]

    def _before_for(self, numbers: Rows) -> Examples:
        return self._before.take(self._earlier[numbers])

    def _known_links(self) -> Iterator[Link]:
        numbers, first = np.flatnonzero(self._were("copy_group")), dict[str, int]()
        names = self._before_for(numbers).values("copy_group")
        for number, name in zip(numbers.tolist(), names, strict=True):
            yield first.setdefault(name, number), number

    def finds_new_copies(self, root: str, inventory: Inventory) -> bool:
        """Among stored images, where one of a pair is new. It looks only once."""
        hashes = np.where(inventory.copy_from > 0, inventory.measures["phash"], 0)
        new = np.flatnonzero(~self._was_searched)
        self._was_searched[:] = True
        queries, others = likeness.close_pairs(hashes[new], hashes, _HASH_DISTANCE)
        ends = np.sort(np.stack([new[queries], others], 1))
        codes = np.unique(ends[ends[:, 0] != ends[:, 1]] @ [len(hashes), 1])
        proposed = np.stack(np.divmod(codes, len(hashes)), 1)
        # Pairs that share images come together, so that each image is decoded about once.
        proposed = proposed[
            np.argsort(_families(proposed, len(hashes))[proposed[:, 0]], stable=True)
        ]

        def outline(number: int) -> likeness.Grey:
            shard = inventory.shard_paths[inventory.copy_from[number]]
            place = int(inventory.offsets[number]), int(inventory.sizes[number])
            return likeness.outline(stored_images.record_at(root, shard, *place).encoded)

        threads = machine.REMOTE_THREADS if storage.is_remote(root) else machine.cores()
        known = len(self._links)
        for pairs in machine.batched(proposed.tolist(), _PAIRS_AT_ONCE):
            numbers = np.unique(pairs).tolist()
            drawn = dict(zip(numbers, machine.in_chunks(outline, numbers, threads, 8), strict=True))
            self._links += [(a, b) for a, b in pairs if likeness.is_same(drawn[a], drawn[b])]
        return len(self._links) > known

    def placed(self) -> tuple[Examples, list[str]]:
        """The listing's examples, given the copies that are known by now, and notes on that."""
        listing = self._listing
        examples, notes = self._kept_in_place(listing.examples)
        examples, on_copies = self._with_copies_joined(examples)
        if examples is listing.examples:
            return examples, []
        examples, _ = splits.assigned(examples, listing.images, self._settings)
        return examples, notes + on_copies

    def _with(self, examples: Examples, column: str, texts: dict[int, str]) -> Examples:
        """Sets a column in every file of these images."""
        if not texts:
            return examples
        images = self._listing.images
        rows = images.rows_of(np.isin(np.arange(len(images)), list(texts)))
        return examples.with_text(column, rows, [texts[n] for n in images.of_row[rows].tolist()])

    def _kept_in_place(self, examples: Examples) -> tuple[Examples, list[str]]:
        rows = self._listing.images.rows
        is_found = ~examples.where("placed_by", "", splits.NEVER_TESTED)[rows]
        stays = is_found & (self._earlier >= 0)
        if self._settings.group_column != "none":  # Also when its group or its copy has gone.
            stays |= self._were("placed_by") & examples.where("group", "")[rows]
        stays &= ~examples.where("placed_by", splits.NEVER_TESTED)[rows]
        if not stays.any():
            return examples, []
        old, new = np.flatnonzero(stays), np.flatnonzero(is_found & ~stays)
        before, groups = self._before_for(old), examples.coded("group").codes[rows]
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
        return self._with(examples, "placed_by", keys), notes

    def _pictures(self, examples: Examples) -> Iterator[list[int]]:
        """The numbers of the images that show each picture which has copies."""
        if not self._links:
            return
        numbers = np.unique(self._links)
        pictures = _families(np.array(self._links), len(self._earlier))[numbers]
        labels = examples.coded("label").codes[self._listing.images.rows]
        most = np.maximum(_FEW_COPIES, _MOST_OF_A_CLASS * np.bincount(labels))
        both = pictures * len(most) + labels[numbers]
        _, kinds, counts = np.unique(both, return_inverse=True, return_counts=True)
        is_kept = ~np.isin(pictures, pictures[counts[kinds] > most[labels[numbers]]])
        members = collections.defaultdict(list)
        for picture, number in np.stack([pictures, numbers], 1)[is_kept].tolist():
            members[picture].append(number)
        yield from (some for some in members.values() if 1 < len(some) < likeness.MOST_COPIES)

    def _with_copies_joined(self, examples: Examples) -> tuple[Examples, list[str]]:
        """They follow one of them: one with a group, or else one that has been placed before."""
        if not (pictures := list(self._pictures(examples))):
            return examples, []
        numbers = np.concatenate(pictures)
        files = examples.take(self._listing.images.rows[numbers])
        file_of = dict(zip(numbers.tolist(), files, strict=True))
        key_of = dict(zip(numbers.tolist(), splits.keys(files), strict=True))
        known = numbers[self._earlier[numbers] >= 0]
        name_of = dict(
            zip(known.tolist(), self._before_for(known).values("copy_group"), strict=True)
        )

        names, groups, keys = {}, {}, {}
        for members in pictures:
            first = min(members, key=lambda n: (not file_of[n].group, n not in name_of, n))
            name = name_of.get(first) or file_of[first].id
            for number in members:
                names[number] = name
                if not file_of[number].group:
                    groups[number] = file_of[first].group or name
                    if key_of[number] != splits.NEVER_TESTED:
                        keys[number] = key_of[first]
        for column, texts in (("copy_group", names), ("group", groups), ("placed_by", keys)):
            examples = self._with(examples, column, texts)
        note = (
            f"{len(numbers):,} images have a copy among them. The copies of each picture "
            "count as one, and stay in one split unless the source parts them."
        )
        return examples, [note]
