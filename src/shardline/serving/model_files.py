"""Writes a trained model's files: the SavedModel, its halves for LiteRT, and the `.keras` file."""

import math
from pathlib import Path

import tensorflow as tf

from shardline import progress, storage, tasks
from shardline.imaging import in_graph
from shardline.models.network import Network
from shardline.models.novelty import Spread
from shardline.records.exports import Description
from shardline.records.review import UNFAMILIAR, UNSURE
from shardline.registry import models
from shardline.serving import graphs, saved_model
from shardline.serving.lite import LiteModel
from shardline.tasks.task import Tensor

_FILES = tf.TensorSpec([None], tf.string, "image_bytes")


def write(
    network: Network, description: Description, spread: Spread, backbone: bytes | None, folder: Path
) -> None:
    """`backbone` is the network's own for LiteRT, if that is at hand."""
    saved = str(folder / models.SAVED_MODEL)
    _write_saved_model(network, description, spread, saved)
    network.whole.save(folder / models.KERAS_FILE)
    (folder / models.SPREAD_FILE).write_bytes(spread.encode())
    try:
        graphs.Parts(network, description, spread).in_halves(backbone).write(saved)
    except graphs.Unconvertible as error:
        progress.say(f"{error} Predicting and serving will need TensorFlow.")


def _write_saved_model(network: Network, model: Description, spread: Spread, folder: str) -> None:
    """Beside the whole, it offers its two halves: `embed` and `from_features`."""
    task, size = tasks.named(model.task, model.thresholds), model.framing.side
    first, second = network.halves(size)
    module = tf.Module()
    module.model_variables = [variable.value for variable in network.whole.variables]
    module.mean, module.whitening = map(tf.Variable, spread)
    module.least_confidence = tf.Variable(_threshold(model))

    def first_half(image_bytes: Tensor) -> Tensor:
        images = tf.map_fn(
            in_graph.traced(model.preprocessing, model.framing),
            image_bytes,
            fn_output_signature=tf.TensorSpec((size, size, 3), tf.uint8),
            parallel_iterations=8,
        )
        return first(tf.cast(images, tf.float32), training=False)

    from_files = tf.function(first_half, [_FILES])  # Traced and stored once for both signatures.

    def answer(features: Tensor) -> dict[str, Tensor]:
        outputs = task.outputs(second(features, training=False), model.classes)
        distance = tf.norm((features - module.mean) @ module.whitening, axis=1)
        reason = tf.where(outputs["confidence"] < module.least_confidence, UNSURE, "")
        reason = tf.where(distance > (model.most_distance or math.inf), UNFAMILIAR, reason)
        return outputs | {"needs_review": reason != "", "reason": reason}

    rows = tf.TensorSpec(first.output_shape, tf.float32, "features")
    module.serve = tf.function(lambda image_bytes: answer(from_files(image_bytes)), [_FILES])
    signatures = {
        "serving_default": module.serve,
        "from_features": tf.function(answer, [rows]),
        "embed": tf.function(lambda image_bytes: {"features": from_files(image_bytes)}, [_FILES]),
    }
    tf.saved_model.save(module, folder, signatures)


def copy(model: models.Model, description: Description, folder: Path) -> None:
    """A stored model's files, with another threshold for review."""
    stored, saved = model.path(models.SAVED_MODEL), str(folder / models.SAVED_MODEL)
    loaded = saved_model.load(stored)
    loaded.least_confidence.assign(_threshold(description))
    tf.saved_model.save(loaded, saved, dict(loaded.signatures))
    for name in {models.KERAS_FILE, models.SPREAD_FILE, models.HELD_OUT_FILE} & {
        *model.card.crc32c
    }:
        (folder / name).write_bytes(storage.read(model.path(name)))
    if model.lite_file(models.HEAD_FILE):
        halves = LiteModel.read(stored)
        halves.description = description
        halves.write(saved)


def _threshold(model: Description) -> float:
    return math.inf if model.least_confidence is None else model.least_confidence
