"""The data report: what was left out of a dataset, what is suspect, and what changed."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine, pages
from shardline.base.errors import DamagedError, first_few
from shardline.datasets import labelling, shards, stored_images
from shardline.datasets.dataset import Dataset
from shardline.datasets.plan import in_path_order
from shardline.records.datasets import SPLITS, Outcome
from shardline.records.runs import Change
from shardline.storage import tfrecord
from shardline.table import images as distinct
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import Example, Examples
from shardline.table.images import Images

FEW_TEST_IMAGES = 10
COLUMNS = ("finding", "path", "label", "split", "detail")

_LEFT_OUT: tuple[Outcome, ...] = ("rejected", "duplicate", "ignored")

_ROWS = 100
"""The most rows in each table of the report. The CSV has all rows."""
_SAMPLED_CLASSES, _SAMPLES, _PAIRS = 12, 8, 8


@dataclass(frozen=True)
class Selection:
    """Some examples, each with a detail: why it was left out, or its previous value."""

    examples: Examples
    details: list[str]

    def __len__(self) -> int:
        return len(self.examples)

    def first(self, count: int | None = None) -> Iterator[tuple[Example, str]]:
        """Yields the first `count` examples in path order, or all, each with its detail."""
        rows = in_path_order(self.examples)[:count]
        files = itertools.chain.from_iterable(self.examples.batches(rows))
        return zip(files, (self.details[row] for row in rows), strict=True)


@dataclass(frozen=True)
class Findings:
    """Everything that the data report and `findings.csv` point out."""

    left_out: dict[Outcome, Selection]
    near_duplicates: list[tuple[Example, Example]]
    """Pairs of a held-out image and its near-duplicate in another split."""
    few_test_images: dict[str, int]
    untrained: list[str]
    similar_labels: list[list[str]]
    source_notes: list[str]
    previous: str | None = None
    changes: dict[Change, Selection] = field(default_factory=dict)

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Yields the rows of `findings.csv`."""
        yield from rows_of(self.left_out)
        for image, other in self.near_duplicates:
            detail = f"looks like {other.path} ({other.split})"
            yield "near duplicate", image.path, image.label, image.split, detail
        for name, count in self.few_test_images.items():
            yield "few test images", "", name, "test", str(count)
        yield from (("no training images", "", name, "train", "") for name in self.untrained)
        for first, *rest in self.similar_labels:
            yield "similar labels", "", first, "", first_few(rest)
        for kind, changed in self.changes.items():
            for image, was in changed.first():
                yield kind, image.path, image.label, image.split, was and f"was {was}"

    @property
    def notes(self) -> list[str]:
        """The scan's notes and the main findings, as short messages for the user."""
        return [*self.source_notes, *self._own_notes()]

    def _own_notes(self) -> Iterator[str]:
        if self.untrained:
            yield f"No training images for {first_few(self.untrained)}."
        if self.few_test_images:
            yield f"Fewer than {FEW_TEST_IMAGES} test images for {first_few(self.few_test_images)}."
        if count := len(self.near_duplicates):
            yield f"{count:,} held-out images look the same as one in another split."
        if moved := self.changes.get("moved"):
            yield (
                f"{len(moved):,} images moved to another split since the previous dataset. The "
                "gate leaves out those that a model has seen."
            )


def left_out(index: Examples) -> dict[Outcome, Selection]:
    """Returns the files that were not written, by outcome, each with the reason."""
    by_outcome = {outcome: index.take(index.where("outcome", outcome)) for outcome in _LEFT_OUT}
    return {name: Selection(files, files.values("reason")) for name, files in by_outcome.items()}


def rows_of(files_left_out: dict[Outcome, Selection]) -> Iterator[tuple[str, ...]]:
    """Yields the rows of `findings.csv` for the files that were left out."""
    for outcome, files in files_left_out.items():
        yield from ((outcome, e.path, e.label, e.split, why) for e, why in files.first())


def collect(
    dataset: Dataset, index: Examples, notes: list[str], previous: Dataset | None
) -> Findings:
    """Returns a dataset's findings, with the changes since `previous`. `notes` are the scan's."""
    counts = {
        split: dict(zip(dataset.classes, numbers, strict=True))
        for split, numbers in dataset.manifest.class_counts.items()
    }
    changes = {}
    with contextlib.suppress(DamagedError):  # A damaged dataset must not block its replacement.
        changes = _changes(index, previous.index()) if previous else {}
    return Findings(
        left_out(index),
        _near_duplicates_across_splits(index),
        {name: count for name, count in counts["test"].items() if count < FEW_TEST_IMAGES},
        [name for name, count in counts["train"].items() if not count],
        labelling.lookalikes(dataset.classes),
        [*notes, *filter(None, [stored_images.blankness_note(dataset)])],
        previous.id if previous and changes else None,
        changes,
    )


