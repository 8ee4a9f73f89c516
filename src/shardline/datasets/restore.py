"""Writes a dataset's damaged shard or receipt again, exactly as it was."""

from shardline import storage
from shardline.datasets import shards, worker
from shardline.datasets.dataset import Dataset
from shardline.records.datasets import Shard
from shardline.sources.example import Example
from shardline.storage import tfrecord


def shard_from_source(dataset: Dataset, shard: Shard) -> bool:
    """False if the source no longer has all of its images."""
    originals = [example._replace(shard="", outcome="") for example in _examples(dataset, shard)]
    root, base = dataset.root, dataset.manifest.base
    if not all(storage.exists(file) for file in {image.file(base, root) for image in originals}):
        return False
    job = worker.Job(
        root, base, dataset.preprocessing, "", 1, len(originals), task=dataset.manifest.task
    )
    worker.write_shard(originals, dataset.classes, job, shard.path)
    return not shards.damage(root, shard)


def receipt_from_shard(dataset: Dataset, shard: Shard) -> None:
    """The shard's own file must be whole."""
    size = dataset.preprocessing.image_size
    pairs = zip(_examples(dataset, shard), shards.read(dataset.root, shard), strict=True)
    contents = ((worker.receipt_row(e, r, size), tfrecord.serialize(r)) for e, r in pairs)
    shards.write(dataset.root, dataset.preprocessing, contents)


def _examples(dataset: Dataset, shard: Shard) -> list[Example]:
    """In the order of the shard's records."""
    index = dataset.index()
    return sorted(index.take(index.where("shard", shard.path)), key=lambda example: example.id)
