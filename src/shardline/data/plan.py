"""Decides which shards a dataset can keep, and what goes into each one that must be written."""

import collections
import heapq
import math
from dataclasses import dataclass, field

from shardline import machine, storage
from shardline.data import shards
from shardline.data.entry import SPLITS, Entry
from shardline.data.preprocessing import Preprocessing
from shardline.data.shards import Line, Shard
from shardline.errors import ShardlineError

TARGET_BYTES = 100_000_000
_MOST_RECORDS = 50_000
"""Bounds the work lost with a killed job, and a worker's memory, when images are tiny."""
_PARALLEL_SHARDS = {"train": 8, "validation": 2, "test": 2}
_FEWEST_RECORDS = 16
_SKEW = 0.25
"""A class may take this much more of a new shard than it has of the whole split."""


@dataclass(slots=True)
class Stored:
    """A record that exists, and can be copied instead of decoded."""

    shard: str
    offset: int
    size: int


@dataclass
class Inventory:
    """What the root already holds of the wanted images."""

    whole: dict[Shard, list[Entry]] = field(default_factory=dict)
    """Shards in which every record is still exact."""
    damaged: list[list[Entry]] = field(default_factory=list)
    """The contents of shards that would be exact if their file were whole."""
    stored: dict[str, Stored] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """For every image that has been through the decoder: why it failed, or the empty string."""
    pixels: dict[str, int] = field(default_factory=dict)
    """The number of pixels in each shard."""


def take_inventory(
    root: str,
    preprocessing: Preprocessing,
    images: dict[str, Entry],
    conflicts: set[str],
    numbers: dict[str, int],
    preferred: list[str],
) -> Inventory:
    """Reads the receipts, and copies what they know into `images`.

    Where shards overlap, the first in `preferred` wins, and then the newest.
    """
    inventory = Inventory()
    claimed = set(conflicts)

    def is_exact(line: Line) -> bool:
        image = images.get(line.id)
        return (
            image is not None
            and line.id not in claimed
            and (line.path, line.label, line.split) == (image.path, image.label, image.split)
            and line.number == numbers.get(line.label)
        )

    paths = _committed(root, preprocessing, preferred)
    receipts = machine.in_threads(lambda path: _lines(root, path), paths, 2)
    for path, lines in zip(paths, receipts, strict=True):
        for line in lines:
            if image := images.get(line.id):
                inventory.problems.setdefault(image.id, line.problem)
                image.width, image.height, image.phash = line.width, line.height, line.phash
        held = [line for line in lines if line.size]
        exact = bool(held) and all(map(is_exact, held))
        if not exact and all(line.id in inventory.stored or line.id not in images for line in held):
            continue
        shard = shards.describe(path, held)
        damaged = shards.damage(root, shard)
        if exact and (not damaged or path in preferred):
            contents = [images[line.id] for line in held]
            claimed.update(image.id for image in contents)
            if damaged:
                inventory.damaged.append(contents)
            else:
                inventory.whole[shard] = contents
                inventory.pixels[path] = sum(line.pixels for line in held)
        for line in () if damaged else held:
            if (image := images.get(line.id)) and line.id not in inventory.stored:
                inventory.stored[image.id] = Stored(path, line.offset, line.size)
    return inventory


def _committed(root: str, preprocessing: Preprocessing, preferred: list[str]) -> list[str]:
    folder = shards.folder(preprocessing)
    written = {
        f"{folder}/{file.name.removesuffix(shards.RECEIPT_SUFFIX)}{shards.SUFFIX}": file.modified
        for file in storage.walk(storage.join(root, folder))
        if file.name.endswith(shards.RECEIPT_SUFFIX)
    }
    others = sorted(written, key=lambda path: (-written[path], path))
    return [path for path in dict.fromkeys([*preferred, *others]) if path in written]


def _lines(root: str, path: str) -> list[Line]:
    try:
        return shards.read_receipt(root, path)
    except (FileNotFoundError, ShardlineError):  # Its images are then decoded again.
        return []


def deal(
    images: list[Entry], inventory: Inventory, preprocessing: Preprocessing
) -> list[list[Entry]]:
    """The contents of the shards to write. Kept shards that it merges leave `inventory.whole`."""
    # Writing the same records in the same order restores the file for older datasets too.
    tasks = list(inventory.damaged)
    placed = {image.id for group in (*tasks, *inventory.whole.values()) for image in group}
    for split in SPLITS:
        members = [image for image in images if image.split == split]
        if loose := [image for image in members if image.id not in placed]:
            target = _records_per_shard(members, preprocessing)
            _absorb(loose, members, inventory, target)
            tasks += _mix(loose, max(1, round(len(loose) / target)))
    return tasks


def _records_per_shard(members: list[Entry], preprocessing: Preprocessing) -> int:
    resized = 0.4 * preprocessing.short_side**2  # About 2.4 bits per pixel of a 4:3 photo.
    record_bytes = 300 + sum(min(image.size, resized) for image in members) / len(members)
    parallel = max(_FEWEST_RECORDS, math.ceil(len(members) / _PARALLEL_SHARDS[members[0].split]))
    return max(1, min(int(TARGET_BYTES / record_bytes), parallel, _MOST_RECORDS))


def _absorb(loose: list[Entry], members: list[Entry], inventory: Inventory, target: int) -> None:
    """Adds kept shards to `loose`, smallest first, until it is neither tiny nor one-sided.

    Small shards are always taken, so a split has at most one, which grows from night to night.
    """
    overall = collections.Counter(image.label for image in members)
    counts = collections.Counter(image.label for image in loose)
    kept = [(s.records, s.path, s) for s in inventory.whole if s.split == members[0].split]
    heapq.heapify(kept)
    while kept:
        skew = max(n / len(loose) - overall[label] / len(members) for label, n in counts.items())
        if len(loose) >= _FEWEST_RECORDS and kept[0][0] >= target / 2 and skew <= _SKEW:
            return
        contents = inventory.whole.pop(heapq.heappop(kept)[2])
        loose += contents
        counts.update(image.label for image in contents)


def _mix(images: list[Entry], count: int) -> list[list[Entry]]:
    """Deals each class evenly over the shards. Ids are hashes, so their order is a shuffle."""
    images.sort(key=lambda image: (image.label, image.id))
    return [sorted(images[start::count], key=lambda image: image.id) for start in range(count)]
