"""A scan's listing: every file of a source, identified by its content and placed in a split."""

import contextlib
import hashlib
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardline import storage, tasks
from shardline.base import limits, machine, progress
from shardline.base.errors import DamagedError, InputError
from shardline.datasets import checks, decisions, labelling, project, relatives, scans, splits
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.records import keys, layout, roots, store
from shardline.records.answers import Overview
from shardline.records.datasets import (
    SPLITS,
    ListingHeader,
    Manifest,
    PixelFormat,
    Preprocessing,
    Reading,
    Split,
)
from shardline.records.reviews import DecisionCounts, ImageDecision, Project
from shardline.settings import Data
from shardline.sources import reading
from shardline.sources.found import Found
from shardline.storage import local
from shardline.table import columnar, filenames
from shardline.table.columnar import Coded, Digests, Rows
from shardline.table.examples import IN_ROOT, UNREADABLE, Example, Examples, content_id
from shardline.table.forgotten import Forgotten
from shardline.table.images import Images
from shardline.tasks.task import Task

_MOST_FILES_FOR_PRIVACY = 10_000

_NOT_AN_IMAGE = b"\xff" * 16

_CLASSES, _REASONS = 20, 4


@dataclass(frozen=True)
class Listing:
    """The result of a scan, which the scan step passes to the shard step."""

    source: str
    base: str
    notes: list[str]
    examples: Examples
    images: Images
    layout: str
    task: Task
    pixel_format: PixelFormat | None
    """The pixel format that an earlier dataset detected. A scan decodes no image to find it."""
    is_for_training: bool = True
    state: str = ""
    """A digest of the source's file names and versions, from `Found.state`. Not stored."""
    decisions: DecisionCounts | None = None
    taken_over: frozenset[str] = frozenset()
    """The images that `decisions.taken_over` finds, here or in the last dataset. Not stored."""
    reading: Reading | None = None

    def preprocessing(self, settings: Data) -> Preprocessing:
        """Returns the preprocessing with which the images are to be stored."""
        return Preprocessing.from_settings(settings, self.pixel_format)

    def commit(self, root: str) -> str:
        """Stores the listing in the root, and returns its id."""
        table = self.examples.encode()
        header = ListingHeader(
            source=self.source,
            base=self.base,
            notes=self.notes,
            layout=self.layout,
            task=self.task.name,
            pixel_format=self.pixel_format,
            decisions=self.decisions,
            reading=self.reading,
        )
        id = _id(header, table)
        storage.write(storage.join(root, "scans", id, "listing.parquet"), table)
        store.write(root, f"scans/{id}/scan.json", header)
        return id


def scan(
    source: str,
    root: str,
    settings: Data,
    previous: Manifest | None = None,
    scratch: str = "",
    log: Decisions | None = None,
    normal: str = "",
) -> Listing:
    """Lists a source and applies the root's review decisions.

    Raises InputError if the source could not train a classifier. The task and pixel format that the
    root's `previous` dataset found for the same source carry over. If `scratch` is given, anything
    that has to be written goes there instead of into the root. `normal` is `review.normal`.
    """
    earlier = previous if previous and previous.source == source else None
    log = log or Decisions(root)
    standing, taken = log.standing, set[str]()
    if standing and previous:
        with contextlib.suppress(DamagedError):  # A damaged dataset must not block a new scan.
            taken = decisions.taken_over(standing, Dataset(root, previous).index())
    forgotten = Forgotten.read(root)
    decided = {id: d for id, d in standing.items() if id not in taken and id not in forgotten}
    listing = from_found(
        source,
        _read(source, root, settings, scratch, log.project, decided, normal, earlier),
        scratch or root,
        settings,
        earlier,
        decided,
        normal=normal,
        forgotten=forgotten,
    )
    if decided:
        taken |= decisions.taken_over(decided, listing.examples)
    return replace(listing, taken_over=frozenset(taken))


