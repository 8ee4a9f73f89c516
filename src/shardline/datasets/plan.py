"""Plans which shards to keep and which to write, and builds the dataset's index and manifest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.datasets.listing import Listing
from shardline.records.base import now
from shardline.records.datasets import (
    OUTCOMES,
    SPLITS,
    Counts,
    Manifest,
    Preprocessing,
    Shard,
    Split,
)
from shardline.table import columnar
from shardline.table import images as distinct
from shardline.table.columnar import Coded, Mask, Rows, narrow
from shardline.table.examples import IN_ROOT, LABEL_CONFLICT, UNREADABLE, Example, Examples
from shardline.table.images import Images
from shardline.tasks.task import Task

MEASURES = ("width", "height", "phash")
"""The columns of the examples that only decoding can fill."""

TARGET_BYTES = 100_000_000
_MOST_RECORDS = 50_000
"""Bounds the work lost with a killed job, and a worker's memory, when images are tiny."""
_PARALLEL_SHARDS = {"train": 8, "validation": 2, "test": 2}
_FEWEST_RECORDS = 16
_SKEW = 0.25
"""A class may take this much more of a new shard than it has of the whole split."""


class Kept(NamedTuple):
    """The image numbers and total pixels of a stored shard whose records are all up to date."""

    images: Rows
    pixels: int


class Inventory:
    """What the root's stored shards already hold of a listing's images.

    Its arrays are indexed by image number. If several shards hold an image, the first one added is
    used.
    """

    def __init__(
        self, root: str, examples: Examples, images: Images, class_numbers: Rows, sound: set[str]
    ) -> None:
        """Starts an empty inventory.

        `sound` is the set of shards known to be intact, which are not read again. Shards that pass
        their checksum are added to it.
        """
        self._root, self._images, self._class_numbers = root, images, class_numbers
        self._sound = sound
        self._damage: dict[Shard, str] = {}
        self._examples = examples.only("label", "split")
        self._is_claimed = images.is_conflicted.copy()
        self.whole: dict[Shard, Kept] = {}
        self.damaged: dict[str, Rows] = {}
        """By path, the images of each shard that is up to date but whose file is damaged."""
        self.is_judged = np.zeros(len(images), bool)
        """Whether an image has been through the decoder."""
        self.problems: dict[int, str] = {}
        """By image number, why decoding failed."""
        self.measures = {name: np.zeros(len(images), np.int64) for name in MEASURES}
        self.bits = np.zeros(len(images), np.int8)
        """The number of bits that each 16-bit file uses, where a shard index records it."""
        self.shard_paths = [""]
        self.copy_from = np.zeros(len(images), np.int32)
        """The index in `shard_paths` of a shard that holds the image's record; 0 if none does."""
        self.offsets = np.zeros(len(images), np.int64)
        self.sizes = np.zeros(len(images), np.int32)

    def add_stored(self, preprocessing: Preprocessing, preferred: list[str], budget: int) -> None:
        """Adds the shards in `preferred`, and then the others, newest first."""
        paths = _committed_paths(self._root, preprocessing, preferred)
        threads = 8 if storage.is_remote(self._root) else 2
        indexes = machine.in_threads(lambda at: self._read(at, at in preferred), paths, threads)
        for path, shard_index in zip(paths, indexes, strict=True):
            if shard_index is not None:
                numbers = self._images.find(columnar.ids_of(shard_index["id"]))
                self._add_decode_results(shard_index, numbers, budget)
                held = numbers[shard_index["size"].to_numpy() > 0]
                self._add_records(path, shards.stored_rows(shard_index), held, path in preferred)

    def _read(self, path: str, is_preferred: bool) -> pa.Table | None:
        """Reads a shard's index. A preferred shard is nearly always used, so it is checked now."""
        try:
            shard_index = shards.read_index(self._root, path)
        except DamagedError:  # Its images are then decoded again.
            return None
        if is_preferred and len(held := shards.stored_rows(shard_index)):
            self._is_damaged(shards.describe(path, held))
        return shard_index

    def _is_damaged(self, shard: Shard) -> bool:
        if shard not in self._damage:
            is_sound = shard.path in self._sound
            self._damage[shard] = shards.damage(self._root, shard, by_size_only=is_sound)
        return bool(self._damage[shard])

    def _add_decode_results(self, shard_index: pa.Table, numbers: Rows, budget: int) -> None:
        needed = shard_index["needed_bytes"].to_numpy()
        is_final = (needed == 0) | (needed > budget)
        problems = np.array(shard_index["problem"].to_pylist(), object)
        # A successful decode in any shard overrides a failure in another, as from a small budget.
        for at in np.flatnonzero((numbers >= 0) & is_final & (problems != "")):
            if not self.is_judged[numbers[at]]:
                self.problems[int(numbers[at])] = problems[at]
        is_good = (numbers >= 0) & (problems == "")
        for number in self.problems.keys() & set(numbers[is_good].tolist()):
            del self.problems[number]
        self.is_judged[numbers[(numbers >= 0) & is_final]] = True
        np.maximum.at(self.bits, numbers[is_good], np.int8(shard_index["bits"].to_numpy()[is_good]))
        for name, values in self.measures.items():
            values[numbers[is_good]] = shard_index[name].to_numpy()[is_good]

    def _add_records(self, path: str, held: pa.Table, numbers: Rows, is_preferred: bool) -> None:
        is_new = (numbers >= 0) & (self.copy_from[numbers] == 0)
        is_exact = self._is_exact(held, numbers)
        if not is_exact and not is_new.any():
            return
        shard = shards.describe(path, held)
        is_damaged = self._is_damaged(shard)
        if is_exact and (is_preferred or not is_damaged):
            self._is_claimed[numbers] = True
            if is_damaged:
                self.damaged[path] = numbers
            else:
                self.whole[shard] = Kept(
                    columnar.narrow(numbers), int(held["pixels"].to_numpy().sum())
                )
        if not is_damaged:
            self._sound.add(path)
            self.copy_from[numbers[is_new]] = len(self.shard_paths)
            self.offsets[numbers[is_new]] = held["offset"].to_numpy()[is_new]
            self.sizes[numbers[is_new]] = held["size"].to_numpy()[is_new]
            self.shard_paths.append(path)

    def _is_exact(self, held: pa.Table, numbers: Rows) -> bool:
        if not len(numbers) or (numbers < 0).any() or self._is_claimed[numbers].any():
            return False
        now = self._examples.take(self._images.rows[numbers])
        return np.array_equal(held["number"].to_numpy(), self._class_numbers[numbers]) and all(
            held[name].combine_chunks().equals(now.plain(name))
            for name in ("path", "label", "split")
        )


