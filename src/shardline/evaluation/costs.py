"""What answering with a model costs on this machine."""

import io
import statistics
import time

import numpy as np
from PIL import Image

from shardline import storage
from shardline.registry import models
from shardline.registry.models import Model
from shardline.serving import runtimes

_TIMED_CALLS = 7


def size_bytes(model: Model) -> int:
    """Of what is loaded to answer."""
    if paths := model.lite_files().values():
        return sum(file.size for file in map(storage.stat, paths) if file)
    return sum(file.size for file in storage.walk(model.path(models.SAVED_MODEL)))


def latency_ms(model: Model) -> float:
    """For one JPEG of the stored size, as the server runs it, on this machine."""
    side = model.preprocessing.short_side
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    runtime, seconds = runtimes.for_model(model), []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        runtime.answer(file.getvalue())
        seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds), 1)
