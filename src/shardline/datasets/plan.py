"""Decides which shards a dataset can keep, and what goes into each one that must be written."""

import math
from dataclasses import dataclass

import numpy as np

from shardline.datasets.images import Images
from shardline.datasets.inventory import Inventory, Kept
from shardline.records.datasets import SPLITS, Preprocessing, Shard, Split
from shardline.sources.columnar import Mask, Rows, narrow
from shardline.sources.examples import Examples

TARGET_BYTES = 100_000_000
_MOST_RECORDS = 50_000
"""Bounds the work lost with a killed job, and a worker's memory, when images are tiny."""
_PARALLEL_SHARDS = {"train": 8, "validation": 2, "test": 2}
_FEWEST_RECORDS = 16
_SKEW = 0.25
"""A class may take this much more of a new shard than it has of the whole split."""


@dataclass(frozen=True)
class Plan:
    """The shards that stay, and the images of each shard to write, in the order of its records."""

    kept: dict[Shard, Kept]
    to_write: list[Rows]


def make(
    examples: Examples,
    images: Images,
    is_wanted: Mask,
    kinds: Rows,
    inventory: Inventory,
    preprocessing: Preprocessing,
) -> Plan:
    """`is_wanted` and `kinds` are by image number. Images with one label have one kind, from 0."""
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
        for shard in _to_merge(loose, overall, candidates, kinds, target):
            is_loose[kept.pop(shard).images] = True
        numbers = narrow(np.flatnonzero(is_loose & is_member))
        to_write += _mixed(numbers, kinds, max(1, round(len(numbers) / target)))
    return Plan(kept, to_write)


def _records_per_shard(file_sizes: Rows, split: Split, preprocessing: Preprocessing) -> int:
    resized = 0.4 * preprocessing.short_side**2  # About 2.4 bits per pixel of a 4:3 photo.
    record_bytes = 300 + np.minimum(file_sizes, np.int32(resized)).mean()
    parallel = max(_FEWEST_RECORDS, math.ceil(len(file_sizes) / _PARALLEL_SHARDS[split]))
    return max(1, min(int(TARGET_BYTES / record_bytes), parallel, _MOST_RECORDS))


def _to_merge(
    loose: Rows, overall: Rows, kept: dict[Shard, Rows], kinds: Rows, target: int
) -> list[Shard]:
    """Kept shards to add to the loose images, smallest first, until neither tiny nor one-sided.

    Small shards are always taken, so a split has at most one, which grows from night to night.
    """
    counts, merged = np.bincount(loose, minlength=len(overall)), []
    for shard in sorted(kept, key=lambda shard: (shard.records, shard.path)):
        skew = (counts / counts.sum() - overall / overall.sum()).max()
        if counts.sum() >= _FEWEST_RECORDS and shard.records >= target / 2 and skew <= _SKEW:
            break
        counts += np.bincount(kinds[kept[shard]], minlength=len(overall))
        merged.append(shard)
    return merged


def _mixed(numbers: Rows, kinds: Rows, count: int) -> list[Rows]:
    """Spreads each class evenly over the shards. Ids are hashes, so their order is a shuffle."""
    by_class = numbers[np.argsort(kinds[numbers], stable=True)]
    return [np.sort(by_class[start::count]) for start in range(count)]