def _near_duplicates_across_splits(index: Examples) -> list[tuple[Example, Example]]:
    copies = index.take(index.where("outcome", "written") & ~index.where("copy_group", ""))
    originals: dict[str, Example] = {}
    pairs = []
    for image in sorted(copies, key=lambda image: SPLITS.index(image.split or "train")):
        original = originals.setdefault(image.copy_group, image)
        if original.split != image.split:
            pairs.append((image, original))
    return pairs


def _changes(now: Examples, before: Examples) -> dict[Change, Selection]:
    new, old = Images.among(now), Images.among(before)
    places = old.find(new.ids)
    ours, theirs = new.rows[places >= 0], old.rows[places[places >= 0]]
    relabelled, moved = (distinct.differs(now, ours, before, theirs, n) for n in ("label", "split"))
    paths = now.columns["path"].take(ours), before.columns["path"].take(theirs)
    renamed = np.asarray(pc.not_equal(*paths)) & ~relabelled

    def without_detail(examples: Examples, rows: Rows) -> Selection:
        return Selection(examples.take(rows), [""] * len(rows))

    def with_earlier(name: str, changed: Mask) -> Selection:
        return Selection(now.take(ours[changed]), before.take(theirs[changed]).values(name))

    return {
        "added": without_detail(now, new.rows[places < 0]),
        "removed": without_detail(before, old.rows[new.find(old.ids) < 0]),
        "relabelled": with_earlier("label", relabelled),
        "renamed": with_earlier("path", renamed),
        "moved": with_earlier("split", moved),
    }


def render_report(dataset: Dataset, index: Examples, found: Findings) -> bytes:
    """Renders the data report as one self-contained HTML page."""
    # Samples come from one shard, which mixes the classes, so only one shard index is read.
    samples: dict[str, list[Example]] = collections.defaultdict(list)
    for image in index.take(index.where("shard", dataset.shards("train")[0].path)):
        for name in dataset.task.names(image.label):
            if len(samples[name]) < _SAMPLES:
                samples[name].append(image)
    shown = dict(sorted(samples.items())[:_SAMPLED_CLASSES])
    pairs = found.near_duplicates[:_PAIRS]
    counts, is_written = dataset.manifest.class_counts, index.where("outcome", "written")
    width, height, size = (index.numbers(name)[is_written] for name in ("width", "height", "size"))
    short_side = np.minimum(width, height)
    sizes = {"Short side": short_side, "Long side": np.maximum(width, height), "Bytes": size}
    return pages.render(
        "data.html",
        dataset=dataset,
        summary=dataset.summary(),
        found=found,
        most=_ROWS,
        few=FEW_TEST_IMAGES,
        classes=list(zip(dataset.classes, *(counts[split] for split in SPLITS), strict=True)),
        samples=shown,
        pairs=pairs,
        thumbnails=_thumbnails(dataset, list(itertools.chain(*shown.values(), *pairs))),
        sizes={name: np.percentile(values, [0, 5, 50, 95, 100]) for name, values in sizes.items()},
        enlarged=int((short_side < dataset.preprocessing.image_size).sum()),
    )


def _thumbnails(dataset: Dataset, images: list[Example]) -> dict[str, str]:
    ids = {image.id for image in images}

    @functools.cache
    def places(shard: str) -> dict[str, tuple[int, int]]:
        shard_index = shards.read_index(dataset.root, shard)
        rows = zip(
            *(shard_index[name].to_pylist() for name in ("id", "offset", "size")), strict=True
        )
        return {id: (offset, size) for id, offset, size in rows if id in ids}

    def thumbnail(job: tuple[Example, tuple[int, int]]) -> tuple[str, str]:
        image, place = job
        framed = storage.read(storage.join(dataset.root, image.shard), *place)
        return image.id, pages.thumbnail(tfrecord.parse_framed(framed).encoded)

    jobs = ((image, places(image.shard)[image.id]) for image in images)
    return dict(machine.in_threads(thumbnail, jobs, 8))
