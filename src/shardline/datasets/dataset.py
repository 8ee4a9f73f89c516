"""A dataset: an immutable version of the images, made visible by its manifest."""

import contextlib
import hashlib
from dataclasses import dataclass

from shardline import storage, tasks
from shardline.base.errors import DamagedError, InputError, MissingError
from shardline.records import keys, layout, logs, store
from shardline.records.datasets import SPLITS, Manifest, Preprocessing, Replacement, Shard, Split
from shardline.records.logs import DatasetEntry
from shardline.records.runs import DatasetSummary
from shardline.table.examples import Examples
from shardline.tasks.answers import Targets
from shardline.tasks.task import Task

MANIFEST, INDEX = "manifest.json", "index.parquet"
_NOT_IN_ID = {"format", "id", "created", "reading"}


@dataclass(frozen=True)
class Dataset:
    """A dataset's manifest, and the root that its paths are relative to."""

    root: str
    manifest: Manifest

    @property
    def id(self) -> str:
        """A hash of the manifest and the index."""
        return self.manifest.id

    @property
    def classes(self) -> list[str]:
        """The class names, in label order."""
        return self.manifest.classes

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing with which the images were stored."""
        return self.manifest.preprocessing

    @property
    def task(self) -> Task:
        """The classification task: single-label or multi-label."""
        return tasks.named(self.manifest.task)

    def targets(self, images: Examples) -> Targets:
        """Returns the labels of some of the dataset's images, encoded as a loss takes them."""
        return self.task.targets(images.coded("label"), self.classes)

    def shards(self, split: Split | None = None) -> list[Shard]:
        """Returns the shards of one split, or by default of all splits."""
        return [shard for shard in self.manifest.shards if split in (None, shard.split)]

    def count(self, split: Split) -> int:
        """Returns the number of images in a split."""
        return sum(shard.records for shard in self.shards(split))

    def file(self, name: str) -> str:
        """Returns the path of one of the dataset's files, relative to the root."""
        return f"datasets/{self.id}/{name}"

    def read_index(self) -> bytes:
        """Returns the bytes of the index, after checking them and the manifest against the id."""
        index = store.read_bytes(self.root, self.file(INDEX))
        if _id(self.manifest, index) != self.id:
            raise DamagedError(self.root, self.file(INDEX), "does not match its manifest")
        return index

    def index(self) -> Examples:
        """Returns the index, which has a row for every file that the source had."""
        return Examples.read(self.root, self.file(INDEX), self.read_index())

    def images(self, *splits: Split) -> Examples:
        """Returns the index rows of the images that were written to these splits."""
        index = self.index()
        return index.take(index.where("outcome", "written") & index.where("split", *splits))

    def summary(self) -> DatasetSummary:
        """Returns the summary of the dataset that commands show."""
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
        """Writes the manifest, and logs this dataset as the root's newest.

        If a person accepted the change in the data, `accepted_at` is the number of the champion
        log's last entry at that time.
        """
        self.write_manifest()
        logs.datasets(self.root).append(DatasetEntry(dataset=self.id, accepted_at=accepted_at))

    def write_manifest(self) -> None:
        """Writes the manifest, unless the root already has an intact one for this id."""
        try:
            _read_own(self.root, self.id)
        except DamagedError:
            store.write(self.root, self.file(MANIFEST), self.manifest, backup=True)

    def replace_by(self, staged: "Dataset") -> None:
        """Commits a staged dataset in this one's place, so that this one's id leads to it."""
        staged.write_manifest()
        store.write(self.root, self.file(layout.REPLACED), Replacement(dataset=staged.id))
        for file in (store.backup_of(self.file(MANIFEST)), self.file(MANIFEST), self.file(INDEX)):
            storage.delete(storage.join(self.root, file))
        storage.delete_if_empty(storage.join(self.root, store.backup_of(self.file(""))))


def stage(root: str, manifest: Manifest, index: bytes) -> Dataset:
    """Gives the manifest its id, and writes the index. The dataset exists once it is committed."""
    manifest = Manifest.model_validate(manifest.model_dump())  # Now every field counts as set.
    dataset = Dataset(root, manifest.replace(id=_id(manifest, index)))
    storage.write(storage.join(root, dataset.file(INDEX)), index)
    return dataset


def _id(manifest: Manifest, index: bytes) -> str:
    # Hash only the fields in the stored file, so that a field added later changes no id.
    values = manifest.model_dump(exclude=_NOT_IN_ID, exclude_unset=True)
    return keys.digest(values, hashlib.sha256(index).hexdigest())


def read(root: str, id: str) -> Dataset:
    """Reads the dataset with this full id, or the one that erasing has replaced it with.

    Raises DamagedError if it is missing or damaged.
    """
    return _read_own(root, replacements(root, id)[-1])


def replacements(root: str, id: str) -> list[str]:
    """Returns this id, and then those of the datasets that have replaced it in turn."""
    ids = [id]
    while not storage.exists(storage.join(root, "datasets", ids[-1], MANIFEST)):
        found = store.read_if_present(root, f"datasets/{ids[-1]}/{layout.REPLACED}", Replacement)
        if not found:
            break
        ids.append(found.dataset)
    return ids


def shorten_replacements(root: str) -> None:
    """Makes each replaced dataset lead straight to the last of its replacements."""
    for id in layout.stored_ids(root, "dataset"):
        if len(ids := replacements(root, id)) > 2:
            store.write(root, f"datasets/{id}/{layout.REPLACED}", Replacement(dataset=ids[-1]))


def stored(root: str) -> list[Dataset]:
    """Returns every dataset that the root has, the oldest first, except for damaged ones."""
    found = []
    for id in layout.stored_ids(root, "dataset"):
        with contextlib.suppress(DamagedError):
            found.append(_read_own(root, id))
    return sorted(found, key=lambda dataset: dataset.manifest.created)


def _read_own(root: str, id: str) -> Dataset:
    manifest = store.read(root, file := f"datasets/{id}/{MANIFEST}", Manifest)
    if manifest.id != id:
        raise DamagedError(root, file, f"is that of dataset {manifest.id}")
    return Dataset(root, manifest)


def find(root: str, id: str) -> Dataset | None:
    """Reads a dataset like `read`, but returns None if it is missing, as after pruning."""
    with contextlib.suppress(MissingError):
        return read(root, id)
    return None


def previous(root: str) -> Dataset | None:
    """Returns the newest dataset that still exists, if any, for a job that will make the next."""
    entries = logs.datasets(root).newest_first()
    return next(filter(None, (find(root, entry.dataset) for entry in entries)), None)


def load(root: str, typed_id: str | None = None) -> Dataset:
    """Returns the dataset whose id or id prefix the user typed, or by default the newest."""
    if typed_id is not None:
        if dataset := find(root, layout.resolve_id(root, "dataset", typed_id)):
            return dataset
        raise layout.unknown_id(root, "dataset", typed_id)
    if entry := logs.datasets(root).last():
        return read(root, entry.dataset)
    raise InputError(f"There is no dataset in {root}. Make one with `shardline shard SOURCE`.")
