"""The work of a sharding job: one task writes one shard. Only paths travel; pixels stay here."""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from shardline import storage, tasks
from shardline.base import machine, progress
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.datasets.shards import ShardIndexRow
from shardline.imaging import decoding, libraries, plain_files
from shardline.records import store
from shardline.records.base import Stored
from shardline.records.datasets import Preprocessing, Shard, TaskName
from shardline.storage import local, tfrecord
from shardline.table.examples import Example, Examples

BAR = "Shard"

_WORTH_PROCESSES = 5_000
"""Fewer images are done by the time that a process has started and caught up."""
_SMALL_FILE_BYTES = 200_000
_CHUNK_BYTES = 1_000_000


class ClassList(Stored):
    """A job's classes. They are a file, so that the job's graph does not grow with them."""

    classes: list[str]


class TaskResult(Stored):
    """What a task wrote."""

    shard: str
    decoded: int
    unavailable: dict[str, str]
    """By id, why each image that vanished or changed since the scan could not be read."""


@dataclass(frozen=True)
class Job:
    """Its folder holds the classes, and each task's examples and result.

    An example with a `shard` is copied from there, at its `offset`; any other is decoded. One that
    is `rejected` is decoded for the verdict alone.
    """

    kind: ClassVar[str] = "shard"

    root: str
    base: str
    preprocessing: Preprocessing
    folder: str
    """Relative to the root."""
    tasks: int
    images: int
    bytes: int = 0
    task: TaskName = "single_label"
    budget_bytes: int = 0
    threads: int = 0
    """Per task; 0 uses every core of the worker."""
    restores: tuple[str, ...] = ()
    """The damaged shards that its first tasks write again."""

    def file(self, name: str) -> str:
        """The path of one of its files, relative to the root."""
        return f"{self.folder}/{name}"

    @property
    def places(self) -> tuple[str, ...]:
        """The folders that its workers must reach."""
        return self.root, self.base

    @property
    def most_threads(self) -> int:
        """The codecs release the GIL, but the Python between them does not."""
        if self.images < _WORTH_PROCESSES:
            return sys.maxsize
        return 1 if self.bytes < _SMALL_FILE_BYTES * self.images else 8

    def with_threads(self, threads: int) -> Self:
        """For each task."""
        return replace(self, threads=threads)

    def run(self, task: int) -> None:
        """Writes the shard of a task's examples, and then the task's result."""
        libraries.claim_process()
        machine.keep_freed_memory()
        examples = list(Examples.read(self.root, self.file(f"{task}.parquet")))
        classes = store.read(self.root, self.file("classes.json"), ClassList).classes
        damaged = self.restores[task] if task < len(self.restores) else ""
        result = write_shard(examples, classes, self, damaged)
        store.write(self.root, self.file(f"{task}.json"), result)


def write_shard(
    examples: list[Example], classes: list[str], job: Job, damaged: str = ""
) -> TaskResult:
    """Reads, decodes and writes at once, in bounded memory.

    Datasets name a shard by its bytes, and a stored one may hold small JPEG files whole. So a
    `damaged` one gets their metadata back, but only if that makes it the very same file.
    """
    if damaged and (result := _write(examples, classes, job, damaged)).shard == damaged:
        return result
    return _write(examples, classes, job)


