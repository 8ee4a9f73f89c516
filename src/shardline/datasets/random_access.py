"""A split's images by number, straight from the shards. It needs no TensorFlow."""

import os
from typing import Any

import numpy as np
from PIL import Image

from shardline import storage
from shardline.datasets import dataset as datasets
from shardline.datasets import shards, stored_images
from shardline.errors import InputError
from shardline.imaging import framing
from shardline.records.datasets import SPLITS


class ImageDataset:
    """A sequence of `(RGB Pillow image, label)`, which PyTorch's `DataLoader` takes as it is.

    A label is a number in `classes`; with several labels per image, a 0 or a 1 for each class.
    """

    def __init__(
        self, root: str | os.PathLike[str], split: str = "train", *, dataset: str | None = None
    ) -> None:
        if split not in SPLITS:
            raise InputError(f"split must be train, validation or test; got {split!r}.")
        found = datasets.load(storage.absolute(root), dataset)
        self.classes, self._root = found.classes, found.root
        self._is_multi_label = found.task.has_thresholds
        self._shards = [shard.path for shard in found.shards() if shard.split == split]
        receipts = [shards.held(shards.read_receipt(found.root, path)) for path in self._shards]
        self._starts = np.cumsum([0, *map(len, receipts)])
        self._places = [np.stack([rows["offset"], rows["size"]], 1) for rows in receipts]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, number: int) -> tuple[Image.Image, Any]:
        number = range(len(self))[number]
        shard = int(np.searchsorted(self._starts, number, "right")) - 1
        offset, size = self._places[shard][number - self._starts[shard]].tolist()
        record = stored_images.record_at(self._root, self._shards[shard], offset, size)
        image = Image.fromarray(framing.decode(record.encoded))
        if self._is_multi_label:
            return image, np.isin(np.arange(len(self.classes)), record.labels).astype(np.float32)
        return image, record.labels[0]
