"""A dataset: an immutable version of the images, made visible by its manifest."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from shardline import storage
from shardline.data.entry import SPLITS, Entry
from shardline.data.preprocessing import Preprocessing
from shardline.data.shards import Shard
from shardline.errors import InputError
from shardline.storage import documents, tables
from shardline.storage.documents import Document


@dataclass(frozen=True)
class Dataset:
    root: str
    id: str
    manifest: Document

    @property
    def classes(self) -> list[str]:
        return list(self.manifest["classes"])

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.manifest["preprocessing"])

    def shards(self, split: str | None = None) -> list[Shard]:
        return [
            Shard(*(shard[key] for key in ("path", "split", "records", "bytes", "crc32c")))
            for shard in self.manifest["shards"]
            if split in (None, shard["split"])
        ]

    def count(self, split: str) -> int:
        return sum(shard.records for shard in self.shards(split))

    def file(self, name: str) -> str:
        """The path of one of its files, relative to the root."""
        return f"datasets/{self.id}/{name}"

    def index(self) -> Iterator[Entry]:
        return tables.read(storage.join(self.root, self.file("index.parquet")), Entry)

    def summary(self) -> Document:
        return {
            "id": self.id,
            "manifest": self.file("manifest.json"),
            "index": self.file("index.parquet"),
            "classes": self.classes,
            "splits": {split: self.count(split) for split in SPLITS},
            "counts": self.manifest["counts"],
        }

    def commit(self) -> None:
        """Makes it the root's newest dataset. An existing one keeps its manifest."""
        path = storage.join(self.root, self.file("manifest.json"))
        if not storage.exists(path):
            documents.write(path, {**self.manifest, "id": self.id, "created": documents.now()})
        documents.Log(self.root, "datasets").append({"dataset": self.id})


def stage(root: str, manifest: Document, shards: list[Shard], index: list[Entry]) -> Dataset:
    """Writes the index. The dataset does not exist until its `commit`."""
    ordered = sorted(shards, key=lambda shard: (SPLITS.index(shard.split), shard.path))
    manifest = {**manifest, "shards": [asdict(shard) for shard in ordered]}
    table = tables.encode(Entry, index)
    dataset = Dataset(root, documents.digest(manifest, hashlib.sha256(table).hexdigest()), manifest)
    storage.write(storage.join(root, dataset.file("index.parquet")), table)
    return dataset


def find(root: str, id: str) -> Dataset | None:
    manifest = documents.read_if_present(storage.join(root, "datasets", id, "manifest.json"))
    return None if manifest is None else Dataset(root, id, manifest)


def newest(root: str) -> Dataset | None:
    entries = documents.Log(root, "datasets").newest_first()
    return next(filter(None, (find(root, entry["dataset"]) for entry in entries)), None)


def load(root: str, id: str | None = None) -> Dataset:
    """The named dataset, or the newest."""
    dataset = find(root, id) if id else newest(root)
    if dataset is None:
        raise InputError(
            f"There is no dataset {id!r} in {root}."
            if id
            else f"There is no dataset in {root}. Make one with `shardline shard SOURCE`."
        )
    return dataset
