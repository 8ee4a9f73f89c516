"""A dataset: an immutable version of the images, made visible by its manifest."""

import contextlib
import hashlib
from dataclasses import dataclass

from shardline import storage, tasks
from shardline.base.errors import DamagedError, InputError, MissingError
from shardline.records import keys, layout, logs, store
from shardline.records.datasets import SPLITS, Manifest, Preprocessing, Shard, Split
from shardline.records.logs import DatasetEntry
from shardline.records.runs import DatasetSummary
from shardline.table.examples import Examples
from shardline.tasks.answers import Targets
from shardline.tasks.task import Task

MANIFEST, INDEX = "manifest.json", "index.parquet"
_NOT_IN_ID = {"format", "id", "created"}


@dataclass(frozen=True)
class Dataset:
    """A manifest, and the root that its paths start from."""

    root: str
    manifest: Manifest

    @property
    def id(self) -> str:
        """A hash of the manifest and the index."""
        return self.manifest.id

    @property
    def classes(self) -> list[str]:
        """In label order."""
        return self.manifest.classes

    @property
    def preprocessing(self) -> Preprocessing:
        """How its images were stored."""
        return self.manifest.preprocessing

    @property
    def task(self) -> Task:
        """What its labels are."""
        return tasks.named(self.manifest.task)

    def targets(self, images: Examples) -> Targets:
        """The labels of some of its images, as a loss takes them."""
        return self.task.targets(images.coded("label"), self.classes)

    def shards(self, split: Split | None = None) -> list[Shard]:
        """Of one split, or of all."""
        return [shard for shard in self.manifest.shards if split in (None, shard.split)]

    def count(self, split: Split) -> int:
        """How many images a split has."""
        return sum(shard.records for shard in self.shards(split))

    def file(self, name: str) -> str:
        """The path of one of its files, relative to the root."""
        return f"datasets/{self.id}/{name}"

    def read_index(self) -> bytes:
        """The bytes of the index, once they and the manifest have been checked against the id."""
        index = store.read_bytes(self.root, self.file(INDEX))
        if _id(self.manifest, index) != self.id:
            raise DamagedError(self.root, self.file(INDEX), "does not match its manifest")
        return index

    def index(self) -> Examples:
        """A row for every file that the source had."""
        return Examples.read(self.root, self.file(INDEX), self.read_index())

    def images(self, *splits: Split) -> Examples:
        """The rows of the images that were written to these splits."""
        index = self.index()
        return index.take(index.where("outcome", "written") & index.where("split", *splits))

    def summary(self) -> DatasetSummary:
        """As commands show it."""
        return DatasetSummary(
            id=self.id,
            manifest=self.file(MANIFEST),
            index=self.file(INDEX),
            task=self.manifest.task,
            classes=self.classes,
            splits={split: self.count(split) for split in SPLITS},
            counts=self.manifest.counts,
        )

    def commit(self, accepted_at: int | None = None) -> None:
        """Makes it the root's newest dataset."""
        self.write_manifest()
        logs.datasets(self.root).append(DatasetEntry(dataset=self.id, accepted_at=accepted_at))

    def write_manifest(self) -> None:
        """An existing one keeps its manifest, if whole."""
        try:
            read(self.root, self.id)
        except DamagedError:
            store.write(self.root, self.file(MANIFEST), self.manifest, backup=True)


def stage(root: str, manifest: Manifest, index: bytes) -> Dataset:
    """Gives the manifest its id, and writes the index. The dataset exists once it is committed."""
    manifest = Manifest.model_validate(manifest.model_dump())  # Now every field counts as set.
    dataset = Dataset(root, manifest.replace(id=_id(manifest, index)))
    storage.write(storage.join(root, dataset.file(INDEX)), index)
    return dataset


def _id(manifest: Manifest, index: bytes) -> str:
    # Only the fields that the file has: one that a later release added was not hashed.
    values = manifest.model_dump(exclude=_NOT_IN_ID, exclude_unset=True)
    return keys.digest(values, hashlib.sha256(index).hexdigest())


def read(root: str, id: str) -> Dataset:
    """A dataset that should be there, by its whole id."""
    manifest = store.read(root, file := f"datasets/{id}/{MANIFEST}", Manifest)
    if manifest.id != id:
        raise DamagedError(root, file, f"is that of dataset {manifest.id}")
    return Dataset(root, manifest)


def find(root: str, id: str) -> Dataset | None:
    """`read`, for a dataset that may have been pruned."""
    with contextlib.suppress(MissingError):
        return read(root, id)
    return None


def previous(root: str) -> Dataset | None:
    """The newest dataset that is still there, for a job that is about to make the next."""
    entries = logs.datasets(root).newest_first()
    return next(filter(None, (find(root, entry.dataset) for entry in entries)), None)


def load(root: str, typed_id: str | None = None) -> Dataset:
    """The dataset that the user named, or else the newest."""
    if typed_id is not None:
        if dataset := find(root, layout.resolve_id(root, "dataset", typed_id)):
            return dataset
        raise layout.unknown_id(root, "dataset", typed_id)
    if entry := logs.datasets(root).last():
        return read(root, entry.dataset)
    raise InputError(f"There is no dataset in {root}. Make one with `shardline shard SOURCE`.")