def _write(
    examples: list[Example], classes: list[str], job: Job, with_metadata_as: str = ""
) -> TaskResult:
    numbers = {name: number for number, name in enumerate(classes)}
    unavailable: dict[str, str] = {}

    def fetch(example: Example) -> bytes | None:
        if example.shard:
            return storage.read(storage.join(job.root, example.shard), example.offset, example.size)
        try:
            return example.read_original(job.base, job.root)
        except ConnectionError:  # An outage says nothing about the file.
            raise
        except OSError as error:
            # Kept out of the receipt: it is no verdict on the content, so the next job tries again.
            unavailable[example.id] = str(error.strerror)
            return None

    def own_file(example: Example) -> str | None:
        return None if example.shard or example.offset >= 0 else example.file(job.base, job.root)

    def convert(
        files: list[tuple[Example, bytes | None]],
    ) -> list[tuple[ShardIndexRow, bytes | None]]:
        """A stage at a time, since decoding drives all other code out of the processor's cache."""
        at_hand = [(example, data) for example, data in files if data is not None]
        images = [_stored_form(*file, job, bool(with_metadata_as)) for file in at_hand]
        return [
            _with_record(example, image, numbers, job)
            for (example, _), image in zip(at_hand, images, strict=True)
        ]

    threads = job.threads or machine.cores()
    typical = sum(example.size for example in examples) // len(examples)
    held = max(typical, job.preprocessing.short_side**2 // 4)  # A tiny file may have many pixels.
    chunk = max(1, min(64, _CHUNK_BYTES // held))
    if storage.is_remote(job.root) or storage.is_remote(examples[0].file(job.base, "")):
        fetched = machine.in_threads(fetch, examples, machine.REMOTE_THREADS)
        chunks = machine.batched(zip(examples, fetched, strict=True), chunk)
        results = machine.in_threads(convert, chunks, threads)
    else:
        ahead = machine.batched(local.reading_ahead(examples, own_file), chunk)
        results = machine.in_threads(
            lambda some: convert([(example, fetch(example)) for example in some]), ahead, threads
        )

    with progress.Bar(BAR) as bar:
        contents = bar.track(itertools.chain.from_iterable(results))
        path = shards.write(job.root, job.preprocessing, contents, only_as=with_metadata_as)
    decoded = sum(not example.shard for example in examples) - len(unavailable)
    return TaskResult(shard=path, decoded=decoded, unavailable=unavailable)


def index_row(example: Example, record: tfrecord.ImageRecord, size: int) -> ShardIndexRow:
    """For an image that is stored as this record, for a model whose input has this side."""
    # As the feed caches it, which enlarges an image that is smaller than the model's input.
    scale = max(1, size / min(record.width, record.height))
    pixels = round(record.width * record.height * scale**2)
    measures = (example.width, example.height, example.phash, pixels)
    return ShardIndexRow(
        example.id,
        example.path,
        example.label,
        shards.number_of(record.labels),
        example.split,
        *measures,
    )


class _Problem(NamedTuple):
    reason: str
    needed_bytes: int


_Image = tfrecord.ImageRecord | decoding.Prepared | _Problem


def _stored_form(example: Example, data: bytes, job: Job, keeps_metadata: bool) -> _Image:
    if example.shard:
        record = tfrecord.parse_framed(data)
        if keeps_metadata:
            return record
        return record._replace(encoded=plain_files.without_metadata(record.encoded))
    try:
        prepared = decoding.prepare(data, job.preprocessing, job.budget_bytes)
    except decoding.UnreadableImage as error:
        return _Problem(str(error), error.needed if isinstance(error, decoding.OverBudget) else 0)
    if keeps_metadata and prepared.encoded == plain_files.without_metadata(data):
        return prepared._replace(encoded=data)
    return prepared


def _with_record(
    example: Example, image: _Image, numbers: Mapping[str, int], job: Job
) -> tuple[ShardIndexRow, bytes | None]:
    names, bits = tuple(tasks.named(job.task).names(example.label)), 0
    class_numbers = (-1,) if example.outcome else tuple(numbers[name] for name in names)
    if isinstance(image, _Problem):
        number = shards.number_of(class_numbers)
        row = ShardIndexRow(example.id, example.path, example.label, number, example.split)
        return row._replace(problem=image.reason, needed_bytes=image.needed_bytes), None
    if isinstance(image, decoding.Prepared):
        bits = image.bits
        example = example._replace(
            width=image.original_width, height=image.original_height, phash=image.phash
        )
    stored = image.encoded, image.format, image.height, image.width
    record = tfrecord.ImageRecord(*stored, class_numbers, names, example.path, example.id)
    row = index_row(example, record, job.preprocessing.image_size)._replace(bits=bits)
    return row, None if example.outcome else tfrecord.serialize(record)


def restore_shard(dataset: Dataset, shard: Shard) -> bool:
    """False if the source no longer has all of its images."""
    originals = [example._replace(shard="", outcome="") for example in _examples(dataset, shard)]
    root, base = dataset.root, dataset.manifest.base
    if not all(storage.exists(file) for file in {image.file(base, root) for image in originals}):
        return False
    job = Job(root, base, dataset.preprocessing, "", 1, len(originals), task=dataset.manifest.task)
    write_shard(originals, dataset.classes, job, shard.path)
    return not shards.damage(root, shard)


def restore_shard_index(dataset: Dataset, shard: Shard) -> None:
    """The shard's own file must be whole."""
    size = dataset.preprocessing.image_size
    pairs = zip(_examples(dataset, shard), shards.read(dataset.root, shard), strict=True)
    contents = ((index_row(e, r, size), tfrecord.serialize(r)) for e, r in pairs)
    shards.write(dataset.root, dataset.preprocessing, contents)


def _examples(dataset: Dataset, shard: Shard) -> list[Example]:
    """In the order of the shard's records."""
    index = dataset.index()
    return sorted(index.take(index.where("shard", shard.path)), key=lambda example: example.id)
