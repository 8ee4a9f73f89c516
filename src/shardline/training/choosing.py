"""What `model.name=auto` stands for."""

import contextlib
import io
import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardline import machine, storage
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.errors import DamagedError
from shardline.models import weights
from shardline.records import logs
from shardline.records.models import Choice, Framing, Hardware
from shardline.registry import models
from shardline.settings import Model, Settings, catalog

_FOR_PHOTOS, _FOR_MANY_PHOTOS, _FOR_TINY_IMAGES = "dinov2_small", "resnet18", "convnet"
_SMALLEST_PHOTO, _LARGEST_GLYPH = 32, 64
"""Colour images count as photos from CIFAR's size up. Small grey ones are digits and the like."""
_SMALLEST_SIDE = 112
"""DINOv2 needs some patches to work with, so smaller photos are enlarged to this."""
_PER_CORE_HOUR = 18_000
"""Images of 224 px through DINOv2-small, with AVX2 alone. ResNet-18 is four times as fast."""
_MOST_HOURS = 4
_SAMPLE = 64


class _Sample(NamedTuple):
    short_side: int
    is_grey: bool


def choose(dataset: Dataset, settings: Settings, hardware: Hardware, afresh: bool) -> Choice | None:
    """Unless `afresh`, an earlier choice stands. None if the settings name another model."""
    return if_it_applies(_automatic(dataset, hardware, afresh), settings.model)


def if_it_applies(choice: Choice | None, model: Model) -> Choice | None:
    """Naming the model that would be chosen changes nothing."""
    return choice if choice and named_by(model) in (None, choice.model) else None


def _automatic(dataset: Dataset, hardware: Hardware, afresh: bool) -> Choice:
    size = dataset.preprocessing.image_size
    if not afresh and (earlier := kept(dataset.root, size, hardware)):
        return earlier
    sample, count = _look_at(dataset), dataset.manifest.counts.written
    side = min(size, sample.short_side)
    if side < _SMALLEST_PHOTO or (sample.is_grey and side <= _LARGEST_GLYPH):
        kind = "grey images" if sample.is_grey else "images"
        reason = f"{kind} of {side} px are too small for a backbone that learnt from photos"
        return _choice(_FOR_TINY_IMAGES, max(8, side), reason, size, hardware)

    # Enlarging a photo more than this only costs time.
    side = max(_SMALLEST_SIDE, min(size, round(3.5 * sample.short_side)))
    hours = count * (side / 224) ** 2 / (_PER_CORE_HOUR * machine.cores())
    if hardware.kind == "cpu" and hours > _MOST_HOURS:
        reason = f"DINOv2 would take about {hours:.0f} hours for {count:,} images on this CPU"
        return _choice(_FOR_MANY_PHOTOS, side, reason, size, hardware)
    return for_photos(size, hardware, side)


def for_photos(image_size: int, hardware: Hardware, side: int = 0) -> Choice:
    """The usual choice, which also stands in where there are no images to look at yet."""
    side, reason = side or max(_SMALLEST_SIDE, image_size), "it is the most accurate on photos"
    return _choice(_FOR_PHOTOS, side, reason, image_size, hardware)


def kept(root: str, image_size: int, hardware: Hardware) -> Choice | None:
    """The root's latest choice for this image size and kind of machine."""
    for entry in logs.models(root).newest_first():
        with contextlib.suppress(DamagedError):
            choice = models.read(root, entry.model).card.training.choice
            if choice and (choice.image_size, choice.on_accelerator) == (
                image_size,
                hardware.kind != "cpu",
            ):
                return choice
    return None


def named_by(model: Model) -> str | None:
    """The model that the settings decide. Weights without a name are DINOv2's or ResNet-18's."""
    if model.name != "auto":
        return model.name
    if model.weights == "auto":
        return None
    names = {catalog.PRESETS[name]: name for name in catalog.DINOV2}
    if not weights.is_path(model):
        return names.get(model.weights, "resnet18")
    with contextlib.suppress(OSError, ValueError):
        config = json.loads(
            storage.read(storage.join(storage.absolute(model.weights), "config.json"))
        )
        if config.get("model_type") == "dinov2":
            is_small = config.get("hidden_size", 0) <= catalog.DINOV2["dinov2_small"]
            return "dinov2_small" if is_small else "dinov2_base"
    return "resnet18"


def _choice(model: str, side: int, reason: str, image_size: int, hardware: Hardware) -> Choice:
    return Choice(
        model=model,
        reason=reason,
        framing=Framing(view="whole", side=side),
        image_size=image_size,
        on_accelerator=hardware.kind != "cpu",
    )


def _look_at(dataset: Dataset) -> _Sample:
    """At the start of one shard, which is a random draw from the training images."""
    records = shards.first_records(dataset.root, dataset.shards("train")[0], _SAMPLE)
    pictures = (np.asarray(Image.open(io.BytesIO(r.encoded)).convert("RGB")) for r in records)
    return _Sample(
        int(np.median([min(record.width, record.height) for record in records])),
        all(np.ptp(pixels, axis=2).max() <= 2 for pixels in pictures),
    )
