"""Reads images back from a dataset's shards. It needs no TensorFlow."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from shardline import storage
from shardline.base import machine, pages
from shardline.base.errors import DamagedError, InputError, ShardlineError
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.imaging import decoding, resizing
from shardline.records.datasets import SPLITS, Preprocessing, Shard
from shardline.storage import tfrecord
from shardline.table.examples import Example, Examples

_SHARE_WORTH_A_WHOLE_READ = 0.1
_INDEXES_KEPT = 256

_BLANKNESS_SAMPLE = 32
_FEWEST_LEVELS = 24
"""An image whose pixels span fewer levels is nearly blank. 12-bit data read as 16-bit spans 16."""


def read(dataset: Dataset, images: Examples) -> Iterator[tuple[str, bytes]]:
    """Yields the id and the stored JPEG or PNG bytes of each image, in no particular order."""
    for shard, ids in by_shard(dataset, images):
        yield from from_shard(dataset.root, shard, ids)


def by_shard(dataset: Dataset, images: Examples) -> Iterator[tuple[Shard, set[str]]]:
    """Yields each shard that holds any of these images, with the ids of those that it holds."""
    in_shard = images.coded("shard")
    needed = in_shard.counts()
    for shard in (shard for shard in dataset.shards() if shard.path in needed):
        yield shard, set(images.only("id").take(in_shard.where(shard.path)).values("id"))


def from_shard(root: str, shard: Shard, ids: set[str]) -> Iterator[tuple[str, bytes]]:
    """Yields the id and the stored bytes of each of these images in one shard."""
    is_worth_it = len(ids) >= _SHARE_WORTH_A_WHOLE_READ * shard.records
    records = shards.read(root, shard) if is_worth_it else _read_records(root, shard, ids)
    return ((record.id, record.encoded) for record in records if record.id in ids)


def _read_records(root: str, shard: Shard, ids: set[str]) -> Iterator[tfrecord.ImageRecord]:
    rows = shards.stored_rows(shards.read_index(root, shard.path))
    rows = rows.filter(pc.is_in(rows["id"], pa.array(ids)))
    places = zip(rows["offset"].to_pylist(), rows["size"].to_pylist(), strict=True)
    return storage.overlapped(root, lambda place: record_at(root, shard.path, *place), places)


def record_at(root: str, shard: str, offset: int, size: int) -> tfrecord.ImageRecord:
    """Reads and verifies one record, at the offset and size that the shard index gives."""
    framed = storage.read(storage.join(root, shard), offset, size)
    if framed != tfrecord.frame(framed[tfrecord.HEADER_BYTES : -4]):
        raise DamagedError(root, shard, "has a damaged record")
    return tfrecord.parse_framed(framed)


class RandomAccess:
    """Reads single images from a root's shards, and remembers the shards' indexes. Thread-safe."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._index = functools.lru_cache(_INDEXES_KEPT)(functools.partial(shards.read_index, root))

    def read(self, shard: str, id: str) -> bytes:
        """Returns the stored JPEG or PNG bytes of an image in the shard at this path."""
        rows = self._index(shard)
        at = pc.index(rows["id"], id).as_py()
        offset, size = (rows[column][at].as_py() for column in ("offset", "size"))
        return record_at(self._root, shard, offset, size).encoded


def for_model(
    dataset: Dataset, images: Examples, preprocessing: Preprocessing, budget_bytes: int = 0
) -> Iterator[tuple[str, bytes]]:
    """Yields each image's id and bytes, prepared with a model's own `preprocessing`.

    If that is the dataset's, they come from the shards. Otherwise they are prepared from the
    original files, because the shards' resolution would put the model at a disadvantage.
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
    """Returns a thumbnail of each image as a data URI, by id, for an HTML page."""
    return {id: pages.thumbnail(encoded) for id, encoded in read(dataset, images)}


class ImageDataset:
    """A sequence of `(RGB Pillow image, label)`, which PyTorch's `DataLoader` takes as it is.

    A label is an index into `classes`, or a multi-hot float32 vector for multi-label data.
    """

    def __init__(
        self, root: str | os.PathLike[str], split: str = "train", *, dataset: str | None = None
    ) -> None:
        if split not in SPLITS:
            raise InputError(f"split must be train, validation or test; got {split!r}.")
        found = datasets.load(storage.absolute(root), dataset)
        self.classes, self._root = found.classes, found.root
        self._is_multi_label = found.task.is_multi_label
        self._shards = [shard.path for shard in found.shards() if shard.split == split]
        shard_indexes = [
            shards.stored_rows(shards.read_index(found.root, path)) for path in self._shards
        ]
        self._starts = np.cumsum([0, *map(len, shard_indexes)])
        self._places = [np.stack([rows["offset"], rows["size"]], 1) for rows in shard_indexes]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, number: int) -> tuple[Image.Image, Any]:
        number = range(len(self))[number]
        shard = int(np.searchsorted(self._starts, number, "right")) - 1
        offset, size = self._places[shard][number - self._starts[shard]].tolist()
        record = record_at(self._root, self._shards[shard], offset, size)
        image = Image.fromarray(resizing.decode(record.encoded))
        if self._is_multi_label:
            return image, np.isin(np.arange(len(self.classes)), record.labels).astype(np.float32)
        return image, record.labels[0]

    def __iter__(self) -> Iterator[tuple[Image.Image, Any]]:
        return storage.overlapped(self._root, self.__getitem__, range(len(self)))


def blankness_note(dataset: Dataset) -> str:
    """Returns a warning if most of a sample of training images are nearly blank, or else ""."""
    records = shards.first_records(dataset.root, dataset.shards("train")[0], _BLANKNESS_SAMPLE)
    if np.median([_value_range(record.encoded) for record in records]) >= _FEWEST_LEVELS:
        return ""
    is_deep = (files := dataset.manifest.pixel_format) and files.bit_depth
    return (
        f"The stored images are nearly blank: most span under {_FEWEST_LEVELS} of 256 levels. "
        + (
            "Lower data.bit_depth to the bits that the camera uses."
            if is_deep
            else "If they are drawn on transparency, change data.background."
        )
    )


def _value_range(encoded: bytes) -> int:
    """Returns the range of an image's pixel values, in the colour channel that varies most."""
    return max(int(np.ptp(plane)) for plane in cv2.split(resizing.decode(encoded)))
