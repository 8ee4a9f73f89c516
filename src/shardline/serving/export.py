"""Writes a trained model's files: the SavedModel that serves, and the `.keras` file."""

import math
from pathlib import Path

import tensorflow as tf

from shardline import storage, tasks
from shardline.imaging import in_graph
from shardline.models.network import Network
from shardline.models.novelty import Spread
from shardline.records.models import ModelCard
from shardline.records.review import UNFAMILIAR, UNSURE, Review
from shardline.registry import models
from shardline.serving import saved_model
from shardline.tasks.task import Tensor

_FILES = tf.TensorSpec([None], tf.string, "image_bytes")


def write(network: Network, card: ModelCard, review: Review, spread: Spread, folder: Path) -> None:
    """Beside the whole, the SavedModel offers its two halves: `embed` and `from_features`."""
    task, size = tasks.named(card.task, card.thresholds), card.framing.side
    first, second = network.halves(size)
    module = tf.Module()
    module.model_variables = [variable.value for variable in network.whole.variables]
    module.mean, module.whitening = map(tf.Variable, spread)
    module.least_confidence = tf.Variable(_threshold(review))

    def first_half(image_bytes: Tensor) -> Tensor:
        images = tf.map_fn(
            in_graph.traced(card.preprocessing, card.framing),
            image_bytes,
            fn_output_signature=tf.TensorSpec((size, size, 3), tf.uint8),
            parallel_iterations=8,
        )
        return first(tf.cast(images, tf.float32), training=False)

    from_files = tf.function(first_half, [_FILES])  # Traced and stored once for both signatures.

    def answer(features: Tensor) -> dict[str, Tensor]:
        outputs = task.outputs(second(features, training=False), card.classes)
        distance = tf.norm((features - module.mean) @ module.whitening, axis=1)
        reason = tf.where(outputs["confidence"] < module.least_confidence, UNSURE, "")
        reason = tf.where(distance > (review.most_distance or math.inf), UNFAMILIAR, reason)
        return outputs | {"needs_review": reason != "", "reason": reason}

    rows = tf.TensorSpec(first.output_shape, tf.float32, "features")
    module.serve = tf.function(lambda image_bytes: answer(from_files(image_bytes)), [_FILES])
    signatures = {
        "serving_default": module.serve,
        "from_features": tf.function(answer, [rows]),
        "embed": tf.function(lambda image_bytes: {"features": from_files(image_bytes)}, [_FILES]),
    }
    tf.saved_model.save(module, str(folder / models.SAVED_MODEL), signatures)
    network.whole.save(folder / models.KERAS_FILE)
    (folder / models.SPREAD_FILE).write_bytes(spread.encode())


def copy(model: models.Model, review: Review, folder: Path) -> None:
    """A stored model's files, with another threshold in its SavedModel."""
    loaded = saved_model.load(model)
    loaded.least_confidence.assign(_threshold(review))
    tf.saved_model.save(loaded, str(folder / models.SAVED_MODEL), dict(loaded.signatures))
    for name in (models.KERAS_FILE, models.SPREAD_FILE):
        (folder / name).write_bytes(storage.read(model.path(name)))


def _threshold(review: Review) -> float:
    return math.inf if review.least_confidence is None else review.least_confidence
