"""Computes backbone features as a job with one task per shard. It needs no TensorFlow."""

import json
import secrets
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from shardline import storage
from shardline.base import machine, progress
from shardline.datasets import jobs, stored_images
from shardline.datasets.dataset import Dataset
from shardline.inference.extractor import Extractor, in_batches
from shardline.records import layout
from shardline.records.datasets import Shard
from shardline.records.features import FeatureLayout
from shardline.records.models import ResizeMode
from shardline.registry.features import Batch, FeatureStore
from shardline.registry.models import BACKBONE_FILE
from shardline.settings import Settings
from shardline.table import columnar
from shardline.table.examples import Examples

_loaded: dict[str, Extractor] = {}
"""The extractor that this process's tasks share, keyed by their job's folder."""
_loading = threading.Lock()


@dataclass(frozen=True)
class Job:
    """A job that computes features.

    Its folder holds the backbone, and for each task a file that names a shard and the ids to take
    from it.
    """

    kind: ClassVar[str] = "features"

    root: str
    folder: str
    key: str
    resize_mode: ResizeMode
    layout: FeatureLayout
    bar: str
    tasks: int
    images: int
    threads: int = 0
    most_threads: int = sys.maxsize
    """Threads per process are unlimited, because LiteRT releases the GIL."""

    @property
    def places(self) -> tuple[str, ...]:
        """The locations that workers must reach: only the root, not the source."""
        return (self.root,)

    def with_threads(self, threads: int) -> Self:
        """Returns the job with this many threads for each task."""
        return replace(self, threads=threads)

    def file(self, name: str) -> str:
        """Returns the path of a file in the job's folder."""
        return storage.join(self.root, self.folder, name)

    def run(self, task: int) -> None:
        """Computes one task's features, and saves them as it goes, so that a kill loses little."""
        shard, ids = json.loads(storage.read(self.file(f"{task}.json")))
        stored = stored_images.from_shard(self.root, Shard.model_validate(shard), set(ids))
        batches = in_batches(self._extractor(), stored, self.resize_mode, self.threads)
        results = ((columnar.parse_ids(done), np.stack(rows)) for done, rows in batches)
        with progress.Bar(self.bar) as bar:
            for done, _ in FeatureStore(self.root, self.key, self.layout).saving(results):
                bar.advance(len(done))

    def _extractor(self) -> Extractor:
        with _loading:
            if self.folder not in _loaded:
                _loaded.clear()
                content = storage.read(self.file(BACKBONE_FILE))
                _loaded[self.folder] = Extractor(content, self.resize_mode, self.layout)
            return _loaded[self.folder]


def add(
    extractor: Extractor, key: str, dataset: Dataset, images: Examples, settings: Settings
) -> Iterable[Batch]:
    """Runs the job under its own progress bar. It returns no batches, as the job saves them."""
    with progress.Bar("Features", len(images)) as bar:
        run(extractor, key, dataset, images, settings, bar.name)
    return ()


def run(
    extractor: Extractor, key: str, dataset: Dataset, images: Examples, settings: Settings, bar: str
) -> None:
    """Runs the job where `beam.runner` says, and waits. Features go to the store named `key`."""
    wanted = stored_images.by_shard(dataset, images)
    folder, tasks = f"work/{secrets.token_hex(8)}", len(images.coded("shard").counts())
    job = Job(
        dataset.root, folder, key, extractor.resize_mode, extractor.layout, bar, tasks, len(images)
    )

    def write_task(numbered: tuple[int, tuple[Shard, set[str]]]) -> None:
        task, (shard, ids) = numbered
        storage.write(
            job.file(f"{task}.json"), json.dumps([shard.model_dump(), sorted(ids)]).encode()
        )

    try:
        list(machine.in_threads(write_task, enumerate(wanted), 8))
        if jobs.stays_here(job, settings):
            _loaded[folder] = extractor
        else:
            storage.write(job.file(BACKBONE_FILE), extractor.content)
        jobs.run(job, settings)
    finally:
        _loaded.pop(folder, None)
        layout.clear(dataset.root, folder)