def _read(
    source: str,
    root: str,
    settings: Data,
    scratch: str,
    started: Project | None,
    decided: Mapping[str, ImageDecision],
    normal: str,
    earlier: Manifest | None,
) -> Found:
    """Reads a source, which has no labels of its own if the root's project started from it."""
    if not (started and source in started.folders):
        return reading.read(source, root, settings, scratch, normal, earlier)
    if len({name for one in decided.values() for name in one.labels or ()}) < 2:
        review = shlex.join(["shardline", "review", source, "--root", root])
        raise InputError(f"{source} has no labels of two classes yet. Label some with `{review}`.")
    found = reading.without_labels(source, root, settings)
    examples = assign_ids(found.examples, found.base, scratch or root, Forgotten.read(root))
    return project.as_source(found, examples, started, decided)


def for_testing(source: str, root: str, settings: Data, scratch: str, normal: str = "") -> Listing:
    """Lists a source like `scan`, but puts every image in the test split and allows one class."""
    found = reading.read(source, root, settings, scratch, normal)
    all_test = Coded(np.zeros(len(found.examples), np.int8), ["test"])
    found = found.having(found.examples.with_column("split", all_test))
    kept_as_given = settings.model_copy(update={"ignore_splits": False})
    forgotten = Forgotten.read(root)
    return from_found(
        source, found, scratch, kept_as_given, is_for_training=False, forgotten=forgotten
    )


def from_found(
    source: str,
    found: Found,
    root: str,
    settings: Data,
    earlier: Manifest | None = None,
    decided: Mapping[str, ImageDecision] = {},
    is_for_training: bool = True,
    normal: str = "",
    forgotten: Forgotten | None = None,
) -> Listing:
    """Builds a listing from the files found in any kind of source: labels, ids, groups, splits."""
    was_multi_label = earlier is not None and tasks.named(earlier.task).is_multi_label
    found, task = labelling.apply_label_settings(found, settings, was_multi_label)
    base, layout, notes, examples = found.base, found.layout, found.notes, found.examples
    state, how = found.state, found.reading
    del found  # Its columns are about to be replaced, and are large.
    count, examples = len(examples), assign_ids(examples, base, root, forgotten)
    if count := count - len(examples):
        notes = [*notes, f"{count:,} files are not read, because `shardline forget` erased them."]
    if settings.ignore_splits:
        examples = examples.with_column("split", Coded(np.zeros(len(examples), np.int8), [""]))
    examples = examples.with_column("given_split", examples.coded("split"))
    images = Images.among(examples)
    if task.is_multi_label and images.is_conflicted.any():
        examples = labelling.with_copies_merged(examples, images, task)
        images = Images.among(examples)
    examples, scan_notes = scans.with_patients(examples, base, root, settings)
    notes = [*notes, *scan_notes]
    examples, group_notes = relatives.infer_groups(examples, settings)
    reviewed = None
    if decided:  # After grouping, which depends on what most of the source's file names share.
        examples, reviewed, decision_notes = decisions.apply_decisions(
            decided, examples, task, settings
        )
        notes, images = [*notes, *decision_notes], Images.among(examples)
    examples, split_notes = splits.assign_splits(examples, images, settings)
    checks.require_some(examples, images.usable_rows(), source)
    if not is_for_training:
        return Listing(source, base, notes, examples, images, layout, task, None, False)
    checks.require_trainable(examples, images.usable_rows(), task, source, normal)
    files = earlier.pixel_format if earlier else None
    counts = task.class_counts(examples.coded("label").counts(images.usable_rows()))
    notes = [*notes, *group_notes, *split_notes, *labelling.notes(counts, images)]
    return Listing(
        source,
        base,
        notes,
        examples,
        images,
        layout,
        task,
        files,
        state=state,
        decisions=reviewed,
        reading=how,
    )


def read_stored(root: str, id: str) -> tuple[ListingHeader, bytes]:
    """Returns a stored listing's header and table bytes, after checking them against its id."""
    header = store.read(root, f"scans/{id}/scan.json", ListingHeader)
    table = store.read_bytes(root, file := f"scans/{id}/listing.parquet")
    if _id(header, table) != id:
        raise DamagedError(root, file, "does not match its header")
    return header, table


def delete(root: str, id: str) -> None:
    """Deletes a stored listing. Its header goes first, and is marked as pruned until the end."""
    header, marker = (storage.join(root, "scans", id, n) for n in ("scan.json", layout.PRUNED))
    if storage.exists(header):
        storage.move(header, marker)
    layout.delete(root, [f"scans/{id}/listing.parquet"])
    layout.clear(root, f"scans/{id}")


