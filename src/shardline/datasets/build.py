"""Builds a dataset from a listing, decoding only the images that no earlier job has."""

import contextlib
import dataclasses
import io
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import ShardlineError
from shardline.datasets import checks, jobs, shards, worker
from shardline.datasets import plan as planning
from shardline.datasets.dataset import Dataset
from shardline.datasets.listing import Listing, stamps_of
from shardline.datasets.placing import Placing
from shardline.datasets.plan import Inventory
from shardline.imaging import colour, decoding, dicom
from shardline.records import layout, store
from shardline.records.datasets import FULL_DEPTH, PixelFormat, Preprocessing
from shardline.records.runs import DataflowJob
from shardline.settings import Data, Settings
from shardline.table import columnar, filenames
from shardline.table.columnar import Coded, Rows
from shardline.table.examples import LABEL_CONFLICT, Example, Examples
from shardline.tasks.task import Task

_MOST_ROUNDS = 10

_SAMPLE = 24
_NEVER_DEEP = r"\.(jpe?g|jfif|webp|gif|bmp|hei[cf]|avif)$"


@dataclass
class Work:
    """What the jobs for one dataset have done so far."""

    decoded: int = 0
    notes: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    sound: set[str] = field(default_factory=set)
    """The shards known to be intact: those just written, and those that passed their checksum."""
    dataflow: list[DataflowJob] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)
    """By id, why each image that vanished or changed since the scan could not be read."""


@dataclass(frozen=True)
class Round:
    """The plan for one round of building: what the root holds now, and what is still to write."""

    examples: Examples
    """The listing's examples, with the files that are known to be unreadable rejected."""
    classes: list[str]
    inventory: Inventory
    plan: planning.ShardPlan


@jobs.keeping_processes()
def build(
    listing: Listing, root: str, settings: Settings, previous: Dataset | None
) -> tuple[Dataset, Examples, Work]:
    """Builds a dataset, running shard jobs until every usable image is in a shard.

    Returns the dataset, which is still to be committed, its index, and what the jobs did.
    """
    work, listing = Work(), with_pixel_format(listing, root, settings.data)
    placing = Placing(listing, previous, settings.data)
    examples, placing_notes = placing.placed()
    listing = dataclasses.replace(listing, examples=examples)
    # A job writes wrong class numbers if a whole class turns out to be unreadable, and wrong splits
    # for near-duplicates that are not known yet. The next round corrects those records by copying.
    for _ in range(_MOST_ROUNDS):
        planned = plan_round(listing, root, settings, previous, work)
        bits = colour.depth_for(int(planned.inventory.bits.max(initial=0)))
        preprocessing = listing.preprocessing(settings.data)
        is_too_shallow = bits > (preprocessing.bit_depth or FULL_DEPTH)
        if is_too_shallow and settings.data.bit_depth == "auto":
            progress.say(f"Some images use {bits} bits, so all are scaled by that.")
            deeper = (listing.pixel_format or PixelFormat()).replace(bit_depth=bits)
            listing = dataclasses.replace(listing, pixel_format=deeper)
            continue
        if not planned.plan.to_write and placing.finds_new_copies(root, planned.inventory):
            examples, placing_notes = placing.placed()
            listing = dataclasses.replace(listing, examples=examples)
            continue
        if not planned.plan.to_write:
            work.notes += placing_notes
            work.notes += pixel_format_notes(
                listing.pixel_format, settings.data, planned.inventory.bits
            )
            examples = planning.completed_index(
                planned.examples, listing.images, planned.inventory, planned.plan
            )
            return (
                planning.stage_dataset(
                    root, listing, examples, planned.classes, planned.plan, preprocessing
                ),
                examples,
                work,
            )
        _run_job(listing, root, settings, planned, work)
        del planned
    raise ShardlineError(f"The shards in {root} keep changing. Is another job deleting them?")


