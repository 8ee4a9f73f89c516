"""Augmented views for distillation: training images randomly zoomed, rotated and recoloured."""

import contextlib
import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.imaging import decoding, resizing
from shardline.imaging.colour import Pixels
from shardline.records import layout
from shardline.records.datasets import Shard
from shardline.storage import tfrecord
from shardline.storage.tfrecord import ImageRecord

_CROP_SHARES = 0.4, 1.3
"""The range of the share of each side that an augmented view covers.

A view may well lose the defect or the colour. That is fine, because the teacher labels each view.
"""
_LEAST_SHIFT, _MOST_STRETCH, _MOST_RADIANS = 0.12, 0.15, 0.8
_MOST_CONTRAST, _MOST_TINT, _MOST_LEVELS = 0.3, 0.12, 25
_LONGEST_SIDE = 8192
"""Longer sides are shrunk to this. Models see far less, and OpenCV cannot warp 4 times this."""


def view(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Returns a random augmented view of an image, of the same size as the image."""

    def up_to(most: float, count: int | None = None) -> Any:
        return rng.uniform(-most, most, count)

    size = np.array(pixels.shape[1::-1])
    shares = np.exp(rng.uniform(*np.log(_CROP_SHARES)) + up_to(_MOST_STRETCH) * np.array([1, -1]))
    centre = size * (0.5 + up_to(1, 2) * np.maximum(_LEAST_SHIFT, (1 - shares) / 2))
    angle = up_to(_MOST_RADIANS)
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * shares
    part = cv2.warpAffine(
        pixels,
        np.column_stack([matrix, centre - matrix @ size / 2]),
        size.tolist(),
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    )
    is_grey = not np.ptp(pixels[::8, ::8], axis=2).any()
    gains = np.exp(up_to(_MOST_CONTRAST) + up_to(0 if is_grey else _MOST_TINT, 3))
    offsets = part.mean() * (1 - gains) + up_to(_MOST_LEVELS)
    return np.asarray(cv2.transform(part, np.column_stack([np.diag(gains), offsets])), np.uint8)


def records(stored: Iterable[tuple[str, bytes]], each: int, key: str) -> Iterator[ImageRecord]:
    """Yields `each` augmented views of every stored image. The same key gives the same views."""

    def views_of(image: tuple[str, bytes]) -> list[ImageRecord]:
        (id, encoded), made = image, []
        pixels = resizing.decode(encoded)
        height, width = (min(side, _LONGEST_SIDE) for side in pixels.shape[:2])
        pixels = np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA))
        for number in range(each):
            name = hashlib.sha256(f"{key} {id} {number}".encode()).hexdigest()[: len(id)]
            part = decoding.encode_jpeg(view(pixels, np.random.default_rng(int(name, 16))))
            made.append(ImageRecord(part, "jpeg", height, width, (), (), "", name))
        return made

    return itertools.chain.from_iterable(machine.in_threads(views_of, stored, machine.cores()))


@contextlib.contextmanager
def temporary_shard(root: str, views: Iterable[ImageRecord]) -> Iterator[tuple[Shard, list[str]]]:
    """Writes augmented views to a temporary shard, and yields it with their ids in order.

    Each attempt and each host has its own shard, which is deleted on exit. It lies in the root,
    since a TPU may be unable to read any other place.
    """
    folder, ids = f"work/{secrets.token_hex(8)}", []
    try:
        with storage.staging(storage.join(root, folder)) as scratch:
            with open(staged := scratch / "views.tfrecord", "wb") as file:
                for record in views:
                    file.write(tfrecord.frame(tfrecord.serialize(record)))
                    ids.append(record.id)
            shard = Shard(
                path=f"{folder}/{staged.name}",
                split="train",
                records=len(ids),
                bytes=staged.stat().st_size,
                crc32c=storage.crc32c(str(staged)),
            )
            storage.publish(staged, storage.join(root, shard.path))
        yield shard, ids
    finally:
        layout.clear(root, folder)
