"""What the user should know about a dataset: what was left out, what is suspect, what changed."""

import collections
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardline.data import near_duplicates
from shardline.data.dataset import Dataset
from shardline.data.entry import Entry
from shardline.data.listing import Listing
from shardline.errors import ShardlineError, some

FEW_TEST_IMAGES = 10
CHANGES = ("added", "removed", "relabelled", "renamed", "moved")
COLUMNS = ("finding", "path", "label", "split", "detail")


@dataclass
class Findings:
    written: list[Entry]
    left_out: dict[str, list[Entry]]
    """By outcome."""
    near_duplicates: list[tuple[Entry, Entry]]
    """A held-out image, and the one in another split that it looks the same as."""
    few_test_images: dict[str, int]
    untrained: list[str]
    similar_labels: list[list[str]]
    previous: str | None = None
    changes: dict[str, list[tuple[Entry, str]]] = field(default_factory=dict)
    """By kind: each image, and what it was before."""
    notes: list[str] = field(default_factory=list)

    def rows(self) -> Iterator[tuple[str, ...]]:
        for outcome, entries in self.left_out.items():
            yield from ((outcome, e.path, e.label, e.split, e.reason) for e in entries)
        for image, other in self.near_duplicates:
            detail = f"looks like {other.path} ({other.split})"
            yield "near duplicate", image.path, image.label, image.split, detail
        for name, count in self.few_test_images.items():
            yield "few test images", "", name, "test", str(count)
        yield from (("no training images", "", name, "train", "") for name in self.untrained)
        yield from (
            ("similar labels", "", first, "", some(rest)) for first, *rest in self.similar_labels
        )
        for kind, changed in self.changes.items():
            yield from (
                (kind, e.path, e.label, e.split, was and f"was {was}") for e, was in changed
            )


def collect(dataset: Dataset, listing: Listing, previous: Dataset | None) -> Findings:
    by_outcome: dict[str, list[Entry]] = {
        "rejected": [],
        "duplicate": [],
        "ignored": [],
        "written": [],
    }
    for entry in listing.entries:
        by_outcome[entry.outcome].append(entry)
    written = by_outcome.pop("written")
    counts = {
        split: dict(zip(dataset.classes, numbers, strict=True))
        for split, numbers in dataset.manifest["class_counts"].items()
    }
    spellings = collections.defaultdict(list)
    for name in dataset.classes:
        spellings[re.sub(r"[\s_]+", "", name.casefold())].append(name)
    found = Findings(
        written,
        by_outcome,
        _across_splits(written),
        {name: count for name, count in counts["test"].items() if count < FEW_TEST_IMAGES},
        [name for name, count in counts["train"].items() if not count],
        [names for names in spellings.values() if len(names) > 1],
    )
    if previous:
        # A damaged index must not block the very command that replaces it.
        with contextlib.suppress(FileNotFoundError, ShardlineError):
            found.changes, found.previous = _changes(written, previous), previous.id
    found.notes = [*listing.notes, *_notes(found)]
    return found


def _across_splits(written: list[Entry]) -> list[tuple[Entry, Entry]]:
    pairs = []
    for split, others in (("test", ("train", "validation")), ("validation", ("train",))):
        held_out = [image for image in written if image.split == split]
        rest = [image for image in written if image.split in others]
        matches = near_duplicates.find([e.phash for e in held_out], [e.phash for e in rest])
        pairs += [(held_out[query], rest[reference]) for query, reference in matches.items()]
    return pairs


def _changes(written: list[Entry], previous: Dataset) -> dict[str, list[tuple[Entry, str]]]:
    changes: dict[str, list[tuple[Entry, str]]] = {kind: [] for kind in CHANGES}
    unseen = {image.id: image for image in written}
    for before in (entry for entry in previous.index() if entry.outcome == "written"):
        if (now := unseen.pop(before.id, None)) is None:
            changes["removed"].append((before, ""))
            continue
        if now.label != before.label:
            changes["relabelled"].append((now, before.label))
        elif now.path != before.path:
            changes["renamed"].append((now, before.path))
        if now.split != before.split:
            changes["moved"].append((now, before.split))
    changes["added"] = [(image, "") for image in unseen.values()]
    return changes


def _notes(found: Findings) -> Iterator[str]:
    for names in found.similar_labels[:5]:
        yield f"Separate classes that differ only by case or spacing: {some(names)}."
    if found.untrained:
        yield f"No training images for {some(found.untrained)}."
    if found.few_test_images:
        yield f"Fewer than {FEW_TEST_IMAGES} test images for {some(found.few_test_images)}."
    if count := len(found.near_duplicates):
        yield f"{count:,} held-out images look the same as one in another split."
    if moved := found.changes.get("moved"):
        yield f"{len(moved):,} images moved to another split since the previous dataset."
