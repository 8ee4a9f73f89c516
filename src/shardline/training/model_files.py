"""Writes a trained network as the files of a stored model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from shardline import storage
from shardline.base import progress
from shardline.exports import converting, saved_model
from shardline.exports.converting import Parts, Unconvertible
from shardline.imaging.colour import Pixels
from shardline.inference import stored_backbone
from shardline.inference.extractor import Interpreters
from shardline.inference.out_of_distribution import DistanceModel
from shardline.nn.networks import Network
from shardline.records.models import EightBitError
from shardline.registry import models
from shardline.registry.models import Model

_MARGIN_SHARE = 2 / 3
"""The share of the close-call margins by which quantisation may move a sample's outputs."""


def write_trained(
    model: Model,
    network: Callable[[], Network],
    distance_model: DistanceModel | None,
    integer_sample: list[Pixels],
    converted: bytes | None,
    folder: Path,
) -> dict[str, int]:
    """Builds a trained network and writes it; given a sample of images, in integers too."""
    parts = Parts(network(), model.description, distance_model)
    if integer_sample and (integers := _in_integers(parts, integer_sample)):
        (folder / models.INTEGERS_FILE).write_bytes(integers)
    return write(model, parts, converted, folder)


def _in_integers(parts: Parts, pixels: list[Pixels]) -> bytes | None:
    """Returns the integer-quantised backbone, or None if quantisation moves outputs too much.

    Half of the images calibrate the ranges, and the other half check the outputs.
    """
    content = converting.backbone_to_integers(parts.backbone, pixels[::2])
    network, unseen = Interpreters(content), pixels[1::2] or pixels
    quantised = np.stack([network(one)["features"] for one in unseen])
    exact = np.asarray(parts.backbone(np.array(unseen, np.float32), training=False))
    logit_error = np.abs(parts.head(quantised) - parts.head(exact)) / EightBitError().logit
    distance_error = np.abs(parts.distance(quantised) / parts.distance(exact) - 1)
    if parts.description.inspection:
        ratios = parts.from_good_parts(quantised) / parts.from_good_parts(exact)
        distance_error = np.maximum(distance_error, np.abs(ratios - 1))
    worst = max(logit_error.max(), distance_error.max() / EightBitError().distance)
    return content if worst <= _MARGIN_SHARE else None


def write(model: Model, trained: Parts, converted: bytes | None, folder: Path) -> dict[str, int]:
    """Writes a model's own files into `folder`, and stores its backbone unless the root has it.

    `converted` is the backbone's LiteRT file, if it has been converted already. Returns the
    checksums of the backbone's files.
    """
    if trained.distance_model:
        (folder / models.DISTANCE_MODEL_FILE).write_bytes(trained.distance_model.encode())
    if trained.network.backbone:
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(trained.network.ensemble().encode())
    else:
        trained.network.whole.save(folder / models.KERAS_FILE)
    sharing = models.with_backbone(model.root, model.card.features)
    if not converted and sharing and (stored := sharing.find(models.BACKBONE_FILE)):
        converted = storage.read(stored)
    try:
        if trained.network.backbone:
            converted = converted or converting.backbone_to_litert(
                trained.backbone, model.card.layout
            )
        else:
            files = trained.under_litert(converted).files
            (folder / models.HEAD_FILE).write_bytes(files[models.HEAD_FILE])
            converted = files[models.BACKBONE_FILE]
    except Unconvertible as error:
        progress.say(f"{error} Predicting and serving will need TensorFlow.")
        saved_model.trace(trained, folder / models.SAVED_MODEL)
    if sharing:
        return sharing.card.backbone_crc32c
    return stored_backbone.store(model, trained.network.backbone, converted)
