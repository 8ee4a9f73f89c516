"""What a scan made of a source, to be said before the long work."""

from collections.abc import Iterator

import numpy as np

from shardline.datasets import checks
from shardline.datasets.listing import Listing
from shardline.records.answers import Overview
from shardline.records.datasets import SPLITS, Split
from shardline.sources.columnar import Rows

_CLASSES, _REASONS = 20, 4


def given_class_counts(listing: Listing) -> dict[Split, dict[str, int]]:
    """The images of each class in the training split, and in those that the source holds out."""
    examples, rows = listing.examples, listing.images.usable_rows()
    members = {
        s: examples.where("split" if s == "train" else "given_split", s)[rows] for s in SPLITS
    }
    labels = examples.coded("label")
    return {
        s: listing.task.class_counts(labels.counts(rows[chosen])) for s, chosen in members.items()
    }


def of(listing: Listing) -> Overview:
    """Its counts add up to the files that were found."""
    examples, rows = listing.examples, listing.images.usable_rows()
    counts = listing.task.class_counts(examples.coded("label").counts(rows))
    in_split = {split: rows[examples.where("split", split)[rows]] for split in SPLITS}
    left_out = checks.reasons(examples, ~examples.where("outcome", ""))
    left_out["label conflict"] = len(listing.images.rows_of(listing.images.is_conflicted))
    left_out["duplicate"] = len(examples) - len(rows) - left_out.total()
    return Overview(
        source=listing.source,
        layout=listing.layout,
        task=listing.task.name,
        classes=list(counts),
        class_counts=counts,
        splits={split: len(members) for split, members in in_split.items()},
        splits_from={
            split: _origin(listing, split, members) for split, members in in_split.items()
        },
        found=len(examples),
        left_out=dict((+left_out).most_common()),
        notes=listing.notes,
    )


def _origin(listing: Listing, split: Split, rows: Rows) -> str:
    examples = listing.examples
    is_given = examples.where("given_split", split)[rows]
    if len(rows) and is_given.all():
        return "as given"
    by = "drawn by group" if np.any(~examples.where("group", "")[rows]) else "drawn by content"
    if is_given.any():
        return f"{is_given.sum():,} as given, the rest {by}"
    return (
        f"{by} from the given train" if examples.where("given_split", "train")[rows].any() else by
    )


def lines(overview: Overview) -> Iterator[tuple[str, str]]:
    """Each with its title."""

    def first(counts: list[tuple[str, int]], most: int) -> str:
        more = f" and {len(counts) - most:,} more" if len(counts) > most else ""
        return ", ".join(f"{name} ({count:,})" for name, count in counts[:most]) + more

    several = "; any number of labels per image" if overview.task == "multi_label" else ""
    images = sum(overview.splits.values())
    yield "Source", f"{images:,} images; {overview.layout}{several}"
    largest = sorted(overview.class_counts.items(), key=lambda item: -item[1])
    yield "Classes", f"{len(largest):,}: {first(largest, _CLASSES)}"
    origins = overview.splits_from
    sizes = {split: f"{count:,} {split}" for split, count in overview.splits.items()}
    if len(set(origins.values())) == 1:
        yield "Splits", f"{', '.join(sizes.values())}; {origins['train']}"
    else:
        yield "Splits", ", ".join(f"{size} ({origins[split]})" for split, size in sizes.items())
    if overview.left_out:
        yield "Left out", first(list(overview.left_out.items()), _REASONS)