def load(root: str, id: str) -> Listing:
    """Loads a listing that `Listing.commit` stored."""
    header, table = read_stored(root, id)
    examples = Examples.read(root, f"scans/{id}/listing.parquet", table)
    del table
    return Listing(
        header.source,
        header.base,
        header.notes,
        examples,
        Images.among(examples),
        header.layout,
        tasks.named(header.task),
        header.pixel_format,
        decisions=header.decisions,
        reading=header.reading,
    )


def _id(header: ListingHeader, table: bytes) -> str:
    # Without defaults, so that a new field changes no id.
    values = header.model_dump(exclude={"format"}, exclude_defaults=True)
    return keys.digest(values, hashlib.sha256(table).hexdigest())


def assign_ids(
    examples: Examples, base: str, root: str, forgotten: Forgotten | None = None
) -> Examples:
    """Returns the examples with each image's id filled in, from the cache or by reading the file.

    A file that is not an image is ignored, and one that cannot be read is rejected. The rows of
    `forgotten` images, by default the root's, are removed.
    """
    forgotten = Forgotten.read(root) if forgotten is None else forgotten
    return forgotten.removed_from(_with_ids(examples, base, root))


def _with_ids(examples: Examples, base: str, root: str) -> Examples:
    match_privacy(root, examples, base)  # Before even the file names are written to the root.
    large = np.flatnonzero(
        examples.where("outcome", "") & (examples.numbers("size") > limits.FILE_BYTES)
    )
    large = large[np.array([file.must_be_image() for file in examples.take(large)], bool)]
    sizes = examples.numbers("size")[large].tolist()
    examples = examples.with_outcome(
        large, "rejected", [f"{UNREADABLE}: {limits.too_big(n)}" for n in sizes]
    )

    stamps = examples.digests("stamp")
    wanted = np.flatnonzero(examples.where("outcome", "") & (stamps != b""))
    if not len(wanted):
        return examples.without("stamp")
    known, their_ids = _read_id_cache(root, base)
    found = np.append(their_ids, b"")[columnar.positions(known, stamps[wanted])]
    del known, their_ids
    problems: dict[int, str] = {}
    if len(unknown := np.flatnonzero(found == b"")):
        found[unknown], problems = _read_ids(examples, wanted[unknown], base, root)
        _write_id_cache(root, base, stamps[wanted], found)

    others = wanted[found == _NOT_AN_IMAGE]
    ids = examples.digests("id").copy()
    ids[wanted], ids[others] = found, b""
    return (
        examples.without("stamp")
        .with_column("id", ids)
        .with_text("label", others, "")
        .with_text("split", others, "")
        .with_outcome(others, "ignored", "not an image")
        .with_outcome(np.array(list(problems), int), "rejected", list(problems.values()))
    )


def stamps_of(listing: Listing, root: str) -> Digests:
    """Returns, by image number, the cached stamp of a file that holds the image, or empty bytes.

    A stamp is a hash of a file's path and version. While it is unchanged, so is the file's id.
    """
    known, their_ids = _read_id_cache(root, listing.base)
    numbers, stamps = listing.images.find(their_ids), np.zeros(len(listing.images), "S16")
    stamps[numbers[numbers >= 0]] = known[numbers >= 0]
    return stamps


def _cache_file(base: str) -> str:
    return f"cache/ids-{keys.digest(base)}.parquet"


def _read_id_cache(root: str, base: str) -> tuple[Digests, Digests]:
    """Returns the id cache of a source folder: sorted stamps, and the image id for each."""
    with contextlib.suppress(DamagedError):  # Only a cache: without it, files are read again.
        table = store.read_table(root, _cache_file(base), ("stamp", "id"))
        stamps, ids = (columnar.digests(table[n].combine_chunks()) for n in ("stamp", "id"))
        return stamps, ids
    return np.empty(0, "S16"), np.empty(0, "S16")


