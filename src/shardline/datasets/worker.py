"""The shard job, in which each task writes one shard. Workers are sent paths, never pixels."""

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
"""The fewest images for which more processes are worth their start-up time."""
_SMALL_FILE_BYTES = 200_000
_CHUNK_BYTES = 1_000_000


class ClassList(Stored):
    """A job's classes, stored in a file so that the Beam graph does not grow with them."""

    classes: list[str]


class TaskResult(Stored):
    """What a task wrote."""

    shard: str
    decoded: int
    unavailable: dict[str, str]
    """By id, why each image that vanished or changed since the scan could not be read."""


@dataclass(frozen=True)
class Job:
    """The shard job. Its folder holds the classes, and each task's examples and result.

    An example with a `shard` is copied from that shard, at its `offset`; any other is decoded. One
    that is `rejected` is decoded only to find out whether it is readable, and is not stored.
    """

    kind: ClassVar[str] = "shard"

    root: str
    base: str
    preprocessing: Preprocessing
    folder: str
    """The job's work folder, relative to the root."""
    tasks: int
    images: int
    bytes: int = 0
    task: TaskName = "single_label"
    budget_bytes: int = 0
    threads: int = 0
    """The number of threads per task; 0 uses every core of the worker."""
    restores: tuple[str, ...] = ()
    """The paths of the damaged shards that the first tasks rewrite, one per task."""

    def file(self, name: str) -> str:
        """Returns the path of a file in the job's folder, relative to the root."""
        return f"{self.folder}/{name}"

    @property
    def places(self) -> tuple[str, ...]:
        """The folders that the job's workers must be able to access."""
        return self.root, self.base

    @property
    def most_threads(self) -> int:
        """The most threads that one process should run.

        The codecs release the GIL, but the Python code between them does not, so many small files
        need a process per core.
        """
        if self.images < _WORTH_PROCESSES:
            return sys.maxsize
        return 1 if self.bytes < _SMALL_FILE_BYTES * self.images else 8

    def with_threads(self, threads: int) -> Self:
        """Returns a copy of the job that uses this many threads for each task."""
        return replace(self, threads=threads)

    def run(self, task: int) -> None:
        """Writes the shard of a task's examples, and then the task's result."""
        libraries.claim_process()
        machine.keep_freed_memory(largest_mb=8)
        examples = list(Examples.read(self.root, self.file(f"{task}.parquet")))
        classes = store.read(self.root, self.file("classes.json"), ClassList).classes
        damaged = self.restores[task] if task < len(self.restores) else ""
        result = write_shard(examples, classes, self, damaged)
        store.write(self.root, self.file(f"{task}.json"), result)


def write_shard(
    examples: list[Example], classes: list[str], job: Job, damaged: str = ""
) -> TaskResult:
    """Writes one shard, overlapping reading, decoding and writing in bounded memory.

    `damaged` is the path of a shard to restore. Datasets name a shard by its bytes, and a stored
    shard may hold small JPEG files with their metadata. So a restored shard keeps that metadata,
    but only if this reproduces the very same file.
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
            # The content may be fine. Keep it out of the shard index, so the next job retries.
            unavailable[example.id] = str(error.strerror)
            return None

    def own_file(example: Example) -> str | None:
        return None if example.shard or example.offset >= 0 else example.file(job.base, job.root)

    def convert(
        files: list[tuple[Example, bytes | None]],
    ) -> list[tuple[ShardIndexRow, bytes | None]]:
        """Converts a chunk of files to index rows and records.

        All are decoded first, because decoding evicts other code from the CPU cache.
        """
        available = [(example, data) for example, data in files if data is not None]
        images = [_stored_form(*file, job, bool(with_metadata_as)) for file in available]
        return [
            _with_record(example, image, numbers, job)
            for (example, _), image in zip(available, images, strict=True)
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
    """Returns the shard index row for an image's record. `size` is the model's input side."""
    # Count pixels as the training feed caches them: it enlarges images below the input size.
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
    """Rewrites a damaged shard from the source's images, and returns whether it is now intact.

    It returns False if the source no longer has all of the shard's images.
    """
    originals = [
        example._replace(shard="", outcome="") for example in _shard_examples(dataset, shard)
    ]
    root, base = dataset.root, dataset.manifest.base
    if not all(storage.exists(file) for file in {image.file(base, root) for image in originals}):
        return False
    job = Job(root, base, dataset.preprocessing, "", 1, len(originals), task=dataset.manifest.task)
    write_shard(originals, dataset.classes, job, shard.path)
    return not shards.damage(root, shard)


def restore_shard_index(dataset: Dataset, shard: Shard) -> None:
    """Rebuilds a shard's index from the shard's own file, which must be intact."""
    size = dataset.preprocessing.image_size
    pairs = zip(_shard_examples(dataset, shard), shards.read(dataset.root, shard), strict=True)
    contents = ((index_row(e, r, size), tfrecord.serialize(r)) for e, r in pairs)
    shards.write(dataset.root, dataset.preprocessing, contents)


def _shard_examples(dataset: Dataset, shard: Shard) -> list[Example]:
    """Returns the dataset's index rows for a shard, in the order of the shard's records."""
    index = dataset.index()
    return sorted(index.take(index.where("shard", shard.path)), key=lambda example: example.id)
