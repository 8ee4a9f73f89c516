"""Reads chosen images back from a dataset's shards."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from shardline import machine, pages, storage
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.errors import DamagedError, ShardlineError
from shardline.imaging import decoding
from shardline.records.datasets import Preprocessing, Shard
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.storage import tfrecord

_SHARE_WORTH_A_WHOLE_READ = 0.1


def read(dataset: Dataset, images: Examples) -> Iterator[tuple[str, bytes]]:
    """The id and the stored form of each, in no particular order."""
    in_shard = images.coded("shard")
    needed = in_shard.counts()
    for shard in (shard for shard in dataset.shards() if shard.path in needed):
        ids = set(images.only("id").take(in_shard.where(shard.path)).values("id"))
        if len(ids) >= _SHARE_WORTH_A_WHOLE_READ * shard.records:
            records = shards.read(dataset.root, shard)
        else:
            records = _picked(dataset.root, shard, ids)
        yield from ((record.id, record.encoded) for record in records if record.id in ids)


def _picked(root: str, shard: Shard, ids: set[str]) -> Iterator[tfrecord.ImageRecord]:
    rows = shards.held(shards.read_receipt(root, shard.path))
    rows = rows.filter(pc.is_in(rows["id"], pa.array(ids)))
    places = zip(rows["offset"].to_pylist(), rows["size"].to_pylist(), strict=True)
    threads = machine.REMOTE_THREADS if storage.is_remote(root) else 1
    return machine.in_threads(lambda place: record_at(root, shard.path, *place), places, threads)


def record_at(root: str, shard: str, offset: int, size: int) -> tfrecord.ImageRecord:
    """One record, from where the shard's receipt says that it is."""
    framed = storage.read(storage.join(root, shard), offset, size)
    if framed != tfrecord.frame(framed[tfrecord.HEADER_BYTES : -4]):
        raise DamagedError(root, shard, "has a damaged record")
    return tfrecord.parse_framed(framed)


def for_model(
    dataset: Dataset, images: Examples, preprocessing: Preprocessing, budget_bytes: int = 0
) -> Iterator[tuple[str, bytes]]:
    """`read`, for a model that was made for such shards.

    Any other would be handicapped by their resolution, so it gets the originals.
    """
    if preprocessing == dataset.preprocessing:
        return read(dataset, images)

    def prepare(example: Example) -> tuple[str, bytes]:
        try:
            original = example.read_original(dataset.manifest.base, dataset.root)
        except OSError as error:
            raise ShardlineError(
                f"A model for {preprocessing.image_size} px needs the original of "
                f"{example.path}, which cannot be read: {error.strerror}. Shard the source again."
            ) from error
        return example.id, decoding.prepare(original, preprocessing, budget_bytes).encoded

    return machine.in_threads(prepare, images, machine.cores())


def thumbnails(dataset: Dataset, images: Examples) -> dict[str, str]:
    """By id, for a page."""
    return {id: pages.thumbnail(encoded) for id, encoded in read(dataset, images)}