def _write_id_cache(root: str, base: str, stamps: Digests, ids: Digests) -> None:
    order = columnar.sorting_order(stamps)
    columns = {"stamp": stamps[order], "id": ids[order]}
    store.write_table(
        root, _cache_file(base), pa.table({n: columnar.from_digests(v) for n, v in columns.items()})
    )


def _read_ids(
    examples: Examples, rows: Rows, base: str, root: str
) -> tuple[Digests, dict[int, str]]:
    """Reads these rows' files. Returns their ids and, by row, why any could not be read."""

    def read(file: Example) -> bytes | OSError:
        try:
            return _read_id(file, file.file(base, root))
        except ConnectionError:  # An outage says nothing about the file.
            raise
        except OSError as error:
            return error

    ids, problems, at = np.zeros(len(rows), "S16"), {}, 0
    with progress.Bar("Scan", len(rows), "files") as bar:
        for files in map(list, examples.batches(rows)):
            if storage.is_remote(files[0].file(base, root)):
                results = machine.in_threads(read, files, machine.REMOTE_THREADS)
            else:
                ahead = local.reading_ahead(files, lambda file: file.file(base, root))
                results = machine.in_threads_if_slow(read, ahead)
            for id in bar.track(results):
                if isinstance(id, OSError):
                    problems[int(rows[at])] = f"{UNREADABLE}: {id.strerror}"
                else:
                    ids[at] = id
                at += 1
    return ids, problems


def _read_id(example: Example, file: str) -> bytes:
    if not example.must_be_image():
        start = storage.read(file, 0, filenames.SIGNATURE_BYTES)
        if not filenames.starts_as_image(start):
            return _NOT_AN_IMAGE
        if example.size > limits.FILE_BYTES:
            raise OSError(0, limits.too_big(example.size))
    return bytes.fromhex(example.id or content_id(storage.read(file)))


def given_class_counts(listing: Listing) -> dict[Split, dict[str, int]]:
    """Counts images per class in the training split, and in held-out splits given by the source."""
    examples, rows = listing.examples, listing.images.usable_rows()
    members = {
        s: examples.where("split" if s == "train" else "given_split", s)[rows] for s in SPLITS
    }
    labels = examples.coded("label")
    return {
        s: listing.task.class_counts(labels.counts(rows[chosen])) for s, chosen in members.items()
    }


def overview(listing: Listing) -> Overview:
    """Returns a listing's classes, splits and left-out files. The counts add up to those found."""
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
    if listing.layout == project.LAYOUT:
        return "the test images are the queue's random sample"
    is_given = examples.where("given_split", split)[rows]
    if len(rows) and is_given.all():
        return "as given"
    by = "drawn by group" if np.any(~examples.where("group", "")[rows]) else "drawn by content"
    if is_given.any():
        return f"{is_given.sum():,} as given, the rest {by}"
    return (
        f"{by} from the given train" if examples.where("given_split", "train")[rows].any() else by
    )


def overview_lines(overview: Overview) -> Iterator[tuple[str, str]]:
    """Yields the lines that show an overview, as (title, text) pairs."""

    def first(counts: list[tuple[str, int]], most: int) -> str:
        more = f" and {len(counts) - most:,} more" if len(counts) > most else ""
        return ", ".join(f"{name} ({count:,})" for name, count in counts[:most]) + more

    several = (
        "; any number of labels per image" if tasks.named(overview.task).is_multi_label else ""
    )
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


def match_privacy(root: str, examples: Examples, base: str) -> None:
    """Restricts a local root's permissions to match those of a source's images and label files.

    If there are very many files, only an evenly spaced sample is checked.
    """
    if not os.path.exists(os.path.join(root, roots.MARKER_FILE)):  # A bucket, or a scratch folder.
        return
    rows = np.flatnonzero(
        examples.where("outcome", "") | examples.matching(filenames.TABLE_EXTENSION)
    )
    sample = examples.take(rows[:: max(1, math.ceil(len(rows) / _MOST_FILES_FOR_PRIVACY))])
    # For an unpacked image, check its path in the source, which leads through its archive.
    files = (
        storage.join(base, file.path)
        if file.location.startswith(IN_ROOT)
        else file.file(base, root)
        for file in sample
        if not (file.outcome and filenames.is_hidden(file.path))
    )
    roots.match_privacy(root, files)