def plan_round(
    listing: Listing, root: str, settings: Settings, previous: Dataset | None, work: Work
) -> Round:
    """Compares the listing with the root's shards, and plans which shards to keep and to write.

    Raises InputError if the images should not become a dataset, judging by those decoded so far.
    """
    images, preprocessing = listing.images, listing.preprocessing(settings.data)
    labels, task = listing.examples.coded("label"), listing.task
    preferred = work.shards[::-1] + [
        shard.path for shard in (previous.shards() if previous else ())
    ]
    classes = list(task.class_counts(labels.counts(images.usable_rows())))
    while True:
        class_numbers = _shard_index_numbers(labels, task, classes)[images.rows]
        inventory = Inventory(root, listing.examples, images, class_numbers, work.sound)
        inventory.add_stored(
            preprocessing, preferred, decoding.budget_in_bytes(settings.data.decode_memory_mb)
        )
        gone = images.find(columnar.parse_ids(list(work.unavailable))).tolist()
        problems = inventory.problems | dict(zip(gone, work.unavailable.values(), strict=True))
        is_wanted = ~images.is_conflicted
        is_wanted[list(problems)] = False
        rows = images.rows[is_wanted]
        if classes == (classes := list(task.class_counts(labels.counts(rows)))):
            break

    examples = planning.with_unreadable_rejected(listing.examples, images, problems)
    checks.require_few_rejected(examples, settings.data)
    checks.require_some(examples, rows, listing.source)
    if listing.is_for_training:
        checks.require_trainable(examples, rows, task, listing.source, settings.review.normal)
    kinds = labels.numbered(sorted(labels.counts(rows)))[images.rows]
    made = planning.make_plan(examples, images, is_wanted, kinds, inventory, preprocessing)
    # Images with conflicting labels are decoded too, so that an unreadable one is reported as such.
    is_unjudged = images.is_conflicted & ~inventory.is_judged
    is_unjudged[gone] = False
    to_judge = [np.flatnonzero(is_unjudged)] if is_unjudged.any() else []
    return Round(
        examples, classes, inventory, planning.ShardPlan(made.kept, made.to_write + to_judge)
    )


def _shard_index_numbers(labels: Coded, task: Task, classes: list[str]) -> Rows:
    """Returns, for each row, `shards.number_of` the class numbers that its record should hold."""
    numbers = {name: number for number, name in enumerate(classes)}
    each = [shards.number_of([numbers.get(n, -1) for n in task.names(v)]) for v in labels.values]
    return columnar.narrow(np.array(each))[labels.codes]


def _task_examples(listing: Listing, inventory: Inventory, numbers: Rows) -> Examples:
    examples = listing.examples.take(listing.images.rows[numbers])
    is_copied = inventory.copy_from[numbers] > 0
    for name, stored in (("offset", inventory.offsets), ("size", inventory.sizes)):
        examples = examples.with_column(
            name, np.where(is_copied, stored[numbers], examples.numbers(name))
        )
    for name, values in inventory.measures.items():
        examples = examples.with_column(name, values[numbers])
    examples = examples.with_column(
        "shard", Coded(inventory.copy_from[numbers], inventory.shard_paths)
    )
    conflicted = np.flatnonzero(listing.images.is_conflicted[numbers])
    return examples.with_outcome(conflicted, "rejected", LABEL_CONFLICT)


def _write_tasks(job: worker.Job, listing: Listing, planned: Round) -> None:
    stamps = stamps_of(listing, job.root)

    def write(task: int) -> None:
        numbers = planned.plan.to_write[task]
        examples = _task_examples(listing, planned.inventory, numbers)
        table = examples.with_column("stamp", stamps[numbers]).encode()
        storage.write(storage.join(job.root, job.file(f"{task}.parquet")), table)

    list(storage.overlapped(job.root, write, range(job.tasks)))