def _committed_paths(root: str, preprocessing: Preprocessing, preferred: list[str]) -> list[str]:
    folder = shards.folder(preprocessing)
    written = {
        f"{folder}/{file.name.removesuffix(shards.INDEX_SUFFIX)}{shards.SUFFIX}": file.modified
        for file in storage.walk(storage.join(root, folder))
        if file.name.endswith(shards.INDEX_SUFFIX)
    }
    others = sorted(written, key=lambda path: (-written[path], path))
    return [path for path in dict.fromkeys([*preferred, *others]) if path in written]


@dataclass(frozen=True)
class ShardPlan:
    """The shards to keep, and the image numbers of each shard to write, in record order."""

    kept: dict[Shard, Kept]
    to_write: list[Rows]


def make_plan(
    examples: Examples,
    images: Images,
    is_wanted: Mask,
    kinds: Rows,
    inventory: Inventory,
    preprocessing: Preprocessing,
) -> ShardPlan:
    """Plans which stored shards to keep, and distributes the other wanted images over new ones.

    `is_wanted` and `kinds` are indexed by image number. `kinds` numbers the distinct labels from 0,
    and is used to mix the classes evenly.
    """
    # Writing the same records in the same order restores a damaged file for older datasets too.
    kept, to_write = dict(inventory.whole), list(inventory.damaged.values())
    is_loose = is_wanted.copy()
    for placed in (*to_write, *(shard.images for shard in kept.values())):
        is_loose[placed] = False
    for split in SPLITS:
        is_member = is_wanted & examples.where("split", split)[images.rows]
        if not (is_loose & is_member).any():
            continue
        sizes = examples.numbers("size")[images.rows[is_member]]
        target = _records_per_shard(sizes, split, preprocessing)
        candidates = {shard: kept[shard].images for shard in kept if shard.split == split}
        loose, overall = kinds[is_loose & is_member], np.bincount(kinds[is_member])
        for shard in _shards_to_merge(loose, overall, candidates, kinds, target):
            is_loose[kept.pop(shard).images] = True
        numbers = narrow(np.flatnonzero(is_loose & is_member))
        to_write += _stratify(numbers, kinds, max(1, round(len(numbers) / target)))
    return ShardPlan(kept, to_write)


def _records_per_shard(file_sizes: Rows, split: Split, preprocessing: Preprocessing) -> int:
    resized = 0.4 * preprocessing.short_side**2  # About 2.4 bits per pixel of a 4:3 photo.
    record_bytes = 300 + np.minimum(file_sizes, np.int32(resized)).mean()
    parallel = max(_FEWEST_RECORDS, math.ceil(len(file_sizes) / _PARALLEL_SHARDS[split]))
    return max(1, min(int(TARGET_BYTES / record_bytes), parallel, _MOST_RECORDS))


def _shards_to_merge(
    loose: Rows, overall: Rows, kept: dict[Shard, Rows], kinds: Rows, target: int
) -> list[Shard]:
    """Returns the kept shards to rewrite together with the images that are in no shard yet.

    Shards are added, smallest first, until the images to write are neither too few nor skewed
    towards a class. Small shards are always merged, so a split has at most one, which grows from
    run to run. `loose` holds the kind of each image without a shard, and `overall` the split's
    images per kind.
    """
    counts, merged = np.bincount(loose, minlength=len(overall)), []
    for shard in sorted(kept, key=lambda shard: (shard.records, shard.path)):
        skew = (counts / counts.sum() - overall / overall.sum()).max()
        if counts.sum() >= _FEWEST_RECORDS and shard.records >= target / 2 and skew <= _SKEW:
            break
        counts += np.bincount(kinds[kept[shard]], minlength=len(overall))
        merged.append(shard)
    return merged


