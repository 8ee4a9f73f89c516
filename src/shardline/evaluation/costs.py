"""Measures a model's size, and its latency on this machine."""

import io
import itertools
import statistics
import time

import numpy as np
from PIL import Image

from shardline import storage
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.registry import models
from shardline.registry.models import Model
from shardline.serving import loading

_TIMED_CALLS = 7


def size_bytes(model: Model) -> int:
    """Returns the total size of the files that are loaded to run the model in float32."""
    if paths := [path for name, path in model.lite_files().items() if name != models.INTEGERS_FILE]:
        return sum(file.size for file in map(storage.stat, paths) if file)
    return sum(file.size for file in storage.walk(model.path(models.SAVED_MODEL)))


def latency_ms(model: Model) -> float:
    """Returns the median time to classify one training image here, as the server would run it."""
    runtime, seconds = loading.for_model(model), []
    for stored in itertools.islice(itertools.cycle(_some_images(model)), _TIMED_CALLS):
        started = time.perf_counter()
        runtime.answer(stored)
        seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds), 1)


def _some_images(model: Model) -> list[bytes]:
    """Returns a few encoded training images, or an image of noise if those are gone.

    Real images are preferred because noise gives a close call, which takes longer to answer.
    """
    dataset = datasets.find(model.root, model.card.dataset)
    if dataset and not shards.damage(model.root, dataset.shards("train")[0]):
        records = shards.first_records(model.root, dataset.shards("train")[0], _TIMED_CALLS)
        return [record.encoded for record in records]
    side = model.preprocessing.short_side
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return [file.getvalue()]