def _run_job(listing: Listing, root: str, settings: Settings, planned: Round, work: Work) -> None:
    to_write, sizes = planned.plan.to_write, listing.examples.numbers("size")
    job = worker.Job(
        root,
        listing.base,
        listing.preprocessing(settings.data),
        f"work/{secrets.token_hex(8)}",
        tasks=len(to_write),
        images=sum(map(len, to_write)),
        bytes=sum(int(sizes[listing.images.rows[numbers]].sum()) for numbers in to_write),
        task=listing.task.name,
        budget_bytes=decoding.budget_in_bytes(settings.data.decode_memory_mb),
        restores=tuple(planned.inventory.damaged),
    )

    def read_result(task: int) -> worker.TaskResult:
        return store.read(root, job.file(f"{task}.json"), worker.TaskResult)

    try:
        store.write(root, job.file("classes.json"), worker.ClassList(classes=planned.classes))
        _write_tasks(job, listing, planned)
        progress.Bar(worker.BAR, job.images)
        work.dataflow += jobs.run(job, settings)
        for result in machine.in_threads(read_result, range(job.tasks), 8):
            work.decoded += result.decoded
            work.shards.append(result.shard)
            work.sound.add(result.shard)
            work.unavailable |= result.unavailable
    finally:
        layout.clear(root, job.folder)


def with_pixel_format(listing: Listing, root: str, settings: Data) -> Listing:
    """Returns the listing with a pixel format, which is detected from a sample if it has none.

    Detection runs once per source. `build` raises the bit depth later if some image needs more.
    """
    if listing.pixel_format:
        return listing
    examples, rows = listing.examples, listing.images.rows  # In order of id, which is random.
    sample = examples.take(rows[~examples.matching(_NEVER_DEEP)[rows]][:_SAMPLE])

    def detect_format(file: Example) -> PixelFormat:
        with contextlib.suppress(Exception):  # Damage is reported when the shard job decodes it.
            return _pixel_format(file.read(listing.base, root), settings)
        return PixelFormat()

    seen = list(machine.in_threads(detect_format, sample, 4))
    found = PixelFormat(
        bit_depth=max((file.bit_depth or 0 for file in seen), default=0) or None,
        has_fourth_band=any(file.has_fourth_band for file in seen),
        has_pages=any(file.has_pages for file in seen) or None,
    )
    return dataclasses.replace(listing, pixel_format=found)


def _pixel_format(data: bytes, settings: Data) -> PixelFormat:
    if filenames.is_dicom(data):
        return PixelFormat(has_pages=dicom.frames(data) > 1)
    with Image.open(io.BytesIO(data), formats=("PNG", "TIFF", "PPM", "JPEG2000")) as image:
        found = PixelFormat(has_fourth_band=colour.has_fourth_band(image))
        found = found.replace(
            has_pages=image.format == "TIFF" and getattr(image, "is_animated", False)
        )
        if not colour.is_deep(image, data):
            return found
    measuring = Preprocessing.from_settings(Data(image_size=8, bit_depth=8))
    bits = decoding.prepare(
        data, measuring, decoding.budget_in_bytes(settings.decode_memory_mb)
    ).bits
    return found.replace(bit_depth=colour.depth_for(bits))


def pixel_format_notes(
    files: PixelFormat | None, settings: Data, bits: Rows | None = None
) -> Iterator[str]:
    """Yields notes for the user on how the files' bit depth and channels are read.

    `bits` holds the number of bits that each image uses, where that is known.
    """
    files, is_automatic = files or PixelFormat(), settings.bit_depth == "auto"
    if is_automatic and files.bit_depth not in (None, FULL_DEPTH):
        yield (
            f"The 16-bit files use {files.bit_depth} bits, and are scaled by that; "
            "data.bit_depth chooses."
        )
    if files.has_fourth_band:
        yield "The files have a fourth band that is not declared as transparency. It is left out."
    if files.has_pages:
        yield (
            "Some files hold several pages or frames, and only the first of each is read. To use "
            "the others, save each as a file."
        )
    if bits is None or not bits.any():
        return
    if clipped := (
        bits > (Preprocessing.from_settings(settings, files).bit_depth or FULL_DEPTH)
    ).sum():
        yield f"{clipped:,} images have values above data.bit_depth, which became white."
    if is_automatic and not files.bit_depth and (depth := colour.depth_for(bits.max())) < 14:
        yield (
            f"{(bits > 0).sum():,} 16-bit files use at most {depth} bits, and are stored dark. "
            f"data.bit_depth={depth} scales them by that."
        )