def _stratify(numbers: Rows, kinds: Rows, count: int) -> list[Rows]:
    """Spreads each class evenly over the shards. Ids are hashes, so their order is a shuffle."""
    by_class = numbers[np.argsort(kinds[numbers], stable=True)]
    return [np.sort(by_class[start::count]) for start in range(count)]


def with_unreadable_rejected(
    examples: Examples, found: Images, problems: dict[int, str]
) -> Examples:
    """Rejects every file of the images that cannot be read. `problems` is by image number."""
    is_bad = np.zeros(len(found), bool)
    is_bad[list(problems)] = True
    rows = found.rows_of(is_bad)
    reasons = [f"{UNREADABLE}: {problems[number]}" for number in found.of_row[rows].tolist()]
    return examples.with_outcome(rows, "rejected", reasons)


def completed_index(
    examples: Examples, found: Images, inventory: Inventory, plan: ShardPlan
) -> Examples:
    """Returns the dataset's index, in which every row has an outcome.

    Of the rows that had none, label conflicts are rejected, further files of the same image are
    duplicates, and the rest are written. Each written image also gets its shard and `MEASURES`.
    """
    is_open = examples.where("outcome", "")
    conflicted = found.rows_of(found.is_conflicted)
    conflicted = conflicted[is_open[conflicted]]
    reasons = _conflicts(list(examples.take(conflicted)))
    examples = examples.with_outcome(conflicted, "rejected", reasons)

    is_open[conflicted] = False
    written = found.rows[is_open[found.rows]]
    is_open[written] = False
    copies = np.flatnonzero(is_open)
    kept = examples.only().take(found.rows[found.of_row[copies]]).values("path")
    examples = examples.with_outcome(
        copies, "duplicate", [f"same image as {path}" for path in kept]
    )
    examples = examples.with_text("outcome", written, "written")

    in_shard = np.zeros(len(examples), np.int32)
    for code, shard in enumerate(plan.kept.values(), 1):
        in_shard[found.rows[shard.images]] = code
    examples = examples.with_column("shard", Coded(in_shard, ["", *(s.path for s in plan.kept)]))
    for name, values in inventory.measures.items():
        column = np.zeros(len(examples), np.int64)
        column[found.rows] = values
        examples = examples.with_column(name, column)
    return examples


def _conflicts(files: list[Example]) -> list[str]:
    first_by_label: dict[str, dict[str, Example]] = {}
    for file in files:
        first_by_label.setdefault(file.id, {}).setdefault(file.label, file)
    others = (next(o for o in first_by_label[f.id].values() if o.label != f.label) for f in files)
    return [f"{LABEL_CONFLICT}: same image as {other.path} ({other.label})" for other in others]


def in_path_order(examples: Examples) -> Rows:
    """Returns the row numbers sorted by path. The sort is stable."""
    return np.asarray(pc.sort_indices(examples.columns["path"])).view(np.int64)


def class_counts(
    index: Examples, written: Rows, task: Task, classes: list[str]
) -> dict[Split, list[int]]:
    """Returns `Manifest.class_counts` for an index, in which the rows `written` are in a shard."""
    labels = index.coded("label")
    counts = {
        s: task.class_counts(labels.counts(written[index.where("split", s)[written]]))
        for s in SPLITS
    }
    return {s: [counts[s].get(name, 0) for name in classes] for s in SPLITS}


def stage_dataset(
    root: str,
    listing: Listing,
    examples: Examples,
    classes: list[str],
    plan: ShardPlan,
    preprocessing: Preprocessing,
) -> Dataset:
    """Writes an index from `completed_index`, and returns its dataset, not yet committed."""
    written = listing.images.rows[examples.where("outcome", "written")[listing.images.rows]]
    outcomes = examples.coded("outcome").counts()
    locations = examples.coded("location").counts(written)
    manifest = Manifest(
        task=listing.task.name,
        classes=classes,
        preprocessing=preprocessing,
        pixel_format=listing.pixel_format,
        reading=listing.reading,
        source=listing.source,
        base=listing.base,
        content=distinct.key(examples, written),
        knows_copies=True,
        unpacked=sorted(
            p.removeprefix(IN_ROOT).decode()
            for p in locations
            if p.startswith(IN_ROOT + b"unpacked/")
        ),
        counts=Counts(found=len(examples), **{str(n): outcomes.get(n, 0) for n in OUTCOMES}),
        class_counts=class_counts(examples, written, listing.task, classes),
        pixels={
            split: sum(kept.pixels for shard, kept in plan.kept.items() if shard.split == split)
            for split in SPLITS
        },
        shards=sorted(plan.kept, key=lambda shard: (SPLITS.index(shard.split), shard.path)),
        id="",
        created=now(),
    )
    return datasets.stage(root, manifest, examples.encode(in_path_order(examples)))
