"""Turns a listing into a dataset's index, in which every file has its outcome."""

import numpy as np
import pyarrow.compute as pc

from shardline.datasets import dataset, images
from shardline.datasets.dataset import Dataset
from shardline.datasets.images import Images
from shardline.datasets.inventory import Inventory
from shardline.datasets.listing import Listing
from shardline.datasets.plan import Plan
from shardline.records.base import now
from shardline.records.datasets import OUTCOMES, SPLITS, Counts, Manifest, Preprocessing
from shardline.sources.columnar import Coded, Rows
from shardline.sources.example import IN_ROOT, Example
from shardline.sources.examples import Examples


def with_unreadable_rejected(
    examples: Examples, found: Images, problems: dict[int, str]
) -> Examples:
    """Rejects every copy of the images that have a problem, which are given by number."""
    is_bad = np.zeros(len(found), bool)
    is_bad[list(problems)] = True
    rows = found.rows_of(is_bad)
    reasons = [f"unreadable: {problems[number]}" for number in found.of_row[rows].tolist()]
    return examples.settled(rows, "rejected", reasons)


def completed(examples: Examples, found: Images, inventory: Inventory, plan: Plan) -> Examples:
    """Settles what is not yet: label conflicts, then duplicates, and the rest is written."""
    is_open = examples.where("outcome", "")
    conflicted = found.rows_of(found.is_conflicted)
    conflicted = conflicted[is_open[conflicted]]
    reasons = _conflicts(list(examples.take(conflicted)))
    examples = examples.settled(conflicted, "rejected", reasons)

    is_open[conflicted] = False
    written = found.rows[is_open[found.rows]]
    is_open[written] = False
    copies = np.flatnonzero(is_open)
    kept = examples.only().take(found.rows[found.of_row[copies]]).values("path")
    examples = examples.settled(copies, "duplicate", [f"same image as {path}" for path in kept])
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
    return [f"label conflict: same image as {other.path} ({other.label})" for other in others]


def in_path_order(examples: Examples) -> Rows:
    """The rows in the order that people expect them in. The sort is stable."""
    return np.asarray(pc.sort_indices(examples.columns["path"])).view(np.int64)


def stage(
    root: str,
    listing: Listing,
    examples: Examples,
    classes: list[str],
    plan: Plan,
    preprocessing: Preprocessing,
) -> Dataset:
    """Writes a `completed` index, and returns the dataset that it belongs to."""
    written = listing.images.rows[examples.where("outcome", "written")[listing.images.rows]]
    outcomes, labels = examples.coded("outcome").counts(), examples.coded("label")
    per_class = {
        s: listing.task.class_counts(labels.counts(written[examples.where("split", s)[written]]))
        for s in SPLITS
    }
    locations = examples.coded("location").counts(written)
    manifest = Manifest(
        task=listing.task.name,
        classes=classes,
        preprocessing=preprocessing,
        pixel_format=listing.pixel_format,
        source=listing.source,
        base=listing.base,
        content=images.key(examples, written),
        knows_copies=True,
        unpacked=sorted(
            p.removeprefix(IN_ROOT).decode() for p in locations if p.startswith(IN_ROOT)
        ),
        counts=Counts(found=len(examples), **{str(n): outcomes.get(n, 0) for n in OUTCOMES}),
        class_counts={s: [per_class[s].get(name, 0) for name in classes] for s in SPLITS},
        pixels={
            split: sum(kept.pixels for shard, kept in plan.kept.items() if shard.split == split)
            for split in SPLITS
        },
        shards=sorted(plan.kept, key=lambda shard: (SPLITS.index(shard.split), shard.path)),
        id="",
        created=now(),
    )
    return dataset.stage(root, manifest, examples.encode(in_path_order(examples)))
