"""Keeps a random sample of the images that were served lately, for the gate to compare models on.

The images that are captured for review are the doubtful ones, and those with feedback may be only
the mistakes. Neither says what a new model would do to production as a whole. This sample does.
"""

import base64
import collections
import contextlib
import math
import random
import re
import time
from collections.abc import Iterator

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.imaging import decoding
from shardline.records import store
from shardline.records.models import Description
from shardline.records.reviews import RECENT, Captured, RecentImage

MOST_IMAGES = 500

_DAY_SECONDS = 86_400
_BYTES_PER_PIXEL, _RECORD_BYTES = 6, 600
"""Enough for a lossless 3:2 picture in base64, per pixel of a square on its short side."""


class RecentSample:
    """Draws the sample, and writes it into a fixed number of files that are overwritten.

    Each class that is answered gets about the same number of new images a day, so that rare
    classes are represented too. `is_drawn` is not thread-safe.
    """

    def __init__(self, root: str, most_bytes: int) -> None:
        self._root, self._most_bytes = root, most_bytes
        self._answers = collections.defaultdict[str, tuple[float, float]](lambda: (0.0, 0.0))
        """By class: about how often it was answered in the last day, and when it last was."""

    def is_drawn(self, label: str, classes: int) -> bool:
        """Counts an answer, and says whether its image joins the sample."""
        (count, last), now = self._answers[label], time.monotonic()
        count = count * math.exp((last - now) / _DAY_SECONDS) + 1
        self._answers[label] = count, now
        return random.random() * count * classes < MOST_IMAGES

    def write(self, record: Captured, data: bytes, model: Description) -> None:
        """Stores an image as a shard would: shrunk for the model, and with no metadata."""
        bytes_each = _BYTES_PER_PIXEL * model.preprocessing.short_side**2 + _RECORD_BYTES
        slots = min(MOST_IMAGES, self._most_bytes // bytes_each)
        budget_bytes = decoding.budget_in_bytes(model.decode_memory_mb)
        pixels = base64.b64encode(decoding.prepare(data, model.preprocessing, budget_bytes).encoded)
        if slots and len(pixels) + _RECORD_BYTES <= bytes_each:
            image = RecentImage(image=record.image, name=record.name, pixels=pixels.decode())
            store.write(self._root, f"{RECENT}/{int(record.image, 16) % slots:03}.json", image)


def read(root: str) -> Iterator[RecentImage]:
    """Yields the sample. A damaged file is passed over, since the server will overwrite it."""
    return (image for _, image in read_with_files(root))


def read_with_files(root: str) -> Iterator[tuple[str, RecentImage]]:
    """Yields what `read` does, each image with the path of its file relative to the root."""

    def read_one(file: str) -> tuple[str, RecentImage] | None:
        with contextlib.suppress(DamagedError):
            return file, store.read(root, file, RecentImage)
        return None

    names = storage.children(storage.join(root, RECENT))
    ours = (f"{RECENT}/{name}" for name in names if re.fullmatch(r"\d{3}\.json", name))
    return filter(None, machine.in_threads(read_one, ours, 8))
